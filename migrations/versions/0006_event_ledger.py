"""Segments, superseded counts, event details, pushed event ids, and the inputs of watermarks."""

import re

from alembic import op

revision = "0006"
down_revision = "0005"

# Citus sends the whole query string of an ALTER TABLE to the workers, so each statement is executed separately.
STATEMENT = re.compile(r"(?:\$\$.*?\$\$|--[^\n]*|[^;])+;", re.DOTALL)

CHANGES = """
-- Each transaction that adds or supersedes counts. `known_at` is compared with committed_at.
CREATE TABLE tb_private.changes (change_id integer PRIMARY KEY, committed_at timestamptz NOT NULL);
INSERT INTO tb_private.changes SELECT load_id, max(loaded_at) OVER (ORDER BY load_id) FROM tb_private.loads;

CREATE TABLE tb_private.publications (refreshed_at timestamptz PRIMARY KEY, as_of date NOT NULL);
INSERT INTO tb_private.publications SELECT refreshed_at, as_of FROM tb_private.published WHERE as_of IS NOT NULL;
"""

# Format 1 counts identify their load but not their file, so the files of one load share a segment.
SEGMENTS = """
CREATE TEMPORARY TABLE file_days ON COMMIT DROP AS TABLE tb_private.load_days;
DELETE FROM tb_private.load_days;

-- A segment holds the counts of one file, event type and day. Its owner is the earliest load that contains it.
ALTER TABLE tb_private.load_days RENAME TO segments;
ALTER TABLE tb_private.segments
    DROP CONSTRAINT load_days_pkey,
    DROP CONSTRAINT load_days_load_id_file_number_fkey,
    ADD segment_id integer PRIMARY KEY GENERATED ALWAYS AS IDENTITY,
    ADD first_event_at timestamptz,  -- Null for format 1, which did not record it.
    ADD last_event_at timestamptz,
    ADD has_event_ids boolean NOT NULL DEFAULT false,
    ADD has_restored_rows boolean NOT NULL DEFAULT false;
CREATE INDEX segments_by_load ON tb_private.segments (load_id);
INSERT INTO tb_private.segments (load_id, file_number, event_type, day, events)
SELECT load_id, min(file_number), event_type, day, sum(events) FROM pg_temp.file_days
GROUP BY load_id, event_type, day ORDER BY load_id, day, event_type;

-- The columns of a segment that queries on the counts join. Citus copies this table to every worker.
CREATE TABLE tb_private.segment_origins (
    segment_id integer PRIMARY KEY,
    load_id integer NOT NULL,
    added_in integer NOT NULL,
    known_from timestamptz NOT NULL DEFAULT 'infinity'  -- When that change was committed.
);
INSERT INTO tb_private.segment_origins SELECT segment_id, load_id, change_id, committed_at
FROM tb_private.segments JOIN tb_private.changes ON change_id = load_id;

-- A file references the segments that it wrote, and those whose current rows it repeats in full.
CREATE TABLE tb_private.file_segments (
    load_id integer NOT NULL,
    file_number integer NOT NULL,
    segment_id integer NOT NULL REFERENCES tb_private.segments ON DELETE CASCADE,
    PRIMARY KEY (load_id, file_number, segment_id),
    FOREIGN KEY (load_id, file_number) REFERENCES tb_private.load_files ON DELETE CASCADE
);
CREATE INDEX file_segments_by_segment ON tb_private.file_segments (segment_id);
INSERT INTO tb_private.file_segments
SELECT f.load_id, f.file_number, s.segment_id
FROM pg_temp.file_days AS f JOIN tb_private.segments AS s USING (load_id, event_type, day);
"""

