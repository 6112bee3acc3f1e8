"""The load ledger: loads, their files and segments, and the declared properties and measures.

A segment is the events of one file, event type and day.
"""

from collections.abc import Iterable, Sequence
from datetime import date, datetime
from typing import Any, NamedTuple

from tbstore.db.connection import Connection, Transaction, fetch_records, fetch_scalar
from tbstore.db.queries.events.keys import read_salt

# The event times, in microseconds since 1970, of a segment from store format 1, which did not record them.
MIN_TIME = -(2**62)
MAX_TIME = 2**62

_EARLIER_LOADS = """
SELECT input.number - 1, f.name, f.load_id, f.replaced_by
FROM unnest(%(digests)s::text[], %(options)s::jsonb[]) WITH ORDINALITY AS input (digest, options, number)
JOIN tb_private.load_files AS f USING (digest)
WHERE tb_private.hash_options(f.options - 'value_currencies', %(salt)s)
    = tb_private.hash_options(input.options, %(salt)s)
ORDER BY f.load_id
"""
_LATER_FILES = """
SELECT f.name, max(f.load_id) FROM tb_private.load_files AS f JOIN tb_private.loads AS l USING (load_id)
WHERE l.source = %s AND f.load_id > %s GROUP BY f.name
"""
_INSERT_SEGMENTS = """
INSERT INTO tb_private.segments
    (load_id, events, day, event_type, file_number, has_event_ids, first_event_at, last_event_at)
SELECT %s, 0, * FROM unnest(%s::date[], %s::text[], %s::integer[], %s::boolean[], %s::timestamptz[], %s::timestamptz[])
RETURNING day, event_type, file_number, has_event_ids, segment_id
"""
_MICROSECONDS = "(extract(epoch FROM {}) * 1000000)::bigint"
_FIRST_TIME = f"coalesce({_MICROSECONDS.format('s.first_event_at')}, {MIN_TIME})"
_LAST_TIME = f"coalesce({_MICROSECONDS.format('s.last_event_at')}, {MAX_TIME})"
_CANDIDATE_SEGMENTS = f"""
SELECT s.segment_id, s.load_id, s.event_type, s.day, s.events, s.has_event_ids, l.source = %(source)s AS is_same_source,
    {_FIRST_TIME} AS first_time, {_LAST_TIME} AS last_time
FROM tb_private.segments AS s JOIN tb_private.loads AS l USING (load_id)
WHERE s.events > 0 AND (
    l.source = %(source)s AND (s.day = ANY(%(days)s) OR s.day >= %(first_day)s OR s.segment_id = ANY(%(segment_ids)s))
    OR %(has_event_ids)s AND s.has_event_ids AND s.day = ANY(%(days)s)
)
ORDER BY s.day, s.segment_id
"""
# The files that reference a segment of these days, with all their segments. A file is listed only if it is the
# latest to reference some segment, or the latest under its name: an appended log adds a file with every load.
_CANDIDATE_FILES = f"""
WITH referencing AS (
    SELECT f.load_id, f.file_number,
        f.load_id = max(f.load_id) OVER (PARTITION BY r.segment_id, f.name) AS is_latest
    FROM tb_private.file_segments AS r JOIN tb_private.load_files AS f USING (load_id, file_number)
    WHERE r.segment_id IN (SELECT segment_id FROM tb_private.segments WHERE day = ANY(%(days)s) AND events > 0)
), relevant AS (
    SELECT load_id, file_number FROM referencing WHERE is_latest
    UNION SELECT load_id, file_number FROM tb_private.load_files WHERE digest = ANY(%(digests)s)
)
SELECT f.load_id, f.name, f.digest, f.bytes AS byte_count,
    tb_private.hash_options(f.options - 'value_currencies', %(salt)s) AS option_hashes, spans.*
FROM relevant JOIN tb_private.load_files AS f USING (load_id, file_number) JOIN tb_private.loads AS l USING (load_id)
CROSS JOIN LATERAL (
    SELECT array_agg(s.segment_id) AS segment_ids, min(s.day) AS first_day, max(s.day) AS last_day,
        min({_FIRST_TIME}) AS first_time, max({_LAST_TIME}) AS last_time
    FROM tb_private.file_segments AS r JOIN tb_private.segments AS s USING (segment_id)
    WHERE (r.load_id, r.file_number) = (f.load_id, f.file_number)
) AS spans
WHERE l.source = %(source)s AND spans.segment_ids IS NOT NULL ORDER BY f.load_id, f.file_number
"""


