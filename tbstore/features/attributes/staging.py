"""Turns input_rows into rows of JSON, with user keys and days, in the order of the keys."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import date, timedelta
from itertools import chain, pairwise

import numpy as np
import pyarrow as pa

from tbstore.db.connection import Transaction
from tbstore.db.queries.events.keys import fetch_user_keys, read_salt
from tbstore.errors import LoadError
from tbstore.events.duckdb_utils import MAX_EXACT_INTEGER_BY_TYPE, DuckDBConnection, quote_literal, stream_batches
from tbstore.events.scratch import generate_scratch_path
from tbstore.events.staging.dictionaries import normalize_ids
from tbstore.events.validation.rows import ERASED, FORMULA_ERRORS, NO_USER, SKIP_REASONS, build_invalid_id_predicate
from tbstore.features.attributes.reading import InputTable, get_input_identifier
from tbstore.features.attributes.values import ParsedColumn, ValueParser
from tbstore.utils.ids import MAX_ID_BYTES, normalize_event_user_id

NO_TIME = "{day: NULL::DATE, valid_at: NULL::TIMESTAMPTZ}"
ID_BATCH_SIZE = 50_000
COLUMN_BATCH_SIZE = 16
DOCUMENT_ROW_GROUP_SIZE = 8192
MAX_BATCH_ROW_COUNT = 25_000
MAX_SORT_BYTES = 24 << 20  # Of JSON. DuckDB runs out of memory when it sorts many long strings at once.
MAX_BATCH_BYTES = 8 << 20  # Of JSON. Python's objects take several times as much.

_CONFLICT = """
SELECT any_value(user_id), (first_day - 1)::VARCHAR, min(input_row) + 1, max(input_row) + 1
FROM staged_rows GROUP BY user_key, first_day, valid_at HAVING min(digest) <> max(digest) ORDER BY 3 LIMIT 1
"""
_SHARED_TIME = """
SELECT min(first_day)::VARCHAR, min(valid_at)::VARCHAR,
    min(first_day) = max(first_day) AND count(valid_at) IN (0, count(*))
    AND min(valid_at) IS NOT DISTINCT FROM max(valid_at)
FROM staged_rows
"""
_SORTED_ROWS = """
SELECT user_key, user_id, first_day::VARCHAR AS effective_day, attributes,
    if(contains(attributes, ':null'), json_merge_patch('{{}}', attributes)::VARCHAR, attributes) AS non_null_attributes,
    {first_day}::VARCHAR AS first_day, {valid_at}::VARCHAR AS valid_at,
    (md5_number_lower(concat_ws(',', user_key, digest, {first_day}, epoch_us({valid_at}))) >> 1)::BIGINT AS checksum
FROM staged_rows WHERE user_key BETWEEN {min_key} AND {max_key} ORDER BY user_key
"""


@dataclass(frozen=True)
class StagedRows:
    """The DuckDB table staged_rows.

    `first_day` and `valid_at` are stored with the load, and left out of the rows that have them. So the rows of a
    daily snapshot equal those of the day before.
    """

    database: DuckDBConnection
    first_day: str
    valid_at: str | None
    skipped_rows: dict[str, int]

    def read_batches(self) -> Iterator[pa.Table]:
        """Yield the distinct rows by user key. All rows of a user are in one batch."""
        valid_at = "NULL" if self.valid_at is None else quote_literal(self.valid_at)
        is_shared = f"first_day = '{self.first_day}' AND valid_at IS NOT DISTINCT FROM {valid_at}::TIMESTAMPTZ"
        columns = {name: f"if({is_shared}, NULL, staged_rows.{name})" for name in ("first_day", "valid_at")}
        query = "SELECT avg(strlen(attributes)), sum(strlen(attributes)) FROM staged_rows"
        [(row_bytes, total_bytes)] = self.database.execute(query).fetchall()
        batch_size = min(MAX_BATCH_ROW_COUNT, int(MAX_BATCH_BYTES / (row_bytes or 1)) + 1)
        queries = [
            _SORTED_ROWS.format(**columns, min_key=min_key, max_key=max_key)
            for min_key, max_key in _split_key_range((total_bytes or 0) // MAX_SORT_BYTES + 1)
        ]
        pending: list[pa.RecordBatch] = []
        for batch in chain.from_iterable(stream_batches(self.database, query, batch_size) for query in queries):
            user_keys = batch["user_key"].to_numpy()
            last_user_start = int(user_keys.searchsorted(user_keys[-1]))
            if last_user_start > 0:
                yield _remove_repeated_rows([*pending, batch[:last_user_start]])
                pending = []
            pending.append(batch[last_user_start:])
        if pending:
            yield _remove_repeated_rows(pending)


def _split_key_range(part_count: int) -> list[tuple[int, int]]:
    """Return the inclusive bounds of equal parts of the range of user keys, which are uniformly distributed."""
    bounds = [index * 2**64 // part_count - 2**63 for index in range(part_count + 1)]
    return [(start, end - 1) for start, end in pairwise(bounds)]


def _remove_repeated_rows(batches: list[pa.RecordBatch]) -> pa.Table:
    rows = pa.Table.from_batches(batches)
    _, first_indices = np.unique(rows["checksum"].to_numpy(), return_index=True)
    return rows.take(np.sort(first_indices))


def _check_user_ids(parser: ValueParser, table: InputTable) -> None:
    column = table.mapping.user
    user = get_input_identifier(column)
    is_invalid = f"{build_invalid_id_predicate(user)} OR {user} IN {FORMULA_ERRORS}"
    if max_exact_integer := MAX_EXACT_INTEGER_BY_TYPE.get(table.parquet_types.get(column, "")):
        is_invalid += f" OR abs({user}::DOUBLE) BETWEEN {max_exact_integer} AND 1e308"
    parser.reject_rows(
        column,
        is_invalid,
        f"is not a valid id: it has lost digits, comes from a failed formula, or is over {MAX_ID_BYTES} bytes long",
    )


def _create_user_table(transaction: Transaction, database: DuckDBConnection, column: str) -> dict[str, int]:
    """Create input_users, with the id and the key of each row that is loaded. Return the others' counts by reason."""
    database.execute("CREATE TABLE input_users (input_row BIGINT, user_id VARCHAR, user_key BIGINT)")
    insert_cursor = database.cursor()  # A statement on `database` would close the result that it is streaming.
    salt = read_salt(transaction)
    skipped_rows: Counter[str] = Counter()
    query = f"SELECT rowid, coalesce({get_input_identifier(column)}, '') FROM input_rows"
    for batch in stream_batches(database, query, ID_BATCH_SIZE):
        user_ids = normalize_ids(batch[1], normalize_event_user_id).dictionary_encode()
        distinct_ids = user_ids.dictionary.to_pylist()
        user_keys, is_erased = fetch_user_keys(transaction, distinct_ids, salt)  # (n_distinct_ids,)
        indices = user_ids.indices.to_numpy()  # (n_rows,)
        has_no_user = np.array([not user_id for user_id in distinct_ids])
        skipped_rows[SKIP_REASONS[NO_USER]] += int(has_no_user[indices].sum())
        skipped_rows[SKIP_REASONS[ERASED]] += int(is_erased[indices].sum())
        users = pa.table([batch[0], user_ids.dictionary_decode(), user_keys[indices]], ["row", "id", "key"])
        insert_cursor.from_arrow(users.filter(~(has_no_user | is_erased)[indices])).insert_into("input_users")
    return dict(+skipped_rows)


