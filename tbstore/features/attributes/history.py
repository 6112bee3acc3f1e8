"""Derives users' histories from their loaded rows, and writes the periods that change."""

import json
import sys
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date, datetime, timedelta
from functools import lru_cache
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tbstore.db.connection import Transaction
from tbstore.db.queries.events.loads import begin_change, finish_change
from tbstore.db.queries.features import user_attributes as queries
from tbstore.db.queries.features.user_attributes import AttributeLoad, Period, StoredRow

OPEN_END = "infinity"
BEFORE_ALL_DAYS = ""
UNLOAD_BATCH_SIZE = 10_000

Values = dict[str, Any]
# With integers as floats, 100000000000000000000 from Postgres equals the 1e20 that was loaded.
_parse_values = json.JSONDecoder(parse_int=float).decode
_format_values = json.JSONEncoder(ensure_ascii=False).encode


class Update(NamedTuple):
    """One row as one load contained it. Updates apply in the order of their fields."""

    first_day: str
    time: datetime  # Its valid_at. A row that is valid from a whole day has the time of its load.
    load_id: int
    attributes: str


def _apply_update(values: Values, attributes: str) -> Values:
    return {name: value for name, value in (values | _parse_values(attributes)).items() if value is not None}


@lru_cache(maxsize=1 << 16)
def _get_previous_day(day: str) -> str:
    return str(date.fromisoformat(day) - timedelta(days=1))


def _is_redundant(periods: Sequence[Period], first_day: str, attributes: str) -> bool:
    """Return whether the history already has `attributes` as of `first_day`, so that adding them changes nothing."""
    for period in reversed(periods):
        if period.first_day <= first_day:
            values = _parse_values(period.attributes)
            return all(values.get(name) == value for name, value in _parse_values(attributes).items())
    return False


def compute_periods(user_id: str, previous: Period | None, updates: Sequence[Update]) -> list[Period]:
    """Return the history from the period `previous` on, given the sorted `updates` that start after its first day."""
    periods = [previous._replace(last_day=OPEN_END)] if previous else []
    values = _parse_values(previous.attributes) if previous else None
    for first_day, day_updates in groupby(updates, attrgetter("first_day")):
        new_values = values or {}
        for update in day_updates:
            new_values = _apply_update(new_values, update.attributes)
        if new_values != values:
            if periods:
                periods[-1] = periods[-1]._replace(last_day=_get_previous_day(first_day))
            periods.append(Period(user_id, first_day, OPEN_END, _format_values(new_values)))
            values = new_values
    return periods


def _has_same_values(left: Period, right: Period) -> bool:
    return left.attributes == right.attributes or _parse_values(left.attributes) == _parse_values(right.attributes)


def _find_first_change(old: Sequence[Period], new: Sequence[Period]) -> str:
    """Return the first day as of which the values differ. `old` and `new` start with their first differing period."""
    if old and new and old[0].first_day == new[0].first_day and _has_same_values(old[0], new[0]):
        old, new = old[1:], new[1:]  # Only its last day differs.
    return min(periods[0].first_day for periods in (old, new) if periods)


