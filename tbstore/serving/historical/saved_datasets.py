"""Saves the result of a retrieval in a table of the store's database or in a Parquet file, where erasures reach it."""

import json
import shutil
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from adbc_driver_postgresql import dbapi
from feast import FileSource
from feast.infra.offline_stores.contrib.postgres_offline_store.postgres_source import PostgreSQLSource
from feast.saved_dataset import SavedDatasetStorage

from tbstore.db.compiler.terms import quote_identifier
from tbstore.db.connection import Connection, acquire_write_lock, connect_to_url
from tbstore.db.errors import translate_database_errors
from tbstore.db.queries.operations import privacy
from tbstore.db.queries.operations.roles import read_store_owner
from tbstore.errors import TbstoreError
from tbstore.events.columns import COLUMN_NAMES_BY_ROLE, normalize_column_name
from tbstore.utils.ids import normalize_id

# tb.erase finds the tables and their user columns by these comments.
TABLE_COMMENT = "A dataset saved through tbstore"
USER_COLUMN_COMMENT = "A user id"
USER_COLUMNS_METADATA_KEY = b"tbstore.user_columns"  # An erasure rewrites only a Parquet file that has it.
ITEM_COLUMNS = ("item", "keyword")  # Also with the prefix VIEW__ of full feature names.
EXISTS_MESSAGE = "{} exists, and was not overwritten. Choose another name, or set allow_overwrite=True."
_CONVENTIONAL_USER_COLUMNS = " ".join(COLUMN_NAMES_BY_ROLE["user"]).split()

ValueFinder = Callable[[Collection[str]], set[str]]  # Returns the erased ones among normalized values.


def save_dataset(
    url: str, rows: pa.Table, storage: SavedDatasetStorage, allow_overwrite: bool, user_keys: Collection[str] = ()
) -> None:
    """Save `rows` without those of erased users. User ids are in `user_keys`, and in columns named like a user's."""
    target = storage.to_data_source()
    if not isinstance(target, FileSource | PostgreSQLSource):
        raise TbstoreError(
            f"storage must be a SavedDatasetPostgreSQLStorage or SavedDatasetFileStorage; got {type(storage).__name__}."
        )
    user_columns = [
        name
        for name in rows.column_names
        if name in user_keys or normalize_column_name(name) in _CONVENTIONAL_USER_COLUMNS
    ]
    with translate_database_errors(), connect_to_url(url) as connection:
        if isinstance(target, FileSource):
            if "://" in target.path:
                raise TbstoreError(f"An erasure can only rewrite a local file. Give a local path; got {target.path}.")
            if Path(target.path).exists() and not allow_overwrite:
                raise TbstoreError(EXISTS_MESSAGE.format(target.path))
            privacy.insert_saved_file(connection, str(Path(target.path).resolve()))
        with privacy.begin_external_write(connection) as transaction:
            rows = _drop_rows(rows, user_columns, partial(privacy.find_erased_ids, transaction))
            if isinstance(target, FileSource):
                metadata = (rows.schema.metadata or {}) | {USER_COLUMNS_METADATA_KEY: json.dumps(user_columns)}
                pq.write_table(rows.replace_schema_metadata(metadata), target.path)
            else:
                owner = read_store_owner(transaction)
                _save_table(url, rows, target.get_table_query_string(), allow_overwrite, user_columns, owner)


