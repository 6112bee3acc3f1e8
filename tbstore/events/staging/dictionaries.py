"""Dictionary-encodes a load's raw ids, so that each distinct id is validated and normalized only once."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from tbstore.events.duckdb_utils import DuckDBConnection, fetch_scalar, stream_batches
from tbstore.events.scratch import generate_scratch_path
from tbstore.events.staging.arrays import build_string_array, to_arrow, to_numpy, to_table

ID_BATCH_SIZE = 25_000  # Bounds memory: an id can have 1,000 bytes, and a batch is copied several times.


class IdDictionary:
    """Assigns a consecutive number to each distinct tuple of raw ids. It is stored in DuckDB, which spills to disk.

    Call `add_ids` for each chunk, then `assign_numbers` once. After that, `table` has the column `number`, the raw
    `columns` and the normalized columns.
    """

    def __init__(self, database: DuckDBConnection, scratch_directory: Path, table: str, columns: list[str]) -> None:
        self.count = 0
        self.is_used = np.zeros(0, bool)  # (n_ids,), indexed by number: whether any event references the entry.
        self._database = database
        # Insert through a separate cursor: a statement on `database` would close the result that it is streaming.
        self._insert_cursor = database.cursor()
        self._table = table
        self._columns = columns
        self._numbers_path = generate_scratch_path(scratch_directory)  # An int32 number for each position.
        self._next_position = 0
        column_definitions = ", ".join(f"{column} VARCHAR" for column in columns)
        database.execute(f"CREATE OR REPLACE TABLE raw_{table} (id_position BIGINT, {column_definitions})")

    def add_ids(self, *columns: pa.Array) -> range:
        """Append the distinct raw ids of one chunk, and return their positions for `read_numbers`."""
        positions = range(self._next_position, self._next_position + len(columns[0]))
        self._insert_rows(f"raw_{self._table}", [to_arrow(np.arange(positions.start, positions.stop)), *columns])
        self._next_position = positions.stop
        return positions

    def _insert_rows(self, table: str, columns: list[pa.Array]) -> None:
        placeholder_names = list(map(str, range(len(columns))))
        self._insert_cursor.from_arrow(pa.Table.from_arrays(columns, placeholder_names)).insert_into(table)

    def assign_numbers(self, normalizers: dict[str, Callable[[str], str | None]]) -> None:
        """Deduplicate the ids of all chunks, number them, and compute the normalized columns.

        `normalizers` maps each normalized column to its function, in the order of the raw columns. A result of None
        is stored as an empty string.
        """
        table = self._table
        raw_columns = ", ".join(self._columns)
        column_definitions = ", ".join(f"{column} VARCHAR" for column in [*self._columns, *normalizers])
        self._database.execute(f"CREATE OR REPLACE TABLE {table} (number INTEGER, {column_definitions})")
        for batch in stream_batches(self._database, f"SELECT DISTINCT {raw_columns} FROM raw_{table}", ID_BATCH_SIZE):
            numbers = to_arrow(np.arange(self.count, self.count + len(batch), dtype=np.int32))
            normalized_columns = map(normalize_ids, batch.columns, normalizers.values())
            self._insert_rows(table, [numbers, *batch.columns, *normalized_columns])
            self.count += len(batch)
        self.is_used = np.zeros(self.count, bool)
        self._database.execute("SET preserve_insertion_order = true")  # Otherwise batches can arrive out of order.
        query = f"SELECT number FROM raw_{table} JOIN {table} USING ({raw_columns}) ORDER BY id_position"
        with self._numbers_path.open("wb") as file:
            for batch in stream_batches(self._database, query, ID_BATCH_SIZE):
                file.write(to_numpy(batch["number"]).data)
        self._database.execute(f"SET preserve_insertion_order = false; DROP TABLE raw_{table}")

    def read_numbers(self, positions: range) -> np.ndarray:
        """Return the number of the id at each of `positions`."""
        return np.fromfile(self._numbers_path, np.int32, len(positions), offset=4 * positions.start)

    def find_numbers(self, predicate: str) -> np.ndarray:
        """Return the numbers of the entries for which the SQL `predicate` is true."""
        return self._database.sql(f"SELECT number FROM {self._table} WHERE {predicate}").fetchnumpy()["number"]

    def expand_used_values(self, used_values: np.ndarray) -> np.ndarray:
        """Return an array of shape (n_ids,), indexed by number, with `used_values` where used and 0 elsewhere."""
        values = np.zeros(self.count, used_values.dtype)
        values[self.is_used] = used_values
        return values

    def delete_unused_ids(self) -> None:
        if not self.is_used.all():
            self._database.register("unused", to_table(number=np.flatnonzero(~self.is_used)))
            self._database.execute(f"DELETE FROM {self._table} WHERE number IN (FROM unused)")

    def count_distinct_values(self, column: str) -> int:
        return fetch_scalar(self._database, f"SELECT count(DISTINCT {column}) FROM {self._table}")

    def read_batches(self, select_list: str, predicate: str = "true") -> Iterator[pa.RecordBatch]:
        """Stream `number` and `select_list` for the entries for which `predicate` is true."""
        query = f"SELECT number, {select_list} FROM {self._table} WHERE {predicate}"
        return stream_batches(self._database, query, ID_BATCH_SIZE)


def normalize_ids(raw_ids: pa.Array, normalize: Callable[[str], str | None]) -> pa.Array:
    encoded = raw_ids.dictionary_encode()
    normalized_ids = [normalize(raw_id) or "" for raw_id in encoded.dictionary.to_pylist()]
    return build_string_array(normalized_ids).take(encoded.indices)
