"""Reads auxiliary tables, such as a catalogue or a list of users, with the same readers as event files."""

import os

import duckdb
import pandas as pd

from tbstore.errors import LoadError
from tbstore.events.bad_rows import BadRows
from tbstore.events.duckdb_utils import format_error, open_duckdb, quote_identifier
from tbstore.events.options import LoadOptions
from tbstore.events.readers.directories import expand_paths
from tbstore.events.readers.files import open_files
from tbstore.events.readers.scanner import Scanner
from tbstore.events.scratch import create_scratch_directory


def read_table(path: str | os.PathLike[str], encoding: str | None = None) -> pd.DataFrame:
    """Read `path` in row order, with every column as strings. Empty cells are null, and empty rows are dropped."""
    if not isinstance(path, str | os.PathLike):
        raise LoadError(f"Expected the path of a file; got {type(path).__name__}.")
    with create_scratch_directory() as scratch_directory, open_duckdb(scratch_directory) as database:
        options = LoadOptions(encoding=encoding)
        files = [file for match in expand_paths(path) for file in open_files(match, scratch_directory, options)]
        if len(files) != 1:
            raise LoadError(f"{path} holds {len(files)} files. Name one table.")
        database.execute("SET preserve_insertion_order = true; SET timezone = 'UTC'")
        scanner = Scanner(database, scratch_directory, BadRows(scratch_directory, hint=""))
        try:
            layout = scanner.detect_layout(files[0], is_known_column=lambda _: False)
            select_list = ", ".join(
                f"nullif({quote_identifier(column)}::VARCHAR, '') AS {quote_identifier(column.strip())}"
                for column in layout.columns
            )
            table = scanner.run_scan(
                files,
                layout,
                lambda: database.sql(f"SELECT {select_list} FROM {layout.build_scan(files)}").to_arrow_table(),
                get_row_count=len,
            )
        except duckdb.Error as error:
            raise LoadError(f"{path} cannot be read: {format_error(error)}") from error
    return table.to_pandas().dropna(how="all").reset_index(drop=True)
