-- In PL/pgSQL, because a correlated subquery would prevent a parallel plan, and be initialised for each online read.
{% for type, collation in [("text", 'COLLATE "C"'), ("float8", ""), ("date", "")] %}
CREATE OR REPLACE FUNCTION tb_private.find_distinct_values(elements {{ type }}[])
RETURNS {{ type }}[] LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    IF cardinality(elements) < 2 THEN
        RETURN elements;
    END IF;
    RETURN array(SELECT DISTINCT unnest(elements) {{ collation }});
END
$$;
{% endfor -%}
