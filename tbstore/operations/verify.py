"""Compares online values, offline values, and values rebuilt from the daily counts."""

from __future__ import annotations

import math
import random
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tbstore.db.citus import is_distributed
from tbstore.db.connection import (
    Connection,
    Transaction,
    begin_transaction,
    connect_to_url,
    fetch_records,
    fetch_scalar,
)
from tbstore.db.queries.features.verification import rebuild_pair_features, rebuild_user_stats
from tbstore.db.snapshot import format_sql_literals
from tbstore.db.sql_files import make_call_formatter
from tbstore.features.online.plan import ViewLookup
from tbstore.features.online.reader import OnlineSession
from tbstore.features.refresh import require_published_day
from tbstore.features.views.builtin import VIEWS
from tbstore.features.views.catalogue import read_views
from tbstore.features.views.definition import View
from tbstore.utils.days import parse_zone

if TYPE_CHECKING:
    from feast import FeatureStore

Key = tuple[str, ...]
RowsByKey = dict[Key, dict[str, Any]]

MAX_KEYS_PER_USER = 1000
# Mostly active users, and some lapsed ones, who must have a row only in user_stats.
SELECT_USER_SAMPLE = """
SELECT array(
    SELECT user_id FROM tb.users FULL JOIN tb.user_stats USING (user_id)
    ORDER BY random() * CASE WHEN active_days = 0 THEN 10 ELSE 1 END LIMIT %s
)
"""
# These find a row that a rollup lacks and a row that it should not have, and users who have attributes but no event.
SELECT_ITEM_SAMPLE = """
SELECT array(SELECT item FROM (SELECT item FROM tb.pairs UNION {published_keys}) AS k ORDER BY random() LIMIT %s)
"""
SELECT_EVENTLESS_USER_SAMPLE = """
SELECT array(
    SELECT user_id FROM (SELECT user_id FROM ({published_keys}) AS p EXCEPT SELECT user_id FROM tb.users) AS k
    ORDER BY random() LIMIT %s
)
"""


@dataclass
class Verification:
    """The result of `Store.verify`.

    Attributes:
        day: The published day, or today if none is published and only real-time views were verified.
        users: The number of sampled users.
        values: The number of compared values.
        differences: One message for each missing row or unequal value.
        refresh_due: Whether data or settings have changed since the last refresh, which can explain differences.
    """

    day: date
    users: int
    values: int = 0
    differences: list[str] = field(default_factory=list)
    refresh_due: bool = False


class _LabelledRows(NamedTuple):
    label: str
    rows: RowsByKey


def verify_features(connection: Connection, sample_size: int, repo_directory: Path | None) -> Verification:
    """Verify the views for `sample_size` users or items. With `repo_directory`, read online through that Feast repo."""
    feast = None
    if repo_directory:
        from feast import FeatureStore

        feast = FeatureStore(str(repo_directory))
    with begin_transaction(connection) as transaction:
        transaction.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY; SET LOCAL jit = off")
        views = list(read_views(transaction).values())
        realtime_views = [view for view in views if view.is_realtime and view.name not in VIEWS]
        if realtime_views and fetch_scalar(transaction, "SELECT published_day FROM tb.settings") is None:
            views = realtime_views
            day = _read_today(transaction)
        else:
            day = require_published_day(transaction)
        user_ids = fetch_scalar(transaction, SELECT_USER_SAMPLE, [sample_size])
        refresh_due = fetch_scalar(transaction, "SELECT refresh_due FROM tb.settings")
        verification = Verification(day, len(user_ids), refresh_due=refresh_due)
        for view in views:
            if view.name not in VIEWS:
                sampled_ids = _sample_declared_ids(transaction, view, user_ids, sample_size)
                _verify_view(transaction, verification, view, sampled_ids, feast)
            elif "user_id" in view.keys and not view.is_computed_at_read:
                _verify_view(transaction, verification, view, user_ids, feast)
    return verification


def _sample_declared_ids(connection: Connection, view: View, user_ids: list[str], sample_size: int) -> list[str]:
    """Return values of the first key of a declared view, or of the user attributes."""
    is_by_user = "user_id" in view.keys
    query = SELECT_EVENTLESS_USER_SAMPLE if is_by_user else SELECT_ITEM_SAMPLE
    ids = fetch_scalar(connection, query.format(published_keys=view.build_published_keys_query()), [sample_size])
    return user_ids + ids if is_by_user else ids


