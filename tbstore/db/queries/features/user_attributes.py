"""User attributes: their types, their loads, the loaded rows, and the history that is derived from those.

Days are YYYY-MM-DD text or "infinity", which sort correctly. Values are JSON text, parsed only where they change.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Literal, NamedTuple

import pyarrow as pa

from tbstore.db.connection import Connection, Transaction, fetch_json, fetch_scalar, is_owner
from tbstore.db.copy import copy_arrow

if TYPE_CHECKING:
    from tbstore.db.snapshot import Snapshot

AttributeType = Literal["text", "float8", "boolean", "date"]

ROW_COLUMNS = ["user_key", "checksum", "first_day", "valid_at", "attributes"]
# Without the range, the planner would scan the whole table for each batch of keys.
_HAS_USER_KEY = "{0}.user_key BETWEEN %(min_key)s AND %(max_key)s AND {0}.user_key = ANY(%(user_keys)s::bigint[])"
_IS_BATCH_ROW = _HAS_USER_KEY.format("r")
_IS_BATCH_PERIOD = f"{_HAS_USER_KEY.format('h')} AND h.removed_in IS NULL"
_IS_IN_LOAD = "%(load_id)s >= first_load_id AND substring(load_bits FROM %(load_id)s - first_load_id + 1 FOR 1) = B'1'"
_ADD_ROWS_TO_LOAD = f"""
UPDATE tb_private.user_attribute_rows AS r
SET load_bits = load_bits || lpad('1', %(load_id)s - first_load_id - length(load_bits) + 1, '0')::varbit
WHERE {_IS_BATCH_ROW} AND checksum = ANY(%(checksums)s::bigint[]) RETURNING checksum
"""
_REMOVE_ROWS_FROM_LOAD = f"""
UPDATE tb_private.user_attribute_rows AS r SET load_bits = set_bit(load_bits, %(load_id)s - first_load_id, 0)
WHERE {_IS_BATCH_ROW} AND {_IS_IN_LOAD}
"""
# Subscripts take the place of joins to unnested arrays, for which the planner has no statistics.
_INPUT_INDEX = "width_bucket(h.user_key, %(user_keys)s::bigint[])"
_SUPERSEDE_PERIODS = f"""
UPDATE tb_private.user_attribute_history AS h SET removed_in = %(change_id)s
WHERE {_IS_BATCH_PERIOD} AND h.first_day >= (%(first_days)s::date[])[{_INPUT_INDEX}]
"""
_UPDATED_VALUES = f"jsonb_strip_nulls(h.attributes || (%(updates)s::jsonb -> ({_INPUT_INDEX} - 1)))"
_OUTDATED_USERS = f"""
SELECT h.user_key FROM tb_private.user_attribute_history AS h
WHERE {_IS_BATCH_PERIOD} AND h.last_day = 'infinity' AND {_UPDATED_VALUES} <> h.attributes
"""
_APPEND_PERIODS = f"""
WITH superseded AS (
    UPDATE tb_private.user_attribute_history AS h SET removed_in = %(change_id)s
    WHERE {_IS_BATCH_PERIOD} AND h.last_day = 'infinity'
    RETURNING h.user_key, h.user_id, h.first_day, h.attributes, {_UPDATED_VALUES} AS new_attributes
)
INSERT INTO tb_private.user_attribute_history (added_in, user_key, user_id, first_day, last_day, attributes)
SELECT %(change_id)s::integer, s.user_key, s.user_id, period.* FROM superseded AS s, LATERAL (
    VALUES (s.first_day, %(day)s::date - 1, s.attributes), (%(day)s::date, date 'infinity', s.new_attributes)
) AS period (first_day, last_day, attributes)
WHERE period.first_day <= period.last_day
"""
_DECLARED_VIEWS = """
SELECT DISTINCT 'the feature view ' || name FROM tb_private.view_definitions, jsonb_each(inputs) AS input
WHERE retired_at IS NULL AND input.value ->> 'kind' = 'attribute' AND input.value ->> 'name' = %s
"""
_COLUMN_DEPENDENTS = """
SELECT DISTINCT CASE
    WHEN r.oid IS NULL THEN pg_describe_object(d.classid, d.objid, 0) ELSE 'the view ' || r.ev_class::regclass
