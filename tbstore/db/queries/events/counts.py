"""Bulk writes of daily counts and activity bitmaps, and the reads that a load deduplicates against."""

from datetime import date
from pathlib import Path

import numpy as np
import psycopg

from tbstore.db.citus import is_distributed
from tbstore.db.connection import Connection, Transaction, connect_to_url, fetch_scalar, is_owner
from tbstore.db.copy import copy_binary, copy_binary_file, fetch_columns
from tbstore.db.snapshot import format_array_literal, format_sql_literals

BinaryRows = np.ndarray | memoryview  # In Postgres's binary COPY format.

STORED_ROW_DTYPES = {
    "user_key": "i8",
    "pair": "i4",
    "segment_id": "i4",
    "time": "M8[us]",
    "events": "i4",
    "value": "f8",
    "checksum": "i8",
    "sequence_checksum": "i8",
    "has_details": "i4",
    "event_id": "i8",
}

_CREATE_STAGING_TABLES = """
CREATE TEMPORARY TABLE user_days (user_key bigint, last_day date, days varbit);
CREATE TEMPORARY TABLE new_activity (LIKE tb_private.activity);
"""
_CREATE_NEW_USERS = """
CREATE TEMPORARY TABLE new_users AS
SELECT * FROM pg_temp.user_days JOIN (SELECT DISTINCT user_key, user_id FROM pg_temp.input_keys) AS ids USING (user_key)
"""
# Citus joins its tables to a temporary one only through a materialized CTE.
_KEY_COLLISION = """
WITH input AS MATERIALIZED (SELECT user_key, user_id FROM pg_temp.new_users)
SELECT min(user_id), max(user_id) FROM (
    TABLE input UNION ALL SELECT user_key, u.user_id FROM tb_private.users AS u JOIN input USING (user_key)
) AS ids GROUP BY user_key HAVING min(user_id) <> max(user_id) LIMIT 1
"""
_CREATE_SUPERSEDED_EVENTS = """
CREATE TEMPORARY TABLE superseded_events (
    segment_id integer, user_key bigint, pair_key integer, day date, event_id bigint
)
"""
_STORED_ROWS = """
SELECT user_key, pair_key AS pair, segment_id, coalesce(details_checksum, 0) AS checksum,
    coalesce(sequence_checksum, 0) AS sequence_checksum,
    (num_nonnulls(details_checksum, event_ids) > 0)::integer AS has_details, last_event_at AS time, {columns}
FROM tb_private.counts AS c {events}
WHERE day = ANY({days}) AND segment_id = ANY({segment_ids}) AND num_nonnulls(removed_in) <> 1
    AND user_key BETWEEN '{first_key}' AND '{last_key}'
"""
_PER_COUNT_CLAUSES = {"columns": "events, value, 0::bigint AS event_id", "events": ""}
_PER_EVENT_CLAUSES = {
    "columns": "coalesce(e.events, 1) AS events, coalesce(e.value, 0) AS value, e.event_id",
    "events": ", unnest(c.event_ids, c.event_counts, c.event_values) AS e (event_id, events, value)",
}
_EVENT_ID_FILTERS = "SELECT string_agg(hashes, '') FROM tb_private.event_id_filters WHERE user_key = ANY({user_keys})"
_STORED_EVENTS = """
SELECT e.input_index, c.segment_id, c.load_id, c.day - date '1970-01-01' AS day
FROM (
    SELECT c.user_key, c.pair_key, c.segment_id, o.load_id, c.day, unnest(c.event_ids) AS event_id
    FROM tb_private.counts AS c JOIN tb_private.segment_origins AS o USING (segment_id)
    WHERE c.user_key = ANY({user_keys}) AND c.pair_key = ANY({pair_keys}) AND num_nonnulls(c.removed_in) = 0
) AS c
JOIN unnest({indices}, {user_keys}, {pair_keys}, {event_ids}) AS e (input_index, user_key, pair_key, event_id)
    USING (user_key, pair_key, event_id)
"""


def _format_partition_name(month: np.datetime64) -> str:
    return f"tb_private.counts_{month}".replace("-", "_")