COUNTS = """
ALTER TABLE tb_private.counts RENAME load_id TO segment_id;
ALTER TABLE tb_private.counts
    ADD removed_in integer,  -- The change that superseded the row. Null for a current row.
    ADD superseded_by integer,  -- The load whose unload restores the row.
    ADD restored_in integer,  -- Overrides added_in of the segment.
    -- Parallel arrays with an element for each input row. Each is null unless the load has that detail.
    ADD event_ids bigint[],
    ADD event_times timestamptz[],
    ADD event_values float8[],  -- Null if all are 0.
    ADD event_counts integer[],  -- Null if all are 1.
    ADD event_attributes jsonb[],
    ADD event_arrivals timestamptz[],
    ADD details_checksum bigint;

-- A user or pair whose counts are all superseded keeps a row with no days, which `known_at` queries join.
ALTER TABLE tb_private.activity ALTER last_day DROP NOT NULL;
ALTER TABLE tb_private.users ALTER first_day DROP NOT NULL, ALTER last_day DROP NOT NULL;

-- The low 32 bits of the event ids that one load wrote for one user: a prefilter for the duplicate check.
CREATE TABLE tb_private.event_id_filters (
    user_key bigint NOT NULL,
    last_day date NOT NULL,
    hashes bytea NOT NULL
) WITH (toast_tuple_target = 8160);
ALTER TABLE tb_private.event_id_filters ALTER hashes SET STORAGE EXTERNAL, ALTER hashes SET STATISTICS 0;
CREATE INDEX event_id_filters_by_user ON tb_private.event_id_filters (user_key);

CREATE TABLE tb_private.attributes (name text PRIMARY KEY, kind text NOT NULL CHECK (kind IN ('property', 'measure')));
"""

COUNT_SEGMENTS = """
CREATE TEMPORARY TABLE segment_keys ON COMMIT DROP AS
SELECT load_id, event_type, day, segment_id FROM tb_private.segments;
ANALYZE pg_temp.segment_keys;
UPDATE tb_private.counts AS c SET segment_id = s.segment_id
FROM tb_private.pairs AS p, pg_temp.segment_keys AS s
WHERE c.pair_key = p.pair_key AND (c.segment_id, p.event_type, c.day) = (s.load_id, s.event_type, s.day);
-- Rows of a pruned month whose partition is not yet dropped have no segment.
DELETE FROM tb_private.counts WHERE day < (SELECT kept_from FROM tb_private.settings);

CREATE TEMPORARY TABLE segment_ends (segment_id integer, last_event_at timestamptz) ON COMMIT DROP;
INSERT INTO pg_temp.segment_ends SELECT segment_id, max(last_event_at) FROM tb_private.counts GROUP BY segment_id;
UPDATE tb_private.segments AS s SET last_event_at = e.last_event_at
FROM pg_temp.segment_ends AS e WHERE s.segment_id = e.segment_id;
"""

WATERMARKS = """
-- tb_private.pin_retention rewrites this function, and says why it is one.
DO $$
DECLARE
    first_kept text := (SELECT to_char(kept_from, 'YYYY-MM-DD') FROM tb_private.settings);
BEGIN
    EXECUTE format(
        'CREATE FUNCTION tb_private.kept_from() RETURNS date STABLE PARALLEL SAFE RETURN %L::date', first_kept
    );
END
$$;

ALTER TABLE tb_private.sources
    ADD read_through date,  -- A table source was read after this day had ended.
    ADD empty_through date;  -- The source reported that it has no further events up to this day.

-- A path can contain a user's id, so seen_files and empty_files hold its salted hash.
DO $$
DECLARE
    store_salt bytea := (SELECT salt FROM tb_private.settings);
BEGIN
    UPDATE tb_private.seen_files SET path = encode(sha256(store_salt || convert_to(path, 'UTF8')), 'hex');
END
$$;

-- Files with a header and no rows, so that each completes one day only once.
CREATE TABLE tb_private.empty_files (
    source text NOT NULL REFERENCES tb_private.sources ON DELETE CASCADE,
    name text NOT NULL,
    modified_on date NOT NULL,
    PRIMARY KEY (source, name, modified_on)
);
"""

