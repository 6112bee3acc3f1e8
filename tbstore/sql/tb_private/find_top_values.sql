-- The k values with the largest total weight. Ties are in the order of the values' bytes, or of the numbers.
{% for type, collation in [("text", 'COLLATE "C"'), ("float8", "")] %}
CREATE OR REPLACE FUNCTION tb_private.find_top_values(elements {{ type }}[], weights float8[], k integer)
RETURNS {{ type }}[] LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    IF cardinality(elements) < 2 THEN
        RETURN elements;
    END IF;
    RETURN array(
        SELECT element FROM (SELECT unnest(elements) {{ collation }} AS element, unnest(weights) AS weight) AS entries
        GROUP BY element ORDER BY sum(weight) DESC, element LIMIT k
    );
END
$$;
{% endfor -%}
