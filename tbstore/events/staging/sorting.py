"""Groups a load's rows by user, and stores them in batches of whole users that each fit in memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa

from tbstore.events.duckdb_utils import DuckDBConnection, stream_batches
from tbstore.events.staging.arrays import Columns, from_table, to_arrow, to_numpy
from tbstore.events.staging.hashing import NO_EVENT_ID, hash_columns
from tbstore.utils.arrays import mark_run_starts

COUNT_KEYS = ("user", "pair", "segment")
SORT_THREAD_COUNT = 2  # A sort fills DuckDB's memory limit, which grows with the thread count.
SORT_BATCH_SIZE = 122_880  # The size of a DuckDB row group.
MAX_IN_MEMORY_BYTES = 128_000_000  # Of a load's chunks. DuckDB sorts larger ones, because it can spill to disk.
SORTED_ROWS = "FROM unsorted_rows ORDER BY user"
SORTED_COUNTS = """
SELECT user, pair, segment, sum(events)::BIGINT AS events, sum(value) AS value, max(time) AS time
FROM unsorted_rows GROUP BY user, pair, segment, row_key ORDER BY user
"""


def _split_by_user(sorted_batches: Iterator[pa.RecordBatch], user_bounds: np.ndarray) -> Iterator[pa.RecordBatch]:
    """Yield one record batch for each range of users between consecutive `user_bounds`, shape (n_batches + 1,)."""
    remainder = next(sorted_batches)
    for user_bound in user_bounds[1:]:
        parts = []
        while True:
            row_count = to_numpy(remainder["user"]).searchsorted(user_bound)
            parts.append(remainder[:row_count])
            remainder = remainder[row_count:]
            next_batch = None if len(remainder) else next(sorted_batches, None)
            if next_batch is None:
                break
            remainder = next_batch
        yield pa.concat_batches(parts)


def _assign_line_ids(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Drop the column `line`, and give a distinct id to each further line of one event that has the same item.

    A repeated event has the same lines, so it gets the same ids.
    """
    rows = from_table(pa.Table.from_batches([batch]))
    event_ids = rows["event_id"].copy()
    identities = hash_columns(*(rows[name] for name in (*COUNT_KEYS, "event_id", "time")))
    order = np.lexsort([rows["line"], identities])
    line_counts = mark_run_starts(identities[order], rows["line"][order]).cumsum()
    line_ranks = line_counts - np.maximum.accumulate(line_counts * mark_run_starts(identities[order]))
    is_further_line = (line_ranks > 0) & (event_ids[order] != NO_EVENT_ID)
    further_lines = order[is_further_line]
    event_ids[further_lines] = hash_columns(event_ids[further_lines], line_ranks[is_further_line])
    return batch.drop_columns(["line", "event_id"]).append_column("event_id", to_arrow(event_ids))


def sort_in_database(
    database: DuckDBConnection, tables: Iterator[pa.Table], user_bounds: np.ndarray, *, aggregate: bool
) -> Iterator[pa.RecordBatch]:
    """Yield the rows of `tables`, of which there must be one at least, in batches that `user_bounds` delimit.

    If `aggregate` is true, the rows are summed by COUNT_KEYS and `row_key`.
    """
    first_table = next(tables)
    unsorted_batches = (batch for table in chain([first_table], tables) for batch in table.to_batches(SORT_BATCH_SIZE))
    reader = pa.RecordBatchReader.from_batches(first_table.schema, unsorted_batches)
    database.register("unsorted_rows", reader.__arrow_c_stream__())
    database.execute("SET preserve_insertion_order = true")  # Otherwise batches can arrive out of order.
    sorted_batches = stream_batches(database, SORTED_COUNTS if aggregate else SORTED_ROWS, SORT_BATCH_SIZE)
    yield from _split_by_user(sorted_batches, user_bounds)
    database.execute("SET preserve_insertion_order = false")


def partition_in_memory(tables: Iterator[pa.Table], user_bounds: np.ndarray) -> Iterator[pa.RecordBatch]:
    """Yield the same batches as `sort_in_database`, with their rows in any order, in a fraction of its time."""
    batch_count = len(user_bounds) - 1
    batch_by_user = np.arange(batch_count, dtype=np.uint16).repeat(np.diff(user_bounds))  # NumPy radix-sorts uint16.
    parts_by_batch: list[list[pa.RecordBatch]] = [[] for _ in range(batch_count)]
    for table in tables:
        batch_indices = batch_by_user[to_numpy(table["user"])]
        [rows] = table.take(to_arrow(batch_indices.argsort(kind="stable"))).combine_chunks().to_batches()
        sizes = np.bincount(batch_indices, minlength=batch_count)
        for parts, start, size in zip(parts_by_batch, sizes.cumsum() - sizes, sizes, strict=True):
            parts.append(rows.slice(start, size))
    return map(pa.concat_batches, parts_by_batch)


def write_batches(user_batches: Iterator[pa.RecordBatch], path: Path) -> None:
    """Write the file that `Batches` reads."""
    user_batches = (_assign_line_ids(batch) if "line" in batch.column_names else batch for batch in user_batches)
    first_batch = next(user_batches)
    with pa.ipc.new_file(str(path), first_batch.schema) as file:
        for batch in chain([first_batch], user_batches):
            file.write_batch(batch)


@dataclass(frozen=True)
class Batches:
    """A load's rows, in batches that each hold all rows of one range of user keys."""

    path: Path
    key_bounds: list[int]  # Batch i has the keys from key_bounds[i] up to, but not including, key_bounds[i + 1].
    user_keys: np.ndarray  # (n_users,), sorted. The column `user` is an index into it.
    pair_keys: np.ndarray  # (n_raw_pairs,), indexed by the file's column `pair`.

    def __len__(self) -> int:
        return len(self.key_bounds) - 1

    def read_batch(self, index: int) -> Columns:
        """Return the rows of one batch, with pair keys in the column `pair`."""
        if not self.path.exists():
            return dict.fromkeys([*COUNT_KEYS, "events", "value", "time"], np.empty(0, np.int64))
        with pa.OSFile(str(self.path)) as file:
            rows = from_table(pa.Table.from_batches([pa.ipc.open_file(file).get_batch(index)]))
        rows["pair"] = self.pair_keys[rows["pair"]]
        return rows


def compute_key_bounds(batch_count: int) -> list[int]:
    """Split the range of int64 evenly. User keys are hashes, so the batches get about the same number of users."""
    return [-(2**63) + 2**64 * index // batch_count for index in range(batch_count + 1)]
