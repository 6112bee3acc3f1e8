"""Maps user ids and (event type, item) pairs to the store's integer keys."""

import json
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from tbstore.db.connection import Connection, Transaction, fetch_scalar
from tbstore.db.copy import copy_arrow, fetch_columns

_ERASED_NUMBERS = """
SELECT number FROM pg_temp.input_ids
WHERE tb_private.compute_user_key(user_id, %s) IN (SELECT user_key FROM tb_private.erased_users)
"""
_CREATE_INPUT_KEYS = """
CREATE TEMPORARY TABLE input_keys ON COMMIT DROP AS
SELECT number, user_id, tb_private.compute_user_key(user_id, %s) AS user_key FROM pg_temp.input_ids
"""
_USER_KEYS = """
SELECT number, user_key, EXISTS (SELECT FROM tb_private.erased_users AS e WHERE e.user_key = input.user_key)::integer
    AS is_erased
FROM (
    SELECT number, tb_private.compute_user_key(user_id, %s) AS user_key
    FROM json_array_elements_text(%s) WITH ORDINALITY AS ids (user_id, number) OFFSET 0
) AS input
"""
# Citus joins its tables to a temporary one only through a materialized CTE.
_RESOLVE_PAIR_KEYS = """
WITH input AS MATERIALIZED (TABLE pg_temp.input_pairs),
matched AS (SELECT number, event_type, item, pair_key FROM input LEFT JOIN tb_private.pairs USING (item, event_type)),
added AS ({added})
SELECT string_agg(int4send(coalesce(matched.pair_key, added.pair_key)), '' ORDER BY number)
FROM matched LEFT JOIN added USING (item, event_type)
"""
# ON CONFLICT would consume a sequence value for each existing pair.
_INSERT_PAIRS = """
INSERT INTO tb_private.pairs (event_type, item)
SELECT DISTINCT event_type, item FROM matched WHERE pair_key IS NULL ORDER BY item, event_type
RETURNING event_type, item, pair_key
"""
_PLACEHOLDER_PAIRS = """
SELECT event_type, item, -1 - min(number)::integer AS pair_key FROM matched WHERE pair_key IS NULL GROUP BY 1, 2
"""
_PAIR_KEYS = """
SELECT coalesce(pair_key, -1) FROM unnest(%b::text[], %b::text[]) WITH ORDINALITY AS input (event_type, item, number)
LEFT JOIN tb_private.pairs USING (item, event_type) ORDER BY number
"""


def read_salt(connection: Connection) -> bytes:
    # As a subquery, this would make Citus run the whole query over a connection that has no temporary tables.
    return fetch_scalar(connection, "SELECT salt FROM tb_private.settings")


def _fetch_packed_array(connection: Connection, query: str, dtype: str) -> np.ndarray:
    [(packed,)] = connection.execute(query, binary=True).fetchall()
    return np.frombuffer(packed or b"", ">" + dtype).astype(dtype)


def find_erased_users(connection: Connection, ids: Iterable[pa.RecordBatch]) -> list[int]:
    """Return the `number` of each (number, user_id) row of `ids` whose user has been erased."""
    if not fetch_scalar(connection, "SELECT EXISTS (SELECT FROM tb_private.erased_users)"):
        return []
    with connection.transaction(force_rollback=True):
        connection.execute("CREATE TEMPORARY TABLE input_ids (number integer, user_id text)")
        copy_arrow(connection, "pg_temp.input_ids", ids)
        return [number for (number,) in connection.execute(_ERASED_NUMBERS, [read_salt(connection)])]


def stage_user_keys(transaction: Transaction, ids: Iterable[pa.RecordBatch]) -> np.ndarray:
    """Fill pg_temp.input_keys from the (number, user_id) rows of `ids`. Return the keys by number, shape (n_ids,)."""
    transaction.execute(
        "DROP TABLE IF EXISTS pg_temp.input_keys; CREATE TEMPORARY TABLE input_ids (number bigint, user_id text)"
    )
    copy_arrow(transaction, "pg_temp.input_ids", ids)
    transaction.execute(_CREATE_INPUT_KEYS, [read_salt(transaction)])
    transaction.execute("DROP TABLE pg_temp.input_ids")
    query = "SELECT string_agg(int8send(user_key), '' ORDER BY number) FROM input_keys"
    return _fetch_packed_array(transaction, query, "i8")


def fetch_user_keys(connection: Connection, user_ids: list[str], salt: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Return the key of each of `user_ids`, and whether that user is erased. Both have shape (n_users,)."""
    dtypes = {"number": "i8", "user_key": "i8", "is_erased": "i4"}
    users = fetch_columns(connection, _USER_KEYS, dtypes, [salt, json.dumps(user_ids, ensure_ascii=False)])
    order = users["number"].argsort()
    return users["user_key"][order], users["is_erased"][order] > 0


def resolve_pair_keys(transaction: Transaction, pairs: Iterable[pa.RecordBatch], *, insert: bool) -> np.ndarray:
    """Return the keys of the (number, event_type, item) rows of `pairs` by number, shape (n_pairs,).

    If `insert` is true, new pairs are inserted. Otherwise they get negative placeholder keys.
    """
    transaction.execute("CREATE TEMPORARY TABLE input_pairs (number bigint, event_type text, item text)")
    copy_arrow(transaction, "pg_temp.input_pairs", pairs)
    transaction.execute("ANALYZE pg_temp.input_pairs (number)")
    query = _RESOLVE_PAIR_KEYS.format(added=_INSERT_PAIRS if insert else _PLACEHOLDER_PAIRS)
    pair_keys = _fetch_packed_array(transaction, query, "i4")
    transaction.execute("DROP TABLE pg_temp.input_pairs")
    return pair_keys


def fetch_pair_keys(connection: Connection, event_types: list[str], items: list[str]) -> np.ndarray:
    """Return the key of each pair in the parallel `event_types` and `items`, or -1 if unknown. Shape (n_pairs,)."""
    return np.array([pair_key for (pair_key,) in connection.execute(_PAIR_KEYS, [event_types, items])])
