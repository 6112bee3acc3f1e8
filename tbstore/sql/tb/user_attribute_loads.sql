CREATE OR REPLACE VIEW tb.user_attribute_loads AS
SELECT
    load_id,
    loaded_at,
    attribute_names,
    users,
    changed_users,
    unloaded_at
FROM tb_private.user_attribute_loads;

COMMENT ON VIEW tb.user_attribute_loads IS 'Each load of user attributes.';
COMMENT ON COLUMN tb.user_attribute_loads.load_id IS 'The id that `tbstore users unload` takes.';
COMMENT ON COLUMN tb.user_attribute_loads.loaded_at IS 'When the load ran.';
COMMENT ON COLUMN tb.user_attribute_loads.attribute_names IS 'The attributes that it contained.';
COMMENT ON COLUMN tb.user_attribute_loads.users IS 'The number of users that it contained.';
COMMENT ON COLUMN tb.user_attribute_loads.changed_users IS 'The number of users whose history it changed.';
COMMENT ON COLUMN tb.user_attribute_loads.unloaded_at IS 'When it was undone, or null.';