class FileRecord(NamedTuple):
    file_number: int
    name: str
    digest: str
    byte_count: int
    options_json: str


class SegmentRecord(NamedTuple):
    day: date
    event_type: str
    file_number: int
    has_event_ids: bool
    first_event_at: datetime
    last_event_at: datetime


def find_earlier_loads(
    connection: Connection, digests: list[str], options_json: list[str]
) -> list[tuple[int, str, int, list[int]]]:
    """Return the matches of `digests` and `options_json` in load order: index, name, load, and replacing loads."""
    parameters = {"digests": digests, "options": options_json, "salt": read_salt(connection)}
    return connection.execute(_EARLIER_LOADS, parameters).fetchall()


def find_later_files(connection: Connection, source: str, load_id: int) -> dict[str, int]:
    """Map the name of each file that `source` loaded after `load_id` to its latest load."""
    return dict(connection.execute(_LATER_FILES, [source, load_id]).fetchall())


def find_candidate_files(
    connection: Connection, source: str, days: list[date], digests: list[str]
) -> list[dict[str, Any]]:
    """Return the files of `source` that have events on `days` or one of `digests`, in load order."""
    parameters = {"source": source, "days": days, "digests": digests, "salt": read_salt(connection)}
    return fetch_records(connection, _CANDIDATE_FILES, parameters)


def hash_options(connection: Connection, options_json: str) -> dict[str, str]:
    """Return the salted hash of each option's value. Stored options have only that where an erasure redacted them."""
    return fetch_scalar(connection, "SELECT tb_private.hash_options(%s, %s)", [options_json, read_salt(connection)])


def find_candidate_segments(
    connection: Connection,
    source: str,
    days: list[date],
    *,
    first_day: date | None,
    segment_ids: list[int],
    has_event_ids: bool,
) -> list[dict[str, Any]]:
    """Return the non-empty segments of `source` on `days`, from `first_day` on, or in `segment_ids`, in day order.

    If `has_event_ids` is true, the segments of other sources on `days` that have event ids are included.
    """
    parameters = {
        "source": source,
        "days": days,
        "first_day": first_day,
        "segment_ids": segment_ids,
        "has_event_ids": has_event_ids,
    }
    return fetch_records(connection, _CANDIDATE_SEGMENTS, parameters)


def record_currencies(transaction: Transaction, load_id: int, labels: list[str]) -> None:
    """Store `labels` beside the options of each file of `load_id`. Comparisons of options leave them out."""
    transaction.execute(
        "UPDATE tb_private.load_files SET options = options || jsonb_build_object('value_currencies', %s::text[]) "
        "WHERE load_id = %s",
        [labels, load_id],
    )


def has_stored_event_ids(connection: Connection) -> bool:
    return bool(fetch_scalar(connection, "SELECT bool_or(has_event_ids) FROM tb_private.segments"))


def read_last_day_with_event_ids(connection: Connection) -> int | None:
    """Return the last day with stored event ids, in days since 1970."""
    return fetch_scalar(connection, "SELECT max(day) - date '1970-01-01' FROM tb_private.segments WHERE has_event_ids")


def read_load_ids(connection: Connection, source: str) -> list[int]:
    return fetch_scalar(connection, "SELECT array(SELECT load_id FROM tb_private.loads WHERE source = %s)", [source])


def has_load(connection: Connection, load_id: int) -> bool:
    return fetch_scalar(connection, "SELECT EXISTS (SELECT FROM tb_private.loads WHERE load_id = %s)", [load_id])


def read_load_fraction(connection: Connection, load_id: int) -> float:
    """Return the fraction of the store's events that belong to `load_id`."""
    query = "SELECT sum(events) FILTER (WHERE load_id = %s) / nullif(sum(events), 0) FROM tb_private.segments"
    return float(fetch_scalar(connection, query, [load_id]) or 0)


def lock_writers(transaction: Transaction) -> None:
    """Acquire the write lock in a transaction that began without it."""
    transaction.execute("CALL tb_private.acquire_write_lock()")


def begin_change(transaction: Transaction) -> int:
    """Return the id of a new change, which versions the rows that the transaction adds and removes."""
    return fetch_scalar(transaction, "SELECT tb_private.begin_change()")