def _save_table(
    url: str, rows: pa.Table, table_name: str, allow_overwrite: bool, user_columns: list[str], store_owner: str
) -> None:
    with dbapi.connect(url) as connection, connection.cursor() as cursor:
        cursor.execute("SELECT parse_ident($1), to_regclass($1) IS NOT NULL", [table_name])
        [(name_parts, exists)] = cursor.fetchall()
        if exists and not allow_overwrite:
            raise TbstoreError(EXISTS_MESSAGE.format(table_name))
        schema_name = name_parts[-2] if len(name_parts) > 1 else None
        cursor.adbc_ingest(name_parts[-1], rows, mode="replace", db_schema_name=schema_name)
        table = ".".join(map(quote_identifier, name_parts))
        cursor.execute(f"COMMENT ON TABLE {table} IS '{TABLE_COMMENT}'")
        cursor.execute(f"ALTER TABLE {table} REPLICA IDENTITY FULL")  # Or a publication would block deletes.
        for column in user_columns:
            cursor.execute(f"COMMENT ON COLUMN {table}.{quote_identifier(column)} IS '{USER_COLUMN_COMMENT}'")
        # An erasure runs with the privileges of the store's owner.
        cursor.execute(f"GRANT SELECT, DELETE ON {table} TO {quote_identifier(store_owner)}")
        cursor.execute(
            "SELECT relnamespace::regnamespace::text FROM pg_class "
            "WHERE oid = to_regclass($1) AND NOT has_schema_privilege($2::name, relnamespace, 'USAGE')",
            [table, store_owner],
        )
        for (schema,) in cursor.fetchall():
            cursor.execute(f"GRANT USAGE ON SCHEMA {schema} TO {quote_identifier(store_owner)}")
        connection.commit()


def _drop_rows(rows: pa.Table, column_names: list[str], find_erased: ValueFinder) -> pa.Table:
    """Drop the rows that have an erased value in one of `column_names`. A column may hold lists of values."""
    for name in column_names:
        column = rows[name].combine_chunks()
        is_list = pa.types.is_list(column.type) or pa.types.is_large_list(column.type)
        values = pc.list_flatten(column) if is_list else column
        if pa.types.is_dictionary(values.type):
            values = values.dictionary_decode()
        distinct_values = pc.unique(values).drop_null()
        texts = list(map(normalize_id, distinct_values.to_pylist()))
        erased_texts = find_erased(set(texts))
        if erased_texts:
            is_erased = pc.is_in(values, distinct_values.filter([text in erased_texts for text in texts]))
            if is_list:
                erased_rows = pc.list_parent_indices(column).filter(is_erased)
                is_erased = pc.is_in(pa.array(range(len(rows)), erased_rows.type), erased_rows)
            rows = rows.filter(pc.invert(is_erased))
    return rows


def _rewrite_file(connection: Connection, path: Path) -> None:
    # If the file cannot be rewritten, the rollback keeps the erasure pending for the next attempt.
    with acquire_write_lock(connection) as transaction:
        user_keys, item_keys = privacy.drain_pending_file_keys(transaction, str(path))
        is_deleted = path.parent.is_dir() and not path.exists()  # With no directory, it may be on another machine.
        metadata = {} if is_deleted else pq.read_schema(path).metadata or {}
        if USER_COLUMNS_METADATA_KEY not in metadata:
            privacy.delete_saved_file(transaction, str(path))
            return
        rows = pq.ParquetFile(path).read()
        user_columns = [name for name in json.loads(metadata[USER_COLUMNS_METADATA_KEY]) if name in rows.column_names]
        item_columns = [name for name in rows.column_names if name.rpartition("__")[2] in ITEM_COLUMNS]
        kept_rows = rows
        for columns, keys in ((user_columns, user_keys), (item_columns, item_keys)):
            kept_rows = _drop_rows(kept_rows, columns, partial(privacy.find_values_with_keys, transaction, keys=keys))
        if len(kept_rows) < len(rows):
            temporary_path = path.with_name(f".{path.name}.tmp")
            pq.write_table(kept_rows, temporary_path)
            shutil.copymode(path, temporary_path)
            temporary_path.replace(path)


def finish_erasures(connection: Connection) -> list[str]:
    """Delete erased users and items from every saved file, and return a message for each file that failed."""
    failures = []
    for path in privacy.list_pending_files(connection):
        try:
            _rewrite_file(connection, Path(path))
        except (OSError, pa.ArrowException) as error:
            failures.append(
                f"rewriting the saved dataset {path!r} failed ({error}). Run it again where that file is writable. "
                f"If the file no longer exists, run: tbstore feast forget {path!r}"
            )
    return failures
