"""Validates, deduplicates and stores pushed events. They are pending until a refresh loads their day."""

import json
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, time, timedelta
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
from psycopg.errors import LockNotAvailable, UniqueViolation

from tbstore.db.connection import Connection, Transaction, begin_transaction
from tbstore.db.pool import run_pooled
from tbstore.db.queries.events import counts, keys, loads, pushes
from tbstore.errors import LoadError
from tbstore.events import ledger
from tbstore.events.bad_rows import BadRows
from tbstore.events.binary_copy import EPOCH_MICROSECONDS, encode_rows
from tbstore.events.consistency import find_placeholder_id, register_push_currencies
from tbstore.events.event_ids import find_possible_duplicates
from tbstore.events.options import LoadOptions
from tbstore.events.push_identities import derive_event_id, hash_event_type, hash_item
from tbstore.events.scratch import create_scratch_directory
from tbstore.events.small_pushes import try_small_push
from tbstore.events.staging.arrays import Columns, compute_group_indices, encode_dictionary, from_table, select_rows
from tbstore.events.staging.dictionaries import normalize_ids
from tbstore.events.staging.hashing import NO_EVENT_ID, hash_columns, hash_event_ids
from tbstore.events.summaries import BadRow, PushSummary
from tbstore.events.validation import currencies, placeholders
from tbstore.events.validation.pushes import Events, convert_events, select_columns, validate_events
from tbstore.events.validation.rows import ERASED, EVENT, NO_USER, SKIP_REASONS, DayLimits, RowValidator
from tbstore.utils.arrays import mark_run_starts, rank_in_runs
from tbstore.utils.days import POSTGRES_EPOCH_DAY, from_day_number, parse_zone, to_day_number
from tbstore.utils.ids import normalize_event_type, normalize_event_user_id

MAX_INSERT_ATTEMPTS = 10
# From this size on, looking up pending events costs more than the rare failure of a COPY.
MIN_OPTIMISTIC_ROW_COUNT = 1000
CURRENCY_HINT = "Nothing was pushed. Convert the values to one currency."
BAD_ROW_HINT = " Nothing was pushed. Correct it, or set bad rows aside with bad_rows=True (over HTTP, ?bad_rows=true)."
OVER_LIMIT_REASON = f"the user has about {pushes.MAX_PENDING_EVENTS:,} pending events, which is the limit"
MICROSECOND = timedelta(microseconds=1)
NO_ATTRIBUTES = LoadOptions()

# A small push is validated with the settings that were read last, and the database checks that they are current.
_settings_by_connection: WeakKeyDictionary[Connection, pushes.PushSettings] = WeakKeyDictionary()


def _derive_event_ids(events: Columns) -> None:
    """Set each missing event id to a hash of the event's fields and its rank among equal rows, as a retry will too.

    Migration 0006 computes the same ids for the events that were pending.
    """
    rows = np.flatnonzero(events["event_id"] == NO_EVENT_ID)
    if not len(rows):
        return
    selected = select_rows(events, rows)
    string_keys = [encode_dictionary(selected[name])[0] for name in ("event_type", "item", "attributes")]
    sort_keys = [selected["time"], selected["value"], selected["user_key"], *string_keys]
    order = np.lexsort(sort_keys)
    fields = np.empty(len(rows), [("time", ">i8"), ("value", ">f8"), ("rank", ">i4")])
    fields["time"] = selected["time"] - EPOCH_MICROSECONDS
    fields["value"] = selected["value"]
    fields["rank"][order] = rank_in_runs(*(key[order] for key in sort_keys))
    packed_fields = fields.view(f"V{fields.itemsize}").tolist()
    events["event_id"][rows] = list(map(derive_event_id, packed_fields, selected["attributes"].tolist()))


