"""Writes a scan's rows to dictionary-encoded Arrow files, each small enough to process in memory."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from tbstore.events.scratch import generate_scratch_path
from tbstore.events.staging.arrays import Columns, compute_group_indices, encode_dictionary, from_table, to_arrow
from tbstore.events.staging.dictionaries import IdDictionary
from tbstore.events.staging.hashing import hash_event_ids
from tbstore.utils.ids import normalize_event_type

CHUNK_BYTES = 48_000_000


@dataclass(frozen=True)
class Chunk:
    """A file of rows whose `user`, `pair` and `event_type` columns are indices into chunk-local dictionaries."""

    path: Path
    row_count: int
    user_positions: range  # As returned by IdDictionary.add_ids.
    pair_positions: range
    event_types: list[str]
    currencies: list[str]  # The dictionary of the column `currency`, if it has one.

    def read_columns(self, users: IdDictionary, pairs: IdDictionary) -> Columns:
        """Return the rows, with `user` and `pair` translated to their load-wide numbers in `users` and `pairs`."""
        with pa.memory_map(str(self.path)) as file:
            table = pa.ipc.open_stream(file).read_all()
        columns = from_table(table)
        columns["user"] = users.read_numbers(self.user_positions).take(columns["user"])
        columns["pair"] = pairs.read_numbers(self.pair_positions).take(columns["pair"])
        return columns


def _write_chunk(batches: list[pa.RecordBatch], users: IdDictionary, pairs: IdDictionary, path: Path) -> Chunk:
    rows = pa.Table.from_batches(batches)
    user_indices, raw_users = encode_dictionary(rows["user"])
    event_type_indices, raw_event_types = encode_dictionary(rows["event_type"])
    item_indices, raw_items = encode_dictionary(rows["item"])
    pair_indices, representative_rows = compute_group_indices(event_type_indices, item_indices)
    table = rows.drop_columns(["user", "event_type", "item"]).combine_chunks()
    for column_name, indices in {"user": user_indices, "pair": pair_indices, "event_type": event_type_indices}.items():
        table = table.append_column(column_name, to_arrow(indices))
    currencies = []
    if "currency" in table.column_names:
        currency_indices, raw_currencies = encode_dictionary(table["currency"])
        table = table.drop_columns(["currency"]).append_column("currency", to_arrow(currency_indices))
        currencies = raw_currencies.to_pylist()
    with pa.ipc.new_stream(str(path), table.schema) as file:
        file.write_table(table)
    pair_event_types = raw_event_types.take(to_arrow(event_type_indices[representative_rows]))
    pair_items = raw_items.take(to_arrow(item_indices[representative_rows]))
    return Chunk(
        path,
        row_count=len(rows),
        user_positions=users.add_ids(raw_users),
        pair_positions=pairs.add_ids(pair_event_types, pair_items),
        event_types=list(map(normalize_event_type, raw_event_types.to_pylist())),
        currencies=currencies,
    )


def write_chunks(
    batches: Iterable[pa.RecordBatch], users: IdDictionary, pairs: IdDictionary, scratch_directory: Path
) -> Iterator[Chunk]:
    """Write `batches` in chunks of about CHUNK_BYTES, and add their ids to `users` and `pairs`.

    The columns `user`, `event_type` and `item` must be strings, as must `event_id`, `attributes` and `currency` if
    present. All others must be numeric. No value may be null.
    """
    pending_batches: list[pa.RecordBatch] = []
    pending_bytes = 0
    for batch in filter(len, batches):
        if "event_id" in batch.column_names:  # One batch at a time, which fits in the processor's cache.
            hashes = to_arrow(hash_event_ids(batch["event_id"]))
            batch = batch.drop_columns(["event_id"]).append_column("event_id", hashes)
        pending_batches.append(batch)
        pending_bytes += batch.nbytes
        if pending_bytes >= CHUNK_BYTES:
            yield _write_chunk(pending_batches, users, pairs, generate_scratch_path(scratch_directory))
            pending_batches = []
            pending_bytes = 0
    if pending_batches:
        yield _write_chunk(pending_batches, users, pairs, generate_scratch_path(scratch_directory))