def finish_change(transaction: Transaction) -> None:
    transaction.execute("CALL tb_private.finish_change()")


def insert_load(transaction: Transaction, source: str, on_overlap: str, started_at: datetime) -> int:
    """Return the new load's id. `started_at` must be in the store's time zone."""
    return fetch_scalar(
        transaction,
        "INSERT INTO tb_private.loads (source, loaded_at, loaded_on, on_overlap) VALUES (%s, %s, %s, %s) "
        "RETURNING load_id",
        [source, started_at, started_at.date(), on_overlap],
    )


def insert_files(transaction: Transaction, load_id: int, files: Iterable[FileRecord]) -> None:
    statement = "COPY tb_private.load_files (load_id, file_number, name, digest, bytes, options) FROM STDIN"
    with transaction.cursor().copy(statement) as copy:
        for file in files:
            copy.write_row([load_id, *file])
    transaction.execute("CALL tb_private.redact_load_options(%s::integer, '{}')", [load_id])


def redact_file_names(transaction: Transaction, load_id: int) -> None:
    """Remove the name of each file of `load_id` that gave no events and names an erased user."""
    transaction.execute("CALL tb_private.redact_file_names(%s::integer, '{}', '{}')", [load_id])


def insert_segments(transaction: Transaction, load_id: int, segments: Sequence[SegmentRecord]) -> list[int]:
    """Insert `segments` with an event count of 0, and return their ids in the same order."""
    columns = [[getattr(segment, field) for segment in segments] for field in SegmentRecord._fields]
    ids_by_key = {row[:4]: row[4] for row in transaction.execute(_INSERT_SEGMENTS, [load_id, *columns])}
    return [ids_by_key[segment[:4]] for segment in segments]


def delete_segments(transaction: Transaction, segment_ids: list[int]) -> None:
    transaction.execute("DELETE FROM tb_private.segments WHERE segment_id = ANY(%s)", [segment_ids])


def register_segments(
    transaction: Transaction, load_id: int, change_id: int, segment_ids: list[int], event_counts: list[int]
) -> None:
    """Set the `event_counts` of `segment_ids`, and record that `load_id` added them in `change_id`."""
    transaction.execute(
        "UPDATE tb_private.segments AS s SET events = written.events "
        "FROM unnest(%s::integer[], %s::bigint[]) AS written (segment_id, events) "
        "WHERE s.segment_id = written.segment_id",
        [segment_ids, event_counts],
    )
    transaction.execute("CALL tb_private.register_segments(%s, %s, %s::integer[])", [load_id, change_id, segment_ids])


def mark_replaced_files(transaction: Transaction, load_id: int, segment_ids: set[int]) -> None:
    """Record that `load_id` replaced events of the other loads' files that reference `segment_ids`."""
    transaction.execute(
        "UPDATE tb_private.load_files SET replaced_by = replaced_by || %(load_id)s::integer "
        "WHERE load_id <> %(load_id)s AND (load_id, file_number) IN ("
        "SELECT load_id, file_number FROM tb_private.file_segments WHERE segment_id = ANY(%(segment_ids)s))",
        {"load_id": load_id, "segment_ids": list(segment_ids)},
    )


def insert_segment_references(transaction: Transaction, load_id: int, files_by_segment_id: dict[int, int]) -> None:
    """Record which file of `load_id` repeats each stored segment in `files_by_segment_id`."""
    transaction.execute(
        "INSERT INTO tb_private.file_segments SELECT %s, * FROM unnest(%s::integer[], %s::integer[])",
        [load_id, list(files_by_segment_id.values()), list(files_by_segment_id)],
    )


def revert_load(transaction: Transaction, load_id: int) -> tuple[int, int]:
    """Undo `load_id`, and return the numbers of removed and restored events."""
    [(removed_count, restored_count)] = transaction.execute("CALL tb_private.unload_counts(%s, NULL, NULL)", [load_id])
    return removed_count, restored_count


def read_attribute_kinds(connection: Connection) -> dict[str, str]:
    """Map each declared attribute to "property" or "measure"."""
    return dict(connection.execute("SELECT name, kind FROM tb.attributes ORDER BY name").fetchall())


def insert_attribute(connection: Connection, name: str, kind: str) -> None:
    connection.execute("INSERT INTO tb_private.attributes VALUES (%s, %s) ON CONFLICT DO NOTHING", [name, kind])
