"""What earlier loads and pushes have stored that new events must agree with: currencies and placeholder ids."""

from tbstore.db.connection import Connection, Transaction, fetch_scalar

_HAS_PUSHED_EVENTS = """(
    EXISTS (SELECT FROM tb_private.pushed_events) OR EXISTS (
        SELECT FROM tb_private.segments AS s JOIN tb_private.loads AS l USING (load_id)
        WHERE l.source = 'push' AND s.events > 0
    )
)"""
_CURRENCIES = f"""
SELECT l.source, jsonb_array_elements_text(f.options -> 'value_currencies')
FROM tb_private.load_files AS f JOIN tb_private.loads AS l USING (load_id)
WHERE jsonb_typeof(f.options -> 'value_currencies') = 'array' AND EXISTS (
    SELECT FROM tb_private.segments AS s WHERE (s.load_id, s.file_number) = (f.load_id, f.file_number) AND s.events > 0
)
UNION SELECT 'push', label FROM tb_private.push_currencies WHERE {_HAS_PUSHED_EVENTS}
"""
_LATEST_PLACEHOLDER_IDS = """
SELECT options ->> 'placeholder_ids' FROM tb_private.load_files
WHERE jsonb_typeof(options -> 'placeholder_ids') = 'string' ORDER BY load_id DESC LIMIT 1
"""
# Citus cannot read both in one query, as only the first is distributed.
_EVENT_TABLES = ("tb_private.counts WHERE removed_in IS NULL", "tb_private.pushed_events WHERE true")


def lock_currencies(transaction: Transaction) -> None:
    """Keep a concurrent load or push from adding another currency, and forget those of pushes that are all gone."""
    transaction.execute("LOCK TABLE tb_private.push_currencies IN SHARE ROW EXCLUSIVE MODE")
    transaction.execute(f"DELETE FROM tb_private.push_currencies WHERE NOT {_HAS_PUSHED_EVENTS}")


def read_currencies(connection: Connection) -> list[tuple[str, str]]:
    """Return the source and the label of each currency that still has events."""
    return connection.execute(_CURRENCIES).fetchall()


def read_push_currencies(connection: Connection) -> set[str]:
    return {label for (label,) in connection.execute("SELECT label FROM tb_private.push_currencies")}


def insert_push_currencies(transaction: Transaction, labels: list[str]) -> None:
    query = "INSERT INTO tb_private.push_currencies SELECT unnest(%s::text[]) ON CONFLICT DO NOTHING"
    transaction.execute(query, [labels])


def read_placeholder_ids(connection: Connection) -> str | None:
    """Return --placeholder-ids of the latest load that had that option."""
    return fetch_scalar(connection, _LATEST_PLACEHOLDER_IDS)


def count_user_events(connection: Connection, user_key: int) -> int:
    """Return the number of loaded and pending events of `user_key`."""
    queries = (f"SELECT coalesce(sum(events), 0) FROM {table} AND user_key = %s" for table in _EVENT_TABLES)
    return sum(fetch_scalar(connection, query, [user_key]) for query in queries)


def has_other_user_with_events(connection: Connection, user_keys: list[int], min_event_count: int) -> bool:
    """Return whether a user outside `user_keys` has `min_event_count` loaded events, or that many pending ones."""
    queries = (
        f"SELECT true FROM {table} AND user_key <> ALL(%s::bigint[]) GROUP BY user_key HAVING sum(events) >= %s LIMIT 1"
        for table in _EVENT_TABLES
    )
    return any(fetch_scalar(connection, query, [user_keys, min_event_count]) for query in queries)
