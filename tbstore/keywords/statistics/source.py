"""Reads the events, statistics and inventory of keyword profiles from one snapshot of the store."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import date, datetime
from functools import cached_property
from itertools import pairwise

import numpy as np
import pyarrow as pa

from tbstore.db.connection import Connection
from tbstore.db.database import Database
from tbstore.db.queries.keywords import read_graph_searches_before
from tbstore.db.snapshot import Snapshot, format_sql_literals
from tbstore.errors import TbstoreError
from tbstore.keywords.arrays import unpack_pairs
from tbstore.keywords.inventory.ads import AdIndex
from tbstore.keywords.inventory.graph import KeywordGraph
from tbstore.keywords.inventory.vocabulary import Vocabulary
from tbstore.keywords.statistics.events import KeywordEvents
from tbstore.keywords.statistics.history import KINDS, MAX_AGE_DAYS, compute_bin_starts
from tbstore.keywords.statistics.keyword_statistics import (
    STATISTIC_COLUMNS,
    KeywordStatistics,
    compute_log_statistics,
)
from tbstore.utils.days import POSTGRES_EPOCH_DAY, from_day_number, to_day_number

MAX_SAMPLE_ROWS = 2_000_000
BATCH_ROW_COUNT = 150_000  # Postgres reads the next batch while the caller processes this one.
ESTIMATE_SAMPLING_FACTOR = 16  # The batch count is estimated from one user in this many.
# If a larger share of the rows are keyword events, reading the others too costs less than a join in every batch.
MAX_SHARE_FOR_SQL_FILTER = 0.75

# Each column is sent as one byte string. Sending and decoding it row by row takes nearly twice the work.
_SELECT_PACKED_EVENTS = """
    SELECT
        string_agg(int8send(user_key), ''), string_agg(int8send(pair_key::bigint << 32 | events), ''),
        string_agg(date_send(day), ''), string_agg(timestamptz_send(last_event_at), '')
