-- Drops tb.user_attributes and its function, and returns the statements that restore the view's privileges.
-- If another object depends on them, or a column has its own privileges, they stay, and `grants` is null.
CREATE OR REPLACE PROCEDURE tb_private.drop_user_attribute_view(OUT grants text[])
LANGUAGE plpgsql AS $$
DECLARE
    view_id oid := to_regclass('tb.user_attributes');
BEGIN
    IF EXISTS (SELECT FROM pg_attribute WHERE attrelid = view_id AND attacl IS NOT NULL) THEN
        RETURN;
    END IF;
    -- Default privileges apply to the new view, and could give back what the owner has revoked.
    grants := array(
        SELECT DISTINCT 'REVOKE ALL ON tb.user_attributes FROM '
            || coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC')
        FROM pg_default_acl, aclexplode(defaclacl) WHERE grantee <> quote_ident(current_user)::regrole
    ) || array(
        SELECT format(
            'GRANT %s ON tb.user_attributes TO %s %s', privilege_type,
            coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC'), CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END
        )
        FROM pg_class, aclexplode(relacl) WHERE oid = view_id AND grantee <> relowner
    );
    DROP FUNCTION tb.user_attributes_at;
    DROP VIEW tb.user_attributes;
EXCEPTION WHEN dependent_objects_still_exist THEN
    grants := NULL;
END
$$;