def has_realtime_view(connection: Connection) -> bool:
    return bool(
        fetch_scalar(connection, "SELECT EXISTS (SELECT FROM tb.feature_views WHERE is_current AND is_realtime)")
    )


def has_partition(connection: Connection, month: np.datetime64) -> bool:
    return fetch_scalar(connection, "SELECT to_regclass(%s)", [_format_partition_name(month)]) is not None


def create_partition(transaction: Transaction, month: np.datetime64, *, attach: bool) -> None:
    """Create the partition of counts for `month`. Unless `attach` is true, it has no indexes until it is attached."""
    if attach and is_distributed(transaction) and not is_owner(transaction):
        # The procedure runs as the owner, and Citus lets only one role use a shard in a transaction.
        with connect_to_url(transaction.url) as connection, connection.transaction():
            connection.execute("SET LOCAL lock_timeout = '1min'")  # Postgres cannot see that `transaction` waits.
            connection.execute("CALL tb_private.add_partition(%s)", [f"{month}-01"])
    elif attach:
        transaction.execute("CALL tb_private.add_partition(%s)", [f"{month}-01"])
    else:
        transaction.execute(f"CREATE TABLE {_format_partition_name(month)} (LIKE tb_private.counts)")
        transaction.execute(f"ALTER TABLE {_format_partition_name(month)} REPLICA IDENTITY FULL")


def attach_partition(transaction: Transaction, month: np.datetime64) -> None:
    """Attach, index and analyze a partition. Unlike CREATE ... PARTITION OF, this does not block readers."""
    partition = _format_partition_name(month)
    transaction.execute(
        f"ALTER TABLE tb_private.counts ATTACH PARTITION {partition} "
        f"FOR VALUES FROM ('{month}-01') TO ('{month + np.timedelta64(1, 'M')}-01')"
    )
    transaction.execute(f"ANALYZE {partition} (user_key, pair_key, day, segment_id)")


def drop_indexes_if_empty(transaction: Transaction) -> list[str]:
    """Drop the secondary indexes of users and activity if both are empty and unlocked. Return their definitions."""
    tables = ["tb_private.users", "tb_private.activity"]
    has_rows = "SELECT EXISTS (SELECT FROM tb_private.users) OR EXISTS (SELECT FROM tb_private.activity)"
    if fetch_scalar(transaction, has_rows):
        return []
    try:
        with transaction.transaction():
            transaction.execute(f"LOCK TABLE {', '.join(tables)} NOWAIT")
    except psycopg.errors.LockNotAvailable:
        return []
    indexes = transaction.execute(
        "SELECT indexrelid::regclass::text, pg_get_indexdef(indexrelid) FROM pg_index "
        "WHERE indrelid = ANY(%s::regclass[]) AND NOT indisprimary",
        [tables],
    ).fetchall()
    # A truncated table is new to the transaction: its rows can be frozen, and with wal_level = minimal skip the log.
    transaction.execute(f"DROP INDEX {', '.join(index for index, _ in indexes)}; TRUNCATE {', '.join(tables)}")
    return [definition for _, definition in indexes]


def create_staging_tables(transaction: Transaction) -> None:
    """Create the temporary tables for `copy_activity` and `merge_activity`."""
    transaction.execute(_CREATE_STAGING_TABLES)


def drop_staging_tables(transaction: Transaction) -> None:
    transaction.execute("DROP TABLE pg_temp.user_days, pg_temp.new_users, pg_temp.new_activity")


def copy_counts(
    transaction: Transaction, month: np.datetime64, column_names: list[str], rows: BinaryRows, *, freeze: bool
) -> None:
    copy_binary(transaction, f"{_format_partition_name(month)} ({', '.join(column_names)})", rows, freeze=freeze)


def copy_activity(
    transaction: Transaction, pair_rows: BinaryRows, user_rows: BinaryRows, *, is_first_load: bool
) -> None:
    """Stage activity bitmaps for `merge_activity`. If `is_first_load` is true, `pair_rows` are written directly."""
    activity_table = "tb_private.activity" if is_first_load else "pg_temp.new_activity"
    copy_binary(transaction, activity_table, pair_rows, freeze=is_first_load)
    copy_binary(transaction, "pg_temp.user_days", user_rows)