END
FROM pg_depend AS d
JOIN pg_attribute AS a ON (a.attrelid, a.attnum) = (d.refobjid, d.refobjsubid)
LEFT JOIN pg_rewrite AS r ON d.classid = 'pg_rewrite'::regclass AND r.oid = d.objid
WHERE d.refclassid = 'pg_class'::regclass AND a.attrelid = 'tb.user_attributes'::regclass AND a.attname = %s
"""
_MODELS = """
SELECT 'the model of ' || name FROM tb.feature_consumers WHERE view_name = 'user_attributes' AND column_name = %s
"""
_DELETE_VALUES = [
    "UPDATE tb_private.user_attribute_rows SET attributes = attributes - %(name)s::text, checksum = NULL "
    "WHERE attributes ? %(name)s",
    "UPDATE tb_private.user_attribute_history SET attributes = attributes - %(name)s::text WHERE attributes ? %(name)s",
    "UPDATE tb_private.user_attribute_loads SET attribute_names = array_remove(attribute_names, %(name)s)",
    "DELETE FROM tb_private.user_attribute_types WHERE name = %(name)s",
]


class AttributeLoad(NamedTuple):
    """`first_day` and `valid_at` apply to its rows that have no first_day."""

    load_id: int
    loaded_at: datetime
    first_day: str
    valid_at: datetime | None
    attribute_names: list[str]


class StoredRow(NamedTuple):
    first_day: str | None
    valid_at: datetime | None
    attributes: str
    first_load_id: int
    load_bits: str  # Character n is "1" if the load first_load_id + n contains the row.


class Period(NamedTuple):
    """A user's values as of the days from `first_day` to `last_day`, both included."""

    user_id: str
    first_day: str
    last_day: str
    attributes: str


def _format_array(values: Iterable[int | str]) -> str:
    """Return an array literal of numbers or days. The driver takes several times longer to adapt a list."""
    return "{" + ",".join(map(str, values)) + "}"


def _format_updates(updates_by_user: Mapping[int, str]) -> str:
    """Return a JSON array of the updates, in the order of the user keys."""
    return "[" + ",".join(updates_by_user[user_key] for user_key in sorted(updates_by_user)) + "]"


def _build_parameters(user_keys: Collection[int], **others: object) -> dict[str, object]:
    """Return the parameters of _HAS_USER_KEY, with `others`. The keys are sorted, as _INPUT_INDEX needs them."""
    bounds = {"min_key": min(user_keys, default=0), "max_key": max(user_keys, default=0)}
    return {"user_keys": _format_array(sorted(user_keys)), **bounds, **others}


def _fetch_integers(connection: Connection, query: str, user_keys: Collection[int], **parameters: object) -> list[int]:
    """Return the only column of `query`, which is not executed without `user_keys`."""
    if not user_keys:
        return []
    return [value for (value,) in connection.execute(query, _build_parameters(user_keys, **parameters)).fetchall()]


def prepare_transaction(transaction: Transaction) -> None:
    """Citus can define a view, or join tables, after a write only if it used one connection to each worker."""
    transaction.execute("SET LOCAL citus.multi_shard_modify_mode = sequential")


def read_attribute_types(source: "Connection | Snapshot") -> dict[str, AttributeType]:
    return fetch_json(
        source,
        "SELECT coalesce(json_object_agg(name, data_type ORDER BY name), '{}')::text FROM tb.user_attribute_types",
    )


def insert_attribute_types(transaction: Transaction, types: Mapping[str, AttributeType]) -> None:
    for name, data_type in types.items():
        transaction.execute(
            "INSERT INTO tb_private.user_attribute_types "
            "SELECT %s, %s, coalesce(max(position), 0) + 1 FROM tb_private.user_attribute_types",
            [name, data_type],
        )