class HistoryWriter:
    """Keeps the history equal to what the loads that are not unloaded imply. The caller holds the write lock."""

    def __init__(self, transaction: Transaction) -> None:
        self.user_count = 0
        self.changed_user_keys = array("q")
        self._first_changed_days: list[str] = []
        self._transaction = transaction
        self._loads = queries.read_loads(transaction)
        self._loads_by_id = {load.load_id: load for load in self._loads}
        self._change_id: int | None = None

    def add_rows(self, load_id: int, rows: pa.Table) -> None:
        """Add a batch from `StagedRows.read_batches` to the load."""
        transaction = self._transaction
        user_keys = rows["user_key"].to_numpy()  # (n_rows,)
        distinct_keys, row_counts = np.unique(user_keys, return_counts=True)
        self.user_count += len(distinct_keys)
        stored_keys = queries.find_stored_users(transaction, distinct_keys.tolist())
        checksums = rows["checksum"].to_numpy()
        stored_checksums = queries.add_rows_to_load(transaction, load_id, stored_keys, checksums.tolist())
        queries.insert_rows(transaction, load_id, rows.filter(~np.isin(checksums, stored_checksums)))

        # The rows of a first load and of a snapshot need no merging, and are written without parsing them here.
        is_sole = np.repeat(row_counts == 1, row_counts)
        is_first = is_sole & ~np.isin(user_keys, stored_keys)
        is_last = is_sole & ~is_first & rows["first_day"].is_null().to_numpy() & (load_id == self._find_last_load())
        load_day = self._loads_by_id[load_id].first_day
        is_last &= ~np.isin(
            user_keys, queries.find_users_with_later_rows(transaction, user_keys[is_last].tolist(), load_day)
        )
        self._insert_first_rows(rows.filter(is_first))
        self._append_last_rows(rows.filter(is_last), load_day)
        self._merge_rows(rows.filter(~(is_first | is_last)))

    def remove_load(self, load_id: int) -> None:
        """Remove the rows of a load that has been marked as unloaded."""
        all_user_keys = queries.list_load_users(self._transaction, load_id)
        for start in range(0, len(all_user_keys), UNLOAD_BATCH_SIZE):
            user_keys = all_user_keys[start : start + UNLOAD_BATCH_SIZE]
            queries.remove_rows_from_load(self._transaction, load_id, user_keys)
            periods_by_user = queries.read_periods(self._transaction, user_keys)
            user_ids = {user_key: periods[0].user_id for user_key, periods in periods_by_user.items()}
            self._rebuild_users(user_ids, dict.fromkeys(user_keys, BEFORE_ALL_DAYS), periods_by_user)

    def finish_change(self) -> None:
        """Call this last, because it records the time from which the new periods are known."""
        if self._change_id is not None:
            queries.update_rollups(self._transaction, self.changed_user_keys, self._first_changed_days)
            finish_change(self._transaction)

    def _find_last_load(self) -> int:
        """Return the id of the load whose rows with no first_day apply after those of all others."""
        return max(_build_load_update(load, "") for load in self._loads).load_id

    def _insert_first_rows(self, rows: pa.Table) -> None:
        """Start the history of new users who have one row each."""
        if len(rows):
            last_days = pa.repeat(OPEN_END, len(rows))
            periods = rows.select(["user_key", "user_id", "effective_day", "non_null_attributes"])
            queries.insert_periods(
                self._transaction, self._begin_change(), periods.add_column(3, "last_day", last_days)
            )
            self._record_changes(*_list_columns(rows, "user_key", "effective_day"))

    def _append_last_rows(self, rows: pa.Table, day: str) -> None:
        """Apply rows, one for each user, that count from `day` and follow all of their user's other rows."""
        updates_by_user = dict(zip(*_list_columns(rows, "user_key", "attributes"), strict=True))
        if outdated_keys := queries.find_outdated_users(self._transaction, updates_by_user):
            updates_by_user = {user_key: updates_by_user[user_key] for user_key in outdated_keys}
            queries.append_periods(self._transaction, self._begin_change(), day, updates_by_user)
            self._record_changes(outdated_keys, [day] * len(outdated_keys))

    def _merge_rows(self, rows: pa.Table) -> None:
        """Rebuild the history of the users who have a row that it does not already imply."""
        if not len(rows):
            return
        columns = _list_columns(rows, "user_key", "user_id", "effective_day", "attributes")
        periods_by_user = queries.read_periods(self._transaction, set(columns[0]))
        user_ids = {}
        start_days: dict[int, str] = {}
        for user_key, user_id, first_day, attributes in zip(*columns, strict=True):
            start_days[user_key] = min(first_day, start_days.get(user_key, OPEN_END))
            if not _is_redundant(periods_by_user.get(user_key, ()), first_day, attributes):
                user_ids[user_key] = user_id
        self._rebuild_users(user_ids, start_days, periods_by_user)

    def _rebuild_users(
        self, user_ids: Mapping[int, str], start_days: Mapping[int, str], periods_by_user: Mapping[int, list[Period]]
    ) -> None:
        """Recompute the history of each user key in `user_ids`, from its day in `start_days` on."""
        if not user_ids:
            return
        rows_by_user = queries.read_rows(self._transaction, user_ids)
        superseded_days: dict[int, str] = {}
        added_periods: list[tuple[int, str, str, str, str]] = []
        for user_key, user_id in user_ids.items():
            start_day = start_days[user_key]
            stored_periods = periods_by_user.get(user_key, [])
            earlier_count = bisect_left(stored_periods, start_day, key=attrgetter("first_day"))
            previous = stored_periods[earlier_count - 1] if earlier_count else None
            updates = sorted(update for row in rows_by_user[user_key] for update in self._list_updates(row, start_day))
            old = stored_periods[max(earlier_count - 1, 0) :]
            new = compute_periods(user_id, previous, updates)
            while old and new and old[0][:3] == new[0][:3] and _has_same_values(old[0], new[0]):
                del old[0], new[0]
            if old or new:
                self._record_changes([user_key], [_find_first_change(old, new)])
                added_periods += [(user_key, *period) for period in new]
            if old:
                superseded_days[user_key] = old[0].first_day
        if superseded_days:
            queries.supersede_periods(self._transaction, self._begin_change(), superseded_days)
        if added_periods:
            periods = pa.table(list(zip(*added_periods, strict=True)), ["user_key", *Period._fields])
            queries.insert_periods(self._transaction, self._begin_change(), periods)

    def _list_updates(self, row: StoredRow, start_day: str) -> Iterator[Update]:
        """Yield the updates of `row` from `start_day` on."""
        if row.first_day is None:
            for load in self._loads[bisect_left(self._loads, start_day, key=attrgetter("first_day")) :]:
                if _contains_row(load, row):
                    yield _build_load_update(load, row.attributes)
        elif row.first_day >= start_day:
            load = self._loads_by_id[row.first_load_id + row.load_bits.rindex("1")]
            yield Update(row.first_day, row.valid_at or load.loaded_at, load.load_id, row.attributes)

    def _record_changes(self, user_keys: Iterable[int], first_days: Iterable[str]) -> None:
        self.changed_user_keys.extend(user_keys)
        self._first_changed_days.extend(map(sys.intern, first_days))  # Millions of users share a few days.

    def _begin_change(self) -> int:
        """Return the id of the transaction's change. A load that changes no history begins none."""
        self._change_id = self._change_id or begin_change(self._transaction)
        return self._change_id


def _list_columns(rows: pa.Table, *names: str) -> list[list[Any]]:
    return [rows[name].to_numpy().tolist() for name in names]


def _build_load_update(load: AttributeLoad, attributes: str) -> Update:
    return Update(load.first_day, load.valid_at or load.loaded_at, load.load_id, attributes)


def _contains_row(load: AttributeLoad, row: StoredRow) -> bool:
    index = load.load_id - row.first_load_id
    return 0 <= index < len(row.load_bits) and row.load_bits[index] == "1"
