-- The current day in the store's zone. AT TIME ZONE would read a name such as CET as a fixed offset.
-- The SET clause restores the caller's zone on return.
CREATE OR REPLACE FUNCTION tb_private.get_today()
RETURNS date LANGUAGE plpgsql SET timezone = 'UTC' AS $$
DECLARE
    store_zone text := (SELECT timezone FROM tb.settings);
BEGIN
    PERFORM set_config('timezone', store_zone, true);
    RETURN clock_timestamp()::date;
END
$$;