# The ids are those that tbstore.events.pushes derives for an event with no event_id.
# The day comes from the session's zone, because AT TIME ZONE reads a name such as CET as a fixed offset.
PUSHES = """
CREATE TEMPORARY TABLE waiting_events ON COMMIT DROP AS TABLE tb_private.pushed_events;
DELETE FROM tb_private.pushed_events;
ALTER TABLE tb_private.pushed_events RENAME happened_at TO event_time;
ALTER TABLE tb_private.pushed_events
    DROP fingerprint,
    ALTER events SET DEFAULT 1,
    ADD event_id bigint NOT NULL,
    ADD pair_hash bigint NOT NULL,  -- Of event_type and item, which an index and its error messages should not hold.
    ADD received_at timestamptz NOT NULL DEFAULT statement_timestamp(),
    ADD day date NOT NULL,
    ADD checked_change_id integer NOT NULL,  -- The push searched the counts up to this change for its event_id.
    ADD attributes jsonb,
    ADD PRIMARY KEY (user_key, event_id, pair_hash);
ALTER TABLE tb_private.pushed_events ALTER attributes SET STATISTICS 0;

-- What pushes have reported since the last scheduled run.
CREATE TABLE tb_private.push_totals (
    slot integer PRIMARY KEY,
    accepted bigint NOT NULL,
    skipped bigint NOT NULL,
    deduplicated bigint NOT NULL
);

DO $$
DECLARE
    session_zone text := current_setting('timezone');
    store_zone text := (SELECT timezone FROM tb_private.settings);
BEGIN
    PERFORM set_config('timezone', store_zone, true);
    INSERT INTO tb_private.pushed_events
        (user_key, user_id, event_type, item, event_time, day, value, events, checked_change_id, pair_hash, event_id)
    SELECT user_key, user_id, event_type, item, happened_at, happened_at::date, value / events, 1, 0,
        ('x' || left(md5(event_type), 16))::bit(64)::bigint # ('x' || right(md5(item), 16))::bit(64)::bigint,
        ('x' || left(md5(timestamptz_send(happened_at) || float8send(value / events) || int4send(occurrence)), 16))
            ::bit(64)::bigint
    FROM pg_temp.waiting_events, generate_series(0, events - 1) AS occurrence;
    PERFORM set_config('timezone', session_zone, true);
END
$$;
"""

# An analyst's view is bound to a function's signature, and only its owner can replace it. So each function that
# gains `known_at` is renamed and forwards to the new signature. The upgrade drops those that nothing depends on.
FUNCTIONS = """
DO $$
DECLARE
    previous record;
BEGIN
    SET LOCAL check_function_bodies = off;
    FOR previous IN
        SELECT oid::regprocedure AS signature, proname AS name, pg_get_function_arguments(oid) AS parameters,
            pg_get_function_identity_arguments(oid) AS identity, pg_get_function_result(oid) AS result,
            (SELECT string_agg('$' || n, ', ') FROM generate_series(1, pronargs) AS n) AS arguments
        FROM pg_proc WHERE pronamespace = 'tb'::regnamespace AND proname IN (
            'features_at', 'category_features_at', 'counts_between',
            'keyword_lift_at', 'keyword_stats_at', 'keyword_user_stats_at', 'user_keywords_at'
        )
    LOOP
        EXECUTE format('ALTER FUNCTION %s RENAME TO %I', previous.signature, previous.name || '_format_1');
        EXECUTE format('ALTER FUNCTION %s SET SCHEMA tb_private', previous.signature);
        EXECUTE format(
            'CREATE OR REPLACE FUNCTION tb_private.%I(%s) RETURNS %s LANGUAGE sql STABLE PARALLEL SAFE AS %L',
            previous.name || '_format_1', previous.parameters, previous.result,
            format('SELECT * FROM tb.%I(%s)', previous.name, previous.arguments)
        );
    END LOOP;
    SET LOCAL check_function_bodies = on;
END
$$;

DROP FUNCTION IF EXISTS tb_private.packed_users(date);
DROP FUNCTION IF EXISTS tb_private.packed_categories(date);
DROP FUNCTION IF EXISTS tb_private.pair_features(date, float8, integer, integer);
DROP FUNCTION IF EXISTS tb_private.category_features(date, float8, integer, integer);
DROP FUNCTION IF EXISTS tb_private.clear_days;
DROP PROCEDURE IF EXISTS tb_private.remove_counts, tb_private.load_pushed_events;
DELETE FROM tb_private.sql_files WHERE name = 'tb_private.remove_counts';
UPDATE tb_private.sql_files SET digest = '';
"""


def upgrade() -> None:
    for script in (CHANGES, SEGMENTS, COUNTS, COUNT_SEGMENTS, WATERMARKS, PUSHES, FUNCTIONS):
        for statement in STATEMENT.findall(script):
            op.get_bind().exec_driver_sql(statement.replace("%", "%%"))
