-- Models name items as related items, in the indicators of declared features, and in the columns of the paper's recipe.
-- No user has an erased item, so no score changes.
CREATE OR REPLACE PROCEDURE tb_private.on_erase_models(erased_items text[])
LANGUAGE plpgsql AS $$
DECLARE
    -- Input ids have items in percent-encoding, as in tbstore.targeting.datasets.input_ids.
    encoded_items text[] := array(
        SELECT (
            SELECT string_agg(CASE
                WHEN ascii(symbol) < 128 AND symbol ~ '[A-Za-z0-9_.~-]' THEN symbol
                ELSE regexp_replace(upper(encode(convert_to(symbol, 'UTF8'), 'hex')), '..', '%\&', 'g')
            END, '') FROM string_to_table(item, null) AS symbol
        )
        FROM unnest(erased_items) AS item
    );
    stored record;
    model jsonb;
    feature text;
    erased_index integer;
    indicator record;
BEGIN
    UPDATE tb_private.models
    SET figures = jsonb_set(figures, '{related_items}', (figures -> 'related_items') - erased_items)
    WHERE figures -> 'related_items' ?| erased_items;

    -- Trees refer to an input by position, so its id gets a value that matches nothing.
    FOR indicator IN
        SELECT '"' || prefix || item || '"' AS old_id, '"' || prefix || gen_random_uuid() || '"' AS new_id
        FROM unnest(encoded_items) AS item, (
            SELECT DISTINCT format('declared_has:%s:%s:', view_name, column_name) AS prefix
            FROM tb.feature_definitions WHERE definition ->> 'column' = 'item' AND starts_with(data_type, 'text')
        ) AS item_columns
    LOOP
        UPDATE tb_private.models SET
            parameters = replace(parameters::text, indicator.old_id, indicator.new_id)::json,
            figures = replace(figures::text, indicator.old_id, indicator.new_id)::jsonb
        WHERE strpos(parameters::text, indicator.old_id) > 0 OR strpos(figures::text, indicator.old_id) > 0;
    END LOOP;

    FOR stored IN
        SELECT model_id, parameters::jsonb FROM tb_private.models
        WHERE cardinality(erased_items) > 0 AND kind = 'campaign' AND parameters ->> 'form' = 'svm'
    LOOP
        model := stored.parameters -> 'model';
        -- In descending order, so that a removal does not shift the later indices.
        FOR feature, erased_index IN
            SELECT f.key, s.position - 1 FROM jsonb_each(stored.parameters #> '{model,subjects}') AS f,
                jsonb_array_elements(f.value) WITH ORDINALITY AS s (subject, position)
            WHERE s.subject ->> 0 = 'item' AND s.subject ->> 2 = ANY(erased_items) ORDER BY s.position DESC
        LOOP
            model := model #- ARRAY['subjects', feature, erased_index::text]
                #- ARRAY['weights', feature, erased_index::text];
        END LOOP;
        CONTINUE WHEN model = stored.parameters -> 'model';
        UPDATE tb_private.models SET
            parameters = jsonb_set(stored.parameters, '{model}', model)::json,
            figures = jsonb_set(figures, '{strongest}', (
                SELECT coalesce(jsonb_agg(input), '[]') FROM jsonb_array_elements(figures -> 'strongest') AS input
                WHERE NOT (starts_with(input ->> 0, 'item_') AND split_part(input ->> 0, ':', 3) = ANY(encoded_items))
            ))
        WHERE model_id = stored.model_id;
    END LOOP;
END
$$;
