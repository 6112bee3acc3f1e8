"""Data quality checks over a whole staged load, for problems that row validation cannot detect."""

from collections import Counter, defaultdict
from datetime import date
from itertools import pairwise

from tbstore.db.connection import Connection
from tbstore.errors import LoadError
from tbstore.events.consistency import find_placeholder_id
from tbstore.events.duckdb_utils import DuckDBConnection, quote_literal
from tbstore.events.staging.stager import Segment, Stager
from tbstore.events.validation.rows import ERASED, EVENT, FILTERED, NO_USER, SKIP_REASONS, TOO_EARLY, TOTAL, ZERO_COUNT
from tbstore.utils.ids import NO_ITEM

MAX_OUTLIER_FRACTION = 0.01
MIN_ITEM_COUNT = 20
MIN_SHARED_ITEM_FRACTION = 0.05
SKIP_CAUSES = {
    NO_USER: "have no user",
    TOTAL: "are totals",
    ZERO_COUNT: "have a count of zero",
    FILTERED: f"are {SKIP_REASONS[FILTERED]}",
    TOO_EARLY: f"are {SKIP_REASONS[TOO_EARLY]}",
}


def find_date_outlier_cutoff(segments: list[Segment], history_days: int) -> date | None:
    """Return the last day before the date outliers in `segments`, or None if it has none.

    Outliers follow a gap of over `history_days`, and are at most MAX_OUTLIER_FRACTION of the events. Loading them
    would advance the published day so far that all other events fall outside every feature window.
    """
    events_by_day: Counter[date] = Counter()
    for segment in segments:
        events_by_day[segment.key.day] += segment.events
    total_event_count = events_by_day.total()
    later_event_count = 0
    cutoff = None
    for day, previous_day in pairwise(sorted(events_by_day, reverse=True)):
        later_event_count += events_by_day[day]
        if later_event_count > MAX_OUTLIER_FRACTION * total_event_count:
            break
        if (day - previous_day).days > history_days:
            cutoff = previous_day
    return cutoff


def check_placeholder_ids(connection: Connection, stager: Stager) -> None:
    if description := find_placeholder_id(connection, stager.count_sentinel_rows()):
        raise LoadError(
            f"{description} If it stands for guests, list it in --placeholder-ids. "
            "If it is one user, say --placeholder-ids none."
        )


def check_dominant_user(stager: Stager) -> list[str]:
    """Return a warning if one user has most of the rows, as a placeholder that tbstore does not know would."""
    dominant_user = stager.find_dominant_user()
    if dominant_user is None:
        return []
    user_id, row_count = dominant_user
    return [
        f"The user id {user_id!r} has {row_count:,} of {stager.event_row_count:,} rows. "
        "If it stands for guests, unload this load, and list the id in --placeholder-ids."
    ]


def check_loaded_rows(
    row_counts: Counter[tuple[int, int]],
    file_names: dict[int, str],
    file_columns: dict[int, frozenset[str]],
    *,
    is_scheduled: bool,
) -> None:
    """Raise LoadError if a file's rows give no event, unless erasure or an intended filter explains that.

    `row_counts` is by file number and status. A filter may leave out whole files, and in a scheduled source all.
    A shard may have only guests, if another file with the same `file_columns` has users.
    """
    counts_by_file: dict[int, dict[int, int]] = defaultdict(dict)
    for (number, status), row_count in sorted(row_counts.items()):
        counts_by_file[number][status] = row_count
    columns_with_users = {file_columns[number] for number, status in row_counts if status in (EVENT, ERASED)}
    may_filter_all = is_scheduled or bool(columns_with_users)
    for number, counts in counts_by_file.items():
        if counts.keys() & {EVENT, ERASED} or not counts.keys() <= SKIP_REASONS.keys():
            continue
        if may_filter_all and counts.keys() & {TOO_EARLY, FILTERED}:
            continue
        if NO_USER in counts and file_columns[number] in columns_with_users:
            continue
        total_count = sum(counts.values())
        causes = "; ".join(f"{counts[status]:,} of {total_count:,} rows {SKIP_CAUSES[status]}" for status in counts)
        hint = " Check --user, or leave such rows out with --where." if NO_USER in counts else ""
        raise LoadError(f"{file_names[number]} gives no events: {causes}. Nothing was loaded.{hint}")


def check_multiline_items(database: DuckDBConnection) -> list[str]:
    """Return a warning if an item contains a line break: two unmatched quotes merge the rows between them."""
    rows = database.execute("SELECT item FROM pairs WHERE contains(item, chr(10)) ORDER BY 1 LIMIT 1").fetchall()
    return [
        f"The item that begins {item.splitlines()[0][:40]!r} spans several lines. A stray quote may have merged rows."
        for (item,) in rows
    ]


def check_item_overlap(database: DuckDBConnection) -> list[str]:
    """Return a warning for each event type that shares almost no items with the type that has the most items."""
    rows = database.execute(f"""
        WITH item_pairs AS (SELECT DISTINCT event_type, item FROM pairs WHERE item <> {quote_literal(NO_ITEM)}),
        item_counts AS (SELECT event_type, count(*) AS item_count FROM item_pairs GROUP BY ALL),
        largest_type AS (FROM item_counts ORDER BY item_count DESC, event_type LIMIT 1)
        SELECT event_type, (SELECT event_type FROM largest_type), count(*) AS item_count,
            count(*) FILTER (
                item IN (SELECT item FROM item_pairs SEMI JOIN largest_type USING (event_type))
            ) AS shared_count
        FROM item_pairs GROUP BY event_type
        HAVING item_count >= {MIN_ITEM_COUNT} AND shared_count < {MIN_SHARED_ITEM_FRACTION} * item_count ORDER BY 1
    """).fetchall()
    return [
        f"{event_type!r} and {largest_type!r} events share almost no items ({shared_count:,} of {item_count:,}). "
        "If they should, choose another --item; for GA4, try --preset ga4-names."
        for event_type, largest_type, item_count, shared_count in rows
    ]