def _verify_view(
    transaction: Transaction, verification: Verification, view: View, ids: list[str], feast: FeatureStore | None
) -> None:
    """Verify the rows whose first key is one of `ids`."""
    published_keys = f"SELECT * FROM ({view.build_published_keys_query()}) AS k WHERE {view.keys[0]} = ANY(%s)"
    candidate_keys = set(transaction.execute(published_keys, [ids]))
    if len(view.keys) == 1:
        candidate_keys.update((key,) for key in ids)
    as_of = _resolve_as_of(transaction, view, verification.day)
    rebuilt_rows = _rebuild_rows(transaction, view, ids, as_of)
    candidate_keys.update(rebuilt_rows or ())
    keys = _sample_keys(candidate_keys)
    if not keys:
        return

    offline = _LabelledRows("offline", _read_offline_rows(transaction, view, keys, as_of))
    if feast is None:
        _compare_rows(verification, view, _LabelledRows("online", _read_online_rows(transaction, view, keys)), offline)
    elif not _is_registered(feast, view):
        verification.differences.append(f"{view.name}: Feast's registry lacks its current columns. Run `feast apply`")
    elif view.is_realtime:
        _compare_rows(verification, view, *_read_comparable_rows(transaction, feast, view, keys))
    else:
        _compare_rows(verification, view, _LabelledRows("online", _read_feast_rows(feast, view, keys)), offline)
    if rebuilt_rows is not None:
        _compare_rows(verification, view, offline, _LabelledRows("rebuilt", _select_rows(rebuilt_rows, keys)))


def _read_today(connection: Connection) -> date:
    return datetime.now(parse_zone(fetch_scalar(connection, "SELECT timezone FROM tb.settings"))).date()


def _resolve_as_of(transaction: Transaction, view: View, published_day: date) -> date | datetime:
    """Return the day or time for which an online read in `transaction` has values."""
    if view.is_realtime:
        return fetch_scalar(transaction, "SELECT transaction_timestamp()")
    # The current user attributes include those that are valid from today.
    return published_day if view.offline.needs_complete_days else _read_today(transaction) + timedelta(1)


def _read_comparable_rows(
    transaction: Transaction, feast: FeatureStore, view: View, keys: list[Key]
) -> tuple[_LabelledRows, _LabelledRows]:
    """Return the rows of a real-time view from Feast, and the offline rows at the time of that read.

    Feast's snapshot lies between that of `transaction` and a new one. Keys whose rows differ in those two are left out.
    """
    online_rows = _read_feast_rows(feast, view, keys)
    read_times = [datetime.fromisoformat(row["as_of"]) for row in online_rows.values()]
    as_of = read_times[0] if read_times else fetch_scalar(transaction, "SELECT transaction_timestamp()")
    earlier_rows = _read_offline_rows(transaction, view, keys, as_of)
    with connect_to_url(transaction.url) as connection:
        later_rows = _read_offline_rows(connection, view, keys, as_of)
    unchanged_keys = [key for key in keys if earlier_rows.get(key) == later_rows.get(key)]
    return (
        _LabelledRows("online", _select_rows(online_rows, unchanged_keys)),
        _LabelledRows("offline", _select_rows(earlier_rows, unchanged_keys)),
    )


def _select_rows(rows: RowsByKey, keys: list[Key]) -> RowsByKey:
    return {key: rows[key] for key in keys if key in rows}


def _is_registered(feast: FeatureStore, view: View) -> bool:
    from tbstore.serving.source import get_view_definition, is_tbstore_view

    for feature_view in feast.list_feature_views(allow_cache=True):
        if feature_view.name == view.name and is_tbstore_view(feature_view):
            registered = get_view_definition(feature_view)
            has_same_schema = (registered.keys, registered.fields) == (view.keys, view.fields)
            return has_same_schema and registered.is_realtime == view.is_realtime
    return False


def _sample_keys(keys: set[Key]) -> list[Key]:
    """Keep MAX_KEYS_PER_USER, as each lookup reads all of a user's arrays. The array views compare the rest."""
    sampled_keys = []
    for _, group in groupby(sorted(keys), itemgetter(0)):
        user_keys = list(group)
        sampled_keys += random.sample(user_keys, min(len(user_keys), MAX_KEYS_PER_USER))
    return sampled_keys


