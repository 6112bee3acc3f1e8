-- Waits for any running erasure, and blocks new ones until the commit. Other pushes are not blocked.
CREATE OR REPLACE FUNCTION tb_private.begin_push()
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    LOCK TABLE tb_private.pushed_events IN ROW EXCLUSIVE MODE;
    -- A load or a refresh can hold a row that this push needs, and then wait for the lock above. The push gives way
    -- before Postgres's deadlock_timeout could cancel the other transaction, and is retried.
    SET LOCAL lock_timeout = '100ms';
    IF current_setting('synchronous_commit') = 'off' THEN
        SET LOCAL synchronous_commit = on;
    END IF;
END
$$;