def define_attribute_view(transaction: Transaction) -> None:
    """Give tb.user_attributes a column for each attribute. Its readers are blocked until the commit."""
    transaction.execute("CALL tb_private.define_user_attribute_view()")


def list_attribute_dependents(connection: Connection, name: str) -> list[str]:
    """Return a description of each declared view, model and database object that uses the attribute `name`."""
    queries = (_DECLARED_VIEWS, _COLUMN_DEPENDENTS, _MODELS)
    return sorted(description for query in queries for (description,) in connection.execute(query, [name]))


def delete_attribute(transaction: Transaction, name: str) -> None:
    """Delete the attribute with all its values, superseded ones included."""
    for statement in _DELETE_VALUES:
        transaction.execute(statement, {"name": name})


def read_loads(connection: Connection) -> list[AttributeLoad]:
    """Return the loads that have not been unloaded, by first_day."""
    rows = connection.execute(
        "SELECT load_id, loaded_at, first_day::text, valid_at, attribute_names FROM tb_private.user_attribute_loads "
        "WHERE unloaded_at IS NULL ORDER BY 3"
    )
    return [AttributeLoad(*row) for row in rows]


def insert_load(
    transaction: Transaction, loaded_at: datetime, first_day: str, valid_at: str | None, attribute_names: list[str]
) -> int:
    """Return the id of the new load. The caller holds the write lock, so ids have no gaps."""
    return fetch_scalar(
        transaction,
        "INSERT INTO tb_private.user_attribute_loads SELECT coalesce(max(load_id), 0) + 1, %s, %s, %s, %s, 0, 0 "
        "FROM tb_private.user_attribute_loads RETURNING load_id",
        [loaded_at, first_day, valid_at, attribute_names],
    )


def record_user_counts(transaction: Transaction, load_id: int, user_count: int, changed_count: int) -> None:
    transaction.execute(
        "UPDATE tb_private.user_attribute_loads SET users = %s, changed_users = %s WHERE load_id = %s",
        [user_count, changed_count, load_id],
    )


def mark_unloaded(transaction: Transaction, load_id: int) -> None:
    query = "UPDATE tb_private.user_attribute_loads SET unloaded_at = clock_timestamp() WHERE load_id = %s"
    transaction.execute(query, [load_id])


def add_rows_to_load(
    transaction: Transaction, load_id: int, user_keys: Collection[int], checksums: Iterable[int]
) -> list[int]:
    """Record that the load contains the stored rows with `checksums`. Return the checksums that are stored."""
    return _fetch_integers(
        transaction, _ADD_ROWS_TO_LOAD, user_keys, load_id=load_id, checksums=_format_array(checksums)
    )


def insert_rows(transaction: Transaction, load_id: int, rows: pa.Table) -> None:
    """Insert the ROW_COLUMNS of `rows`."""
    rows = rows.select(ROW_COLUMNS).append_column("first_load_id", pa.repeat(load_id, len(rows)))
    rows = rows.append_column("load_bits", pa.repeat(1, len(rows)))
    copy_arrow(transaction, f"tb_private.user_attribute_rows ({', '.join(rows.column_names)})", rows)


def list_load_users(connection: Connection, load_id: int) -> list[int]:
    query = f"SELECT DISTINCT user_key FROM tb_private.user_attribute_rows WHERE {_IS_IN_LOAD} ORDER BY 1"
    return [user_key for (user_key,) in connection.execute(query, {"load_id": load_id})]


def remove_rows_from_load(transaction: Transaction, load_id: int, user_keys: Collection[int]) -> None:
    """Remove the rows of `user_keys` from the load, and delete those that no other load contains."""
    parameters = _build_parameters(user_keys, load_id=load_id)
    transaction.execute(_REMOVE_ROWS_FROM_LOAD, parameters)
    transaction.execute(
        f"DELETE FROM tb_private.user_attribute_rows AS r WHERE {_IS_BATCH_ROW} AND bit_count(load_bits) = 0",
        parameters,
    )