def _find_unstored_events(
    connection: Connection, events: Columns, has_explicit_id: np.ndarray, store_zone: str
) -> np.ndarray:
    """Return the indices of the `events` whose ids are not in the counts. `has_explicit_id` has shape (n_events,)."""
    all_rows = np.arange(len(has_explicit_id))
    last_day = loads.read_last_day_with_event_ids(connection)
    if last_day is None:
        return all_rows
    # A derived id determines its day, except that `_correct_clock_skew` can move an event to just before midnight.
    last_time = datetime.combine(from_day_number(last_day + 1), time(), parse_zone(store_zone)) + pushes.MAX_CLOCK_SKEW
    rows = np.flatnonzero(has_explicit_id | (events["time"] <= last_time.timestamp() * 10**6))
    rows = rows[find_possible_duplicates(connection, events["user_key"][rows], events["event_id"][rows])]
    if not len(rows):
        return all_rows
    candidates = select_rows(events, rows)
    pair_columns = {name: candidates[name] for name in ("event_type", "item")}
    pair_indices, representative_rows = compute_group_indices(*(encode_dictionary(c)[0] for c in pair_columns.values()))
    pairs = select_rows(pair_columns, representative_rows)
    pair_keys = keys.fetch_pair_keys(connection, pairs["event_type"].tolist(), pairs["item"].tolist())
    stored = counts.find_stored_events(
        connection, rows, candidates["user_key"], pair_keys[pair_indices], candidates["event_id"]
    )
    return np.delete(all_rows, stored["input_index"])


def _hash_pairs(events: Columns) -> np.ndarray:
    hashes = np.zeros(len(events["time"]), np.int64)
    for name, hash_text in [("event_type", hash_event_type), ("item", hash_item)]:
        indices, texts = encode_dictionary(events[name])
        hashes ^= np.fromiter(map(hash_text, texts.tolist()), np.int64)[indices]
    return hashes


def _hash_identities(events: Columns) -> np.ndarray:
    return hash_columns(*(events[name] for name in pushes.IDENTITY_COLUMNS))


def _drop_pending_events(transaction: Transaction, events: Columns) -> Columns:
    pending = pushes.find_pending_events(transaction, events["user_key"], events["event_id"])
    is_pending = np.isin(_hash_identities(events), _hash_identities(pending))
    return select_rows(events, np.flatnonzero(~is_pending))


def _copy_events(transaction: Transaction, events: Columns, change_id: int) -> None:
    numbers = {name: events[name] for name in (*pushes.IDENTITY_COLUMNS, "value")} | {
        "event_time": events["time"] - EPOCH_MICROSECONDS,
        "day": events["day"] - np.int32(POSTGRES_EPOCH_DAY),
        "checked_change_id": np.full(len(events["day"]), change_id, np.int32),
    }
    strings = {"user_id": events["user"], "event_type": events["event_type"], "item": events["item"]}
    rows = encode_rows(list(numbers.values()), list(strings.values()), events["attributes"])
    pushes.copy_pushed_events(transaction, [*numbers, *strings, "attributes"], rows)


def _select_unstored_events(transaction: Transaction, events: Columns, store_zone: str) -> Columns:
    """Return the distinct `events` that are not in the counts, with their IDENTITY_COLUMNS."""
    has_explicit_id = events["event_id"] != NO_EVENT_ID
    _derive_event_ids(events)
    with ThreadPoolExecutor(1) as executor:  # While Postgres reads the stored ids.
        pair_hashes = executor.submit(_hash_pairs, events)
        unstored_rows = _find_unstored_events(transaction, events, has_explicit_id, store_zone)
    events = select_rows(events | {"pair_hash": pair_hashes.result()}, unstored_rows)
    # The earliest of equal ids is kept. One order for all pushes also keeps two of them from deadlocking.
    identities = _hash_identities(events)
    order = np.lexsort([events["time"], identities, events["user_key"]])
    return select_rows(events, order[mark_run_starts(identities[order])])


def _insert_events(transaction: Transaction, events: Columns, change_id: int, *, is_optimistic: bool) -> int:
    """Insert the new `events`, and return their count. COPY takes half the time of INSERT ... ON CONFLICT."""
    for attempt in range(MAX_INSERT_ATTEMPTS):
        new_events = events if is_optimistic and attempt == 0 else _drop_pending_events(transaction, events)
        if not len(new_events["time"]):
            return 0
        # Even after the look-up, a concurrent push of the same events can commit before the COPY.
        with suppress(UniqueViolation), transaction.transaction():
            _copy_events(transaction, new_events, change_id)
            return len(new_events["time"])
    raise LoadError(
        f"The push conflicted with concurrent pushes {MAX_INSERT_ATTEMPTS} times, and stored nothing. Retry it."
    )