def _transpose_keys(keys: list[Key]) -> list[list[str]]:
    return [list(column) for column in zip(*keys, strict=True)]


def _index_by_key(view: View, records: Iterable[dict[str, Any]]) -> RowsByKey:
    """Move the key columns out of each of `records`, into the keys of the result."""
    rows = {}
    for record in records:
        key = tuple(record.pop(name) for name in view.keys)
        rows[key] = record
    return rows


def _rebuild_rows(connection: Connection, view: View, ids: list[str], as_of: date | datetime) -> RowsByKey | None:
    """Return the rows whose first key is one of `ids`, or None for a view that has no independent rebuild."""
    if view.name not in VIEWS and view.offline.key_function:
        # With known_at, the function aggregates the counts and does not read the rollup.
        query = f"""
            SELECT {view.key_list}, {view.build_select_list(list(view.fields))}
            FROM {view.offline.key_function}(%s, 'infinity') AS v WHERE {view.keys[0]} = ANY(%s)
        """
        return _index_by_key(view, fetch_records(connection, query, [as_of, ids]))
    if view.name == "user_item":
        return _index_by_key(view, rebuild_pair_features(connection, ids, as_of))
    if view.name == "user_stats":
        return _index_by_key(view, rebuild_user_stats(connection, ids, as_of))
    return None


def _read_offline_rows(connection: Connection, view: View, keys: list[Key], as_of: date | datetime) -> RowsByKey:
    arrays = ", ".join(format_sql_literals("{values}::text[]", values=column) for column in _transpose_keys(keys))
    as_of_column = f"timestamptz '{as_of}' AS time" if view.is_realtime else f"date '{as_of}' AS day"
    request = f"(SELECT *, {as_of_column} FROM unnest({arrays}) AS k ({view.key_list}))"
    key_list = ", ".join(f"r.{key}" for key in view.keys)
    # Online, the as_of of the user attributes is the day of the read.
    has_same_as_of = view.offline.needs_complete_days or view.is_realtime
    field_list = view.build_select_list([name for name in view.fields if name != "as_of" or has_same_as_of])
    joins = view.build_offline_joins(make_call_formatter(is_distributed=is_distributed(connection)))
    query = f"SELECT {key_list}, {field_list} FROM {request} AS r {joins}"
    return _index_by_key(view, fetch_records(connection, query))


def _read_online_rows(connection: Connection, view: View, keys: list[Key]) -> RowsByKey:
    lookup = ViewLookup(view, list(view.fields))
    [rows] = OnlineSession(connection).read_rows([(lookup, _transpose_keys(keys))])
    return {key: dict(zip(view.fields, row, strict=False)) for key, row in zip(keys, rows, strict=True) if row}


def _read_feast_rows(feast: FeatureStore, view: View, keys: list[Key]) -> RowsByKey:
    feature_refs = [f"{view.name}:{name}" for name in view.fields]
    entities = dict(zip(view.keys, _transpose_keys(keys), strict=True))
    columns = feast.get_online_features(feature_refs, entities).to_dict()
    return {
        key: {name: columns[name][index] for name in view.fields}
        for index, key in enumerate(keys)
        if columns["as_of"][index]
    }


def _compare_rows(verification: Verification, view: View, actual: _LabelledRows, expected: _LabelledRows) -> None:
    """Compare the fields of `expected`, which may be a subset, and add the outcome to `verification`."""
    for key in sorted(actual.rows.keys() | expected.rows.keys()):
        if key not in actual.rows or key not in expected.rows:
            label = actual.label if key in expected.rows else expected.label
            verification.differences.append(f"{view.name} {key}: missing from {label}")
            continue
        verification.values += len(expected.rows[key])
        for name, expected_value in expected.rows[key].items():
            actual_value = actual.rows[key][name]
            if not _is_close(actual_value, expected_value):
                verification.differences.append(
                    f"{view.name} {key}: {name} is {actual_value} {actual.label}, and {expected_value} {expected.label}"
                )


def _is_close(actual: Any, expected: Any) -> bool:
    if isinstance(actual, list) and isinstance(expected, list):
        return len(actual) == len(expected) and all(map(_is_close, actual, expected))
    if isinstance(actual, float) and isinstance(expected, float):
        return math.isclose(actual, expected, rel_tol=1e-9, abs_tol=1e-9)
    return actual == expected