def find_stored_users(connection: Connection, user_keys: Collection[int]) -> list[int]:
    query = f"SELECT DISTINCT user_key FROM tb_private.user_attribute_rows AS r WHERE {_IS_BATCH_ROW}"
    return _fetch_integers(connection, query, user_keys)


def find_users_with_later_rows(connection: Connection, user_keys: Collection[int], day: str) -> list[int]:
    """Return those of `user_keys` that have a row with a first_day of its own, on or after `day`."""
    query = f"SELECT user_key FROM tb_private.user_attribute_rows AS r WHERE {_IS_BATCH_ROW} AND first_day >= %(day)s"
    return _fetch_integers(connection, query, user_keys, day=day)


def read_rows(connection: Connection, user_keys: Collection[int]) -> dict[int, list[StoredRow]]:
    rows_by_user = defaultdict(list)
    for row in connection.execute(
        "SELECT user_key, first_day::text, valid_at, attributes::text, first_load_id, load_bits::text "
        f"FROM tb_private.user_attribute_rows AS r WHERE {_IS_BATCH_ROW}",
        _build_parameters(user_keys),
    ).fetchall():
        rows_by_user[row[0]].append(StoredRow._make(row[1:]))
    return rows_by_user


def read_periods(connection: Connection, user_keys: Collection[int]) -> dict[int, list[Period]]:
    """Return the current history of those of `user_keys` that have one, in the order of days."""
    periods_by_user: dict[int, list[Period]] = {}
    for row in connection.execute(
        "SELECT user_key, user_id, first_day::text, last_day::text, attributes::text "
        f"FROM tb_private.user_attribute_history AS h WHERE {_IS_BATCH_PERIOD} ORDER BY h.first_day",
        _build_parameters(user_keys),
    ).fetchall():
        periods_by_user.setdefault(row[0], []).append(Period._make(row[1:]))
    return periods_by_user


def find_outdated_users(connection: Connection, updates_by_user: Mapping[int, str]) -> list[int]:
    """Return the user keys whose last period would change if their update were applied to it."""
    return _fetch_integers(connection, _OUTDATED_USERS, updates_by_user, updates=_format_updates(updates_by_user))


def append_periods(transaction: Transaction, change_id: int, day: str, updates_by_user: Mapping[int, str]) -> None:
    """Apply each user's update from `day` on. That day must lie in the user's last period."""
    updates = _format_updates(updates_by_user)
    transaction.execute(
        _APPEND_PERIODS, _build_parameters(updates_by_user, change_id=change_id, day=day, updates=updates)
    )


def supersede_periods(transaction: Transaction, change_id: int, first_days_by_user: Mapping[int, str]) -> None:
    """Supersede each user's current periods that start on or after the user's day."""
    first_days = _format_array(first_days_by_user[user_key] for user_key in sorted(first_days_by_user))
    transaction.execute(
        _SUPERSEDE_PERIODS, _build_parameters(first_days_by_user, change_id=change_id, first_days=first_days)
    )


def insert_periods(transaction: Transaction, change_id: int, periods: pa.Table) -> None:
    """Insert `periods`, which has user_key and then the fields of Period."""
    columns = ", ".join(["user_key", *Period._fields, "added_in"])
    periods = periods.append_column("added_in", pa.repeat(change_id, len(periods)))
    copy_arrow(transaction, f"tb_private.user_attribute_history ({columns})", periods)


def update_rollups(transaction: Transaction, user_keys: Iterable[int], first_days: Iterable[str]) -> None:
    """Recompute what declared views store, from each user's first changed day on."""
    transaction.execute(
        "CALL tb_private.update_attribute_rollups(%s::bigint[], %s::date[])",
        [_format_array(user_keys), _format_array(first_days)],
    )


def analyze_attributes(connection: Connection) -> None:
    if is_owner(connection):
        connection.execute("ANALYZE tb_private.user_attribute_rows (user_key), tb_private.user_attribute_history")