def _normalize_events(connection: Connection, validated: pa.Table, salt: bytes) -> Columns:
    """Normalize the ids, add user_key, and set the statuses that depend on the user."""
    events = from_table(validated)
    no_strings = pa.repeat("", len(validated))
    events["event_id"] = hash_event_ids(events.get("event_id", no_strings))
    events["attributes"] = normalize_ids(
        events.get("attributes", no_strings), lambda text: text if text != "{}" else ""
    )
    normalizers: dict[str, Callable[[str], str | None]] = {
        "user": normalize_event_user_id,
        "event_type": normalize_event_type,
        "item": placeholders.normalize_event_item,
    }
    for name, normalize in normalizers.items():
        events[name] = normalize_ids(events[name], normalize)
    user_indices, user_ids = encode_dictionary(events["user"])
    storable_ids = [user_id.replace("\0", " ") for user_id in user_ids.tolist()]  # An id with a NUL is a bad row.
    user_keys, is_erased = keys.fetch_user_keys(connection, storable_ids, salt)
    events["user_key"] = user_keys[user_indices]
    has_no_id = np.array([not user_id for user_id in storable_ids])
    events["status"] = np.select(
        [has_no_id[user_indices], is_erased[user_indices]], [NO_USER, ERASED], events["status"]
    )
    return events


def _check_events(transaction: Transaction, events: Columns) -> None:
    """Raise LoadError if the valid `events` have several currencies, or a placeholder that looks like a user."""
    if not len(events["user"]):
        return
    if "currency" in events:
        labels = currencies.parse_labels(events["currency"].unique().to_pylist())
        currencies.check_single_currency(labels, "The push", CURRENCY_HINT)
        register_push_currencies(transaction, labels, CURRENCY_HINT)
    user_indices, user_ids = encode_dictionary(events["user"])
    sentinels = {index: user_id for index, user_id in enumerate(user_ids.tolist()) if placeholders.is_sentinel(user_id)}
    sentinel_counts = placeholders.count_sentinel_rows(np.bincount(user_indices), sentinels)
    if description := find_placeholder_id(transaction, sentinel_counts):
        raise LoadError(
            f"{description} Nothing was pushed. If it stands for guests, send a null user_id. If it is one user, "
            "load any of its events with --placeholder-ids none, which later pushes follow."
        )


def _collect_bad_rows(
    table: pa.Table, events: Columns, validator: RowValidator, *, skip_bad_rows: bool
) -> list[BadRow]:
    bad_rows = []
    for index in np.flatnonzero(events["status"] >= 0).tolist():
        problem = validator.format_error(int(events["status"][index]), events["invalid_value"][index].as_py())
        if not skip_bad_rows:
            raise LoadError(f"Event {index + 1} of the push is bad: {problem}.{BAD_ROW_HINT}")
        bad_rows.append(BadRow(index + 1, problem, table.slice(index, 1).to_pylist()[0]))
    return bad_rows


def _save_bad_rows(bad_rows: list[BadRow], path: Path) -> None:
    with create_scratch_directory() as scratch_directory:
        output = BadRows(scratch_directory, path)
        for row_number, problem, row in bad_rows:
            output.reject_row(f"the push, row {row_number}", problem, json.dumps(row, default=str, ensure_ascii=False))
        output.save_rows()


