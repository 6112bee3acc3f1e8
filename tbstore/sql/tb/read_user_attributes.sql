-- In PL/pgSQL, so that on Citus a query on the coordinator's tables can call it.
CREATE OR REPLACE FUNCTION tb.read_user_attributes(user_key bigint, day date, known_at timestamptz)
RETURNS jsonb LANGUAGE plpgsql STABLE PARALLEL SAFE AS $$
BEGIN
    RETURN (
        SELECT h.attributes FROM tb.user_attribute_history AS h
        WHERE h.user_key = $1 AND $2 BETWEEN h.first_day AND h.last_day
            AND h.known_from <= coalesce($3, 'infinity') AND (h.known_until > coalesce($3, 'infinity')) IS NOT false
    );
END
$$;

COMMENT ON FUNCTION tb.read_user_attributes IS 'One user''s attributes as of a day, for real-time views.';
