-- Continues running totals from `base`.
{% for type in ["bigint", "numeric"] %}
CREATE OR REPLACE FUNCTION tb_private.shift_totals(totals {{ type }}[], base {{ type }})
RETURNS {{ type }}[] LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE AS $$
BEGIN
    FOR i IN 1..cardinality(totals) LOOP
        totals[i] := totals[i] + base;
    END LOOP;
    RETURN totals;
END
$$;
{% endfor -%}