def _correct_clock_skew(events: Columns, arrival: datetime, store_zone: str) -> None:
    """Give the time `arrival` to the events that are up to MAX_CLOCK_SKEW after it, so that the next read has them."""
    arrival_time = (arrival - ledger.UNIX_EPOCH) // MICROSECOND
    lead_times = events["time"] - arrival_time
    is_skewed = (lead_times > 0) & (lead_times <= pushes.MAX_CLOCK_SKEW // MICROSECOND)
    events["time"][is_skewed] = arrival_time
    events["day"][is_skewed] = to_day_number(arrival.astimezone(parse_zone(store_zone)).date())


@dataclass
class _Push:
    """One push, whose attempts all store the same events."""

    table: pa.Table
    attributes: LoadOptions
    bad_rows: bool | Path
    default_time: datetime

    def store_events(self, connection: Connection) -> PushSummary:
        settings = _settings_by_connection.get(connection) or pushes.read_push_settings(connection)
        _settings_by_connection[connection] = settings
        is_declared = self.attributes.attribute_kinds.items() <= settings.attribute_kinds.items()
        can_be_small = is_declared and not isinstance(self.bad_rows, Path)
        if can_be_small and (summary := try_small_push(connection, self.table, settings, self.default_time)):
            return summary
        del _settings_by_connection[connection]
        is_first_attempt = True
        while True:
            with suppress(LockNotAvailable), begin_transaction(connection) as transaction:
                return self._store_batch(transaction, is_first_attempt=is_first_attempt)
            is_first_attempt = False

    def _store_batch(self, transaction: Transaction, *, is_first_attempt: bool) -> PushSummary:
        ledger.declare_attributes(transaction, self.attributes)
        # Lock first, so that an erasure cannot commit between the check for erased users and the insert.
        context = pushes.begin_push(transaction)
        settings = pushes.read_push_settings(transaction)
        summary = PushSummary()
        table, options, summary.ignored_columns = select_columns(
            self.table, settings.attribute_kinds, self.default_time
        )
        validated, validator = validate_events(table, options, settings.timezone, DayLimits(settings.kept_from))
        rows = _normalize_events(transaction, validated, context.salt)
        summary.bad_rows = _collect_bad_rows(self.table, rows, validator, skip_bad_rows=bool(self.bad_rows))
        for status, row_count in Counter(rows["status"][rows["status"] < EVENT].tolist()).items():
            summary.skipped_rows[SKIP_REASONS[status]] = row_count
        if summary.bad_rows:
            summary.skipped_rows["bad, and set aside"] = len(summary.bad_rows)
        is_valid = rows["status"] == EVENT
        is_over_limit = is_valid & np.isin(rows["user_key"], pushes.find_users_over_limit(transaction))
        if is_over_limit.any():
            summary.skipped_rows[OVER_LIMIT_REASON] = int(is_over_limit.sum())
        summary.skipped = sum(summary.skipped_rows.values())

        valid_rows = select_rows(rows, np.flatnonzero(is_valid & ~is_over_limit))
        _check_events(transaction, valid_rows)
        events = _select_unstored_events(transaction, valid_rows, settings.timezone)
        _correct_clock_skew(events, context.started_at, settings.timezone)
        # An optimistic COPY can wait for a refresh, which with a real-time view ends by waiting for all pushes.
        is_optimistic = (
            is_first_attempt
            and len(events["time"]) >= MIN_OPTIMISTIC_ROW_COUNT
            and not counts.has_realtime_view(transaction)
        )
        summary.accepted = _insert_events(transaction, events, context.change_id, is_optimistic=is_optimistic)
        summary.deduplicated = len(table) - summary.skipped - summary.accepted
        pushes.finish_push(
            transaction, accepted=summary.accepted, skipped=summary.skipped, deduplicated=summary.deduplicated
        )
        if isinstance(self.bad_rows, Path):
            _save_bad_rows(summary.bad_rows, self.bad_rows)
        return summary


def push_events(
    location: str, events: Events, attributes: LoadOptions = NO_ATTRIBUTES, bad_rows: bool | Path = False
) -> PushSummary:
    """Store `events` durably, in one transaction, in the store whose URL or directory is `location`.

    `attributes` declares further properties and measures. Unless `bad_rows` is true or a path to append them to,
    one bad row fails the push.
    """
    table = convert_events(events)
    if not len(table):
        return PushSummary()
    return run_pooled(location, _Push(table, attributes, bad_rows, datetime.now(UTC)).store_events)
