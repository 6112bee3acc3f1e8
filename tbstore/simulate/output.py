"""Writes a simulation to one file, or to a directory with one CSV file per day."""

from collections.abc import Iterable, Iterator
from datetime import date
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from tbstore.errors import TbstoreError
from tbstore.simulate.searches import build_keyword_graph
from tbstore.simulate.shop import Simulation, simulate_days
from tbstore.utils.progress import track_progress

FILE_SUFFIXES = (".csv", ".csv.gz", ".csv.zst", ".parquet")


def _write_tables(path: Path, tables: Iterable[pa.Table]) -> int:
    """Write `tables` to one file, in the format of its suffix, and return the row count."""
    remaining_tables = iter(tables)
    first_table = next(remaining_tables)
    row_count = 0
    with pa.output_stream(path) as stream:
        if path.suffix == ".parquet":
            writer = pyarrow.parquet.ParquetWriter(stream, first_table.schema)
        else:
            options = pyarrow.csv.WriteOptions(quoting_style="none", quoting_header="none")
            writer = pyarrow.csv.CSVWriter(stream, first_table.schema, write_options=options)
        with writer:
            for table in chain([first_table], remaining_tables):
                writer.write_table(table)
                row_count += len(table)
    return row_count


def _prepare_output_path(path: Path, overwrite: bool, *, allow_directory: bool) -> None:
    """Validate `path`, and create its directory."""
    is_directory = allow_directory and not path.suffix
    if not is_directory and not path.name.endswith(FILE_SUFFIXES):
        alternative = ", or be a directory name with no suffix" if allow_directory else ""
        raise TbstoreError(f"{path} must end in .csv, .csv.gz, .csv.zst or .parquet{alternative}.")
    if not overwrite and (path.is_file() or any(path.glob("*"))):
        raise TbstoreError(f"{path} exists. Choose another path, or pass --overwrite.")
    directory = path if is_directory else path.parent
    directory.mkdir(parents=True, exist_ok=True)


def write_simulation(path: Path, simulation: Simulation, *, overwrite: bool = False, graph: Path | None = None) -> int:
    """Write the events of a simulation.

    Args:
        path: A .csv, .csv.gz, .csv.zst or .parquet file. A path with no suffix is a directory for one CSV per day.
        simulation: The sizes, the first day and the seed.
        overwrite: Replace existing files instead of raising an error.
        graph: A file to write the keyword graph to.

    Returns:
        The number of events.
    """
    if graph:
        _prepare_output_path(graph, overwrite, allow_directory=False)
    _prepare_output_path(path, overwrite, allow_directory=True)
    if graph:
        _write_tables(graph, [build_keyword_graph()])

    with track_progress("Simulating") as report_progress:

        def iter_days() -> Iterator[tuple[date, pa.Table]]:
            for day_index, (day, table) in enumerate(simulate_days(simulation)):
                report_progress(day_index / simulation.days)
                yield day, table

        if path.suffix:
            return _write_tables(path, (table for _, table in iter_days()))
        return sum(_write_tables(path / f"{day}.csv", [table]) for day, table in iter_days())