def copy_event_id_filters(transaction: Transaction, rows: BinaryRows) -> None:
    copy_binary(transaction, "tb_private.event_id_filters", rows)


def merge_activity(transaction: Transaction, index_definitions: list[str]) -> tuple[str, str] | None:
    """Execute `index_definitions`, and upsert the staged users and activity.

    Return two user ids that have the same key, if any do. The transaction must then be rolled back.
    """
    transaction.execute("ANALYZE pg_temp.user_days (user_key), pg_temp.input_keys (user_key)")
    user_id_count = transaction.execute(_CREATE_NEW_USERS).rowcount
    for definition in index_definitions:
        transaction.execute(definition)
    if fetch_scalar(transaction, "CALL tb_private.merge_activity(NULL)") >= user_id_count:
        return None
    [(user_id, other_user_id)] = transaction.execute(_KEY_COLLISION)
    return user_id, other_user_id


def supersede_events(transaction: Transaction, path: Path, change_id: int, load_id: int) -> None:
    """Supersede the (segment_id, user_key, pair_key, day, event_id) rows in the binary COPY file `path`."""
    transaction.execute(_CREATE_SUPERSEDED_EVENTS)
    copy_binary_file(transaction, "pg_temp.superseded_events", path)
    transaction.execute("CALL tb_private.supersede_counts(%s, %s)", [change_id, load_id])
    transaction.execute("DROP TABLE pg_temp.superseded_events")


def analyze_event_tables(connection: Connection) -> None:
    tables = ["activity", "users", "segments", "counts (user_key, pair_key, day, segment_id)"]
    if not is_distributed(connection):
        tables += ["pairs", "segment_origins"]
    connection.execute(f"ANALYZE {', '.join(f'tb_private.{table}' for table in tables)}")


def fetch_stored_rows(
    connection: Connection, days: list[date], segment_ids: np.ndarray, user_keys: range, *, per_event: bool
) -> dict[str, np.ndarray]:
    """Return the current counts of `segment_ids` on `days` for `user_keys`, as STORED_ROW_DTYPES of shape (n_rows,).

    If `per_event` is true, there is a row for each event id. `time` counts from Postgres's epoch.
    """
    query = _STORED_ROWS.format(
        **_PER_EVENT_CLAUSES if per_event else _PER_COUNT_CLAUSES,
        days=format_sql_literals("{days}::date[]", days=days),
        segment_ids=format_array_literal(segment_ids, "integer"),
        first_key=user_keys.start,
        last_key=user_keys.stop - 1,
    )
    return fetch_columns(connection, query, STORED_ROW_DTYPES)


def fetch_event_id_filters(connection: Connection, user_keys: np.ndarray) -> np.ndarray:
    """Return the low 32 bits of every stored event id of `user_keys`, shape (n_stored_ids,)."""
    query = _EVENT_ID_FILTERS.format(user_keys=format_array_literal(user_keys, "bigint"))
    [(packed,)] = connection.execute(query, binary=True).fetchall()
    return np.frombuffer(packed or b"", ">u4")


def find_stored_events(
    connection: Connection, indices: np.ndarray, user_keys: np.ndarray, pair_keys: np.ndarray, event_ids: np.ndarray
) -> dict[str, np.ndarray]:
    """Return, as input_index, the `indices` of the events that are stored, with their segment_id, load_id and day.

    The four arrays have shape (n_events,). The query reads all counts of these users, so prefilter the events.
    """
    dtypes = dict.fromkeys(["input_index", "segment_id", "load_id", "day"], "i4")
    if not len(indices):
        return {name: np.empty(0, dtype) for name, dtype in dtypes.items()}
    query = _STORED_EVENTS.format(
        indices=format_array_literal(indices, "integer"),
        user_keys=format_array_literal(user_keys, "bigint"),
        pair_keys=format_array_literal(pair_keys, "integer"),
        event_ids=format_array_literal(event_ids, "bigint"),
    )
    return fetch_columns(connection, query, dtypes)