"""
_PACKED_EVENT_DTYPES = (">i8", ">i8", ">i4", ">i8")
_IS_KEYWORD_EVENT = "pair_key IN (SELECT pair_key FROM tb.keyword_pairs)"


class KeywordSource:
    """Typed reads on one snapshot. Days are day numbers, and an `end_day` is exclusive."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._statistics_by_day: dict[int, KeywordStatistics] = {}
        [settings] = snapshot.fetch_table(
            "SELECT published_day, history_days, timezone, kept_from, last_change_at, traffic.* "
            "FROM tb.settings, (SELECT min(day) AS first_day, max(day) AS last_day FROM tb.keyword_traffic WHERE day < "
            "(SELECT published_day FROM tb.settings)) AS traffic"
        ).to_pylist()
        if settings["first_day"] is None:
            raise TbstoreError("No keyword events are published. Load some, then run `tbstore refresh`.")
        self.known_at: datetime = settings["last_change_at"]
        self.timezone: str = settings["timezone"]
        self.history_days: int = settings["history_days"]
        self.published_day = to_day_number(settings["published_day"])
        self.first_day = to_day_number(max(settings["first_day"], settings["kept_from"] or date.min))
        # Labels end here, so that they use no incomplete day, and no day after the end of the log.
        last_complete_day = min(settings["last_day"], self._read_watermark() or settings["first_day"])
        self.end_day = to_day_number(last_complete_day) + 1

    def _read_watermark(self) -> date | None:
        [types] = self._snapshot.fetch_table("SELECT search_event, click_event FROM tb.keyword_settings").to_pylist()
        query = format_sql_literals("SELECT tb.watermark({event_types}::text[])", event_types=list(types.values()))
        return self._snapshot.fetch_table(query)[0][0].as_py()

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self._snapshot.fetch_table("SELECT keyword FROM tb.keywords")[0])

    @cached_property
    def graph(self) -> KeywordGraph:
        context, keyword = self._snapshot.fetch_table("SELECT context, keyword FROM tb.keyword_graph").columns
        # One call for both columns hashes the vocabulary once.
        indices = self.vocabulary.encode_column(pa.chunked_array(context.chunks + keyword.chunks, pa.string()))
        return KeywordGraph(len(self.vocabulary), *np.split(indices, 2))

    def read_graph_end_day(self) -> int | None:
        """Return the exclusive end of the searches that the stored graph was built from, or None if it used none."""
        day = read_graph_searches_before(self._snapshot)
        return None if day is None else to_day_number(day)

    def set_graph(self, graph: KeywordGraph) -> None:
        """Use `graph` instead of the stored graph, in this object only."""
        self.graph = graph
        self._statistics_by_day.clear()

    def _read_ads(self) -> AdIndex | None:
        bids = self._snapshot.fetch_table("SELECT ad, keyword, increment FROM tb.keyword_ads")
        if not len(bids):
            return None
        ad = bids["ad"].combine_chunks().dictionary_encode()
        keyword = self.vocabulary.encode_column(bids["keyword"])
        increment = bids["increment"].to_numpy()
        return AdIndex(self.graph, ad.dictionary.to_pylist(), _to_int64(ad.indices), keyword, increment)

    def read_statistics(self, day: int) -> KeywordStatistics:
        """Return the statistics of the days before `day`, without the ads. The result is cached."""
        if day in self._statistics_by_day:
            return self._statistics_by_day[day]
        if day == self.published_day:
            relation = "tb.keyword_stats"
        else:
            window_days = min(self.history_days, day - self.first_day)  # Earlier days may have been pruned.
            relation = format_sql_literals(
                "tb.keyword_stats_at({day}::date, {days})", day=from_day_number(day), days=window_days
            )
        table = self._snapshot.fetch_table(f"SELECT keyword, {', '.join(STATISTIC_COLUMNS)} FROM {relation}")
        keyword = self.vocabulary.encode_column(table["keyword"])
        values = np.column_stack([table[name].to_numpy() for name in STATISTIC_COLUMNS])
        log_statistics = compute_log_statistics(len(self.vocabulary), keyword, values)
        self._statistics_by_day[day] = KeywordStatistics(log_statistics, self.graph)
        return self._statistics_by_day[day]

    def read_published_statistics(self) -> KeywordStatistics:
        """Return the statistics as of the published day, with the ads."""
        return KeywordStatistics(self.read_statistics(self.published_day).log_statistics, self.graph, self._read_ads())

    def read_eligible_ages(self, min_lift: float | None) -> np.ndarray | None:
        """Return a (MAX_AGE_DAYS + 1,) mask of the keyword ages, in days, with a lift of at least `min_lift`."""
        if min_lift is None:
            return None
        curve = self._snapshot.fetch_table(
            "SELECT from_hours, lift FROM tb.keyword_lift WHERE from_hours IS NOT NULL "
            "AND EXISTS (SELECT 1 FROM tb.keyword_lift WHERE conversions > 0) ORDER BY 1"
        )
        if not len(curve):
            raise TbstoreError(
                "--min-lift needs conversions that follow clicks, and tb.keyword_lift has none. "
                "Set their event type: tbstore keywords events --conversion-event TYPE"
            )
        age_hours = 24 * np.arange(MAX_AGE_DAYS + 1)
        buckets = curve["from_hours"].to_numpy().searchsorted(age_hours, "right") - 1
        return curve["lift"].to_numpy()[np.maximum(buckets, 0)] >= min_lift

    @cached_property
    def _pair_lookup(self) -> tuple[np.ndarray, np.ndarray]:
        """By pair key: the keyword or -1 (n_keys,), and a 1 for each kind that its events count as (n_keys, n_kinds).

        The last entry is a sentinel with no keyword, to which larger keys are clipped.
        """
        pairs = self._snapshot.fetch_table(
            "SELECT pair_key, keyword, is_search, is_impression, is_click FROM tb.keyword_pairs"
        )
        pair_keys = _to_int64(pairs["pair_key"])
        key_count = pair_keys.max(initial=0) + 2
        keyword_by_pair = np.full(key_count, -1)
        keyword_by_pair[pair_keys] = self.vocabulary.encode_column(pairs["keyword"])
        kinds_by_pair = np.zeros((key_count, len(KINDS)), np.int32)
        kinds_by_pair[pair_keys] = np.column_stack([column.to_numpy() for column in pairs.columns[2:]])
        return keyword_by_pair, kinds_by_pair

    def _decode_events(self, packed_events: pa.Table) -> KeywordEvents:
        """Decode a result of _SELECT_PACKED_EVENTS, and drop the events that have no keyword."""
        keyword_by_pair, kinds_by_pair = self._pair_lookup
        columns = [
            np.frombuffer(column[0].as_buffer() or b"", dtype).astype(np.int64)
            for column, dtype in zip(packed_events.columns, _PACKED_EVENT_DTYPES, strict=True)
        ]
        keyword = keyword_by_pair.take(unpack_pairs(columns[1])[0], mode="clip")
        has_keyword = keyword >= 0
        user_key, pair_and_count, day, microseconds = (column[has_keyword] for column in columns)
        pair_key, event_count = unpack_pairs(pair_and_count)
        timestamp = microseconds // 1_000_000 + POSTGRES_EPOCH_DAY * 86_400
        counts = kinds_by_pair.take(pair_key, axis=0) * event_count.astype(np.int32)[:, None]
        return KeywordEvents.from_unsorted(user_key, keyword[has_keyword], day + POSTGRES_EPOCH_DAY, timestamp, counts)

    def sample_events(self, first_day: int, end_day: int) -> KeywordEvents:
        """Return the events of a random sample of users, with at most about MAX_SAMPLE_ROWS rows."""
        from_clause = f"{_build_from_clause(first_day, end_day)} AND {_IS_KEYWORD_EVENT}"
        row_count = self._snapshot.fetch_table(f"SELECT count(*) {from_clause}")[0][0].as_py()
        queries = _build_batch_queries(from_clause, row_count // MAX_SAMPLE_ROWS + 1)
        return self._decode_events(self._snapshot.fetch_table(queries[0]))

    def read_event_batches(self, first_day: int, end_day: int) -> tuple[int, Iterator[KeywordEvents]]:
        """Return the batch count, and an iterator over all users' events. No user spans two batches."""
        from_clause = _build_from_clause(first_day, end_day)
        keyword_by_pair, _ = self._pair_lookup
        sample = self._snapshot.fetch_table(
            f"SELECT pair_key, count(*) {from_clause} "
            f"AND user_key BETWEEN 0 AND {2**64 // ESTIMATE_SAMPLING_FACTOR} GROUP BY 1"
        )
        estimated_rows = ESTIMATE_SAMPLING_FACTOR * _to_int64(sample[1])  # (n_pairs,)
        has_keyword = keyword_by_pair.take(_to_int64(sample[0]), mode="clip") >= 0
        row_count = int(estimated_rows.sum())
        keyword_row_count = int(estimated_rows[has_keyword].sum())
        if keyword_row_count <= MAX_SHARE_FOR_SQL_FILTER * row_count:
            from_clause = f"{from_clause} AND {_IS_KEYWORD_EVENT}"
            row_count = keyword_row_count
        queries = _build_batch_queries(from_clause, row_count // BATCH_ROW_COUNT + 1)
        return len(queries), map(self._decode_events, self._snapshot.iter_tables(queries))

    def read_user_events(self, user_keys: Sequence[int], first_day: int, end_day: int) -> KeywordEvents:
        from_clause = _build_from_clause(first_day, end_day)
        user_filter = format_sql_literals("user_key = ANY({keys}::bigint[])", keys=list(user_keys))
        query = f"{_SELECT_PACKED_EVENTS} {from_clause} AND {_IS_KEYWORD_EVENT} AND {user_filter}"
        return self._decode_events(self._snapshot.fetch_table(query))

    def sample_clicking_users(self, first_day: int, end_day: int, max_users: int) -> list[int]:
        """Return the keys of users who clicked. Sampling by user id gives the same users in any store of one log."""
        query = format_sql_literals(
            """
            SELECT user_key FROM tb.users
            WHERE user_key IN (
                SELECT user_key FROM tb.keyword_counts WHERE clicks > 0 AND day >= {first}::date AND day < {end}::date
            )
            ORDER BY md5(user_id) LIMIT {max_users}
            """,
            first=from_day_number(first_day),
            end=from_day_number(end_day),
            max_users=max_users,
        )
        return self._snapshot.fetch_table(query)[0].to_pylist()

    def compute_history_start(self, day: int) -> int:
        """Return the first day whose events the histories of `day` include."""
        return max(self.first_day, int(compute_bin_starts(day)[-1]))


def _build_from_clause(first_day: int, end_day: int) -> str:
    return format_sql_literals(
        "FROM tb.loaded_counts WHERE day >= {first}::date AND day < {end}::date",
        first=from_day_number(first_day),
        end=from_day_number(end_day),
    )


def _build_batch_queries(from_clause: str, batch_count: int) -> list[str]:
    """Return a query for each range of user keys. Keys are hashes, so each range is a random sample of users."""
    bounds = [2**64 * index // batch_count - 2**63 for index in range(batch_count + 1)]
    return [
        f"{_SELECT_PACKED_EVENTS} {from_clause} AND user_key BETWEEN '{start}' AND '{end - 1}'"
        for start, end in pairwise(bounds)
    ]


def _to_int64(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    return column.to_numpy().astype(np.int64, copy=False)


@contextmanager
def open_keyword_source(origin: Database | Connection) -> Iterator[KeywordSource]:
    with origin.open_snapshot() as snapshot:
        yield KeywordSource(snapshot)