def _write_documents(database: DuckDBConnection, table: InputTable, columns: Mapping[str, ParsedColumn]) -> str:
    """Return a query for the `input_row` and the JSON `attributes` of each row of input_rows.

    Each column's expression takes megabytes of DuckDB's memory, so a few at a time are evaluated into a file.
    """
    members = [f"'{name}', {column.sql}" for name, column in sorted(columns.items())]
    scans = []
    parts = []
    for start in range(0, len(members), COLUMN_BATCH_SIZE):
        path = quote_literal(generate_scratch_path(table.scratch_directory))
        document = f"json_object({', '.join(members[start : start + COLUMN_BATCH_SIZE])})::VARCHAR"
        database.execute(
            f"COPY (SELECT rowid AS row_{start}, ({document})[2:-2] AS part_{start} FROM input_rows ORDER BY rowid) "
            f"TO {path} (FORMAT parquet, ROW_GROUP_SIZE {DOCUMENT_ROW_GROUP_SIZE})"
        )
        scans.append(f"read_parquet({path}) AS scan_{start}")
        parts.append(f"part_{start}")
    attributes = f"'{{' || concat_ws(',', {', '.join(parts)}) || '}}'"
    return f"SELECT row_0 AS input_row, {attributes} AS attributes FROM {' POSITIONAL JOIN '.join(scans)}"


def stage_rows(
    transaction: Transaction,
    database: DuckDBConnection,
    table: InputTable,
    parser: ValueParser,
    columns: Mapping[str, ParsedColumn],
    today: date,
) -> StagedRows:
    """Create staged_rows, with the attributes in `columns`. A row with no valid_from is valid from `today`."""
    valid_from = table.mapping.valid_from
    time = parser.parse_valid_from(valid_from) if valid_from else NO_TIME
    _check_user_ids(parser, table)
    skipped_rows = _create_user_table(transaction, database, table.mapping.user)
    documents = _write_documents(database, table, columns)
    # In the written join order, the documents are streamed, and only the narrow sides are hashed.
    database.execute(f"""
        SET preserve_insertion_order = false; SET disabled_optimizers = 'join_order,build_side_probe_side';
        CREATE TABLE staged_rows AS
        SELECT input_row, user_key, user_id, attributes, md5_number_lower(attributes) AS digest,
            least(coalesce(valid_from.day, '{today}'), '9999-12-30') + 1 AS first_day,
            valid_from.valid_at AS valid_at
        FROM ({documents}) JOIN input_users USING (input_row) JOIN (
            SELECT rowid AS input_row, {time} AS valid_from FROM input_rows
        ) USING (input_row);
        DROP TABLE input_users
    """)
    for user_id, day, first_row, last_row in database.execute(_CONFLICT).fetchall():
        hint = "" if valid_from else ", or name the column that orders them with --valid-from"
        raise LoadError(
            f"{table.name}, rows {first_row} to {last_row}: the user {user_id!r} has rows with different values that "
            f"are valid from the same time on {day}. Keep one of them{hint}."
        )
    [(first_day, valid_at, is_shared)] = database.execute(_SHARED_TIME).fetchall()
    if not is_shared:
        first_day, valid_at = str(today + timedelta(days=1)), None
    return StagedRows(database, first_day, valid_at, skipped_rows)
