"""The simulated event logs that the benchmarks load."""

from dataclasses import replace
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from tbstore.simulate import searches
from tbstore.simulate.shop import Simulation, simulate_days

HISTORY_DAYS = 84
SIZES = {"small": (22_000, 10_000), "large": (220_000, 100_000)}  # (n_users, n_items)


def write_event_files(simulation: Simulation, history_file: Path, day_file: Path) -> None:
    """Write the first HISTORY_DAYS days to `history_file` and the next day to `day_file`, as CSV."""
    daily_tables = (table for _, table in simulate_days(simulation))
    options = pyarrow.csv.WriteOptions(quoting_style="none")
    for path, day_count in [(history_file, HISTORY_DAYS), (day_file, 1)]:
        pyarrow.csv.write_csv(pa.concat_tables(islice(daily_tables, day_count)), path, options)


def write_searches(simulation: Simulation, path: Path) -> None:
    """Write the keyword events of `simulation` to `path`, as Parquet."""
    is_keyword_event = pc.field("event_type").isin(searches.EVENT_TYPES)
    days = simulate_days(replace(simulation, keywords=True))
    pq.write_table(pa.concat_tables(table.filter(is_keyword_event) for _, table in days), path)
