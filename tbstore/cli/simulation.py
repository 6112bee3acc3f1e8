"""The `simulate` command."""

from datetime import datetime
from pathlib import Path
from typing import Any

import click

from tbstore.cli.root import main
from tbstore.utils.progress import format_count


@main.command("simulate")
@click.argument("path", type=click.Path(path_type=Path))
@click.option("--users", type=int, help="Default: 5,000.")
@click.option("--items", type=int, help="Default: 1,000, plus four campaign items.")
@click.option("--days", type=int, help="Default: 140.")
@click.option("--start", type=click.DateTime(["%Y-%m-%d"]), metavar="DAY", help="Default: 2024-01-01.")
@click.option("--seed", type=int, help="The same seed and sizes give the same events. Default: 0.")
@click.option("--keywords/--no-keywords", default=True, help="Add searches, ad impressions, clicks and conversions.")
@click.option("--graph", type=click.Path(path_type=Path), metavar="FILE", help="Also write the keyword graph here.")
@click.option("--overwrite", is_flag=True, help="Overwrite existing files.")
def simulate_events(
    path: Path,
    users: int | None,
    items: int | None,
    days: int | None,
    start: datetime | None,
    seed: int | None,
    keywords: bool,
    graph: Path | None,
    overwrite: bool,
) -> None:
    """Write a simulated shop's events.

    PATH is a .csv, .csv.gz, .csv.zst or .parquet file, or a directory for one CSV file per day.
    """
    from tbstore.simulate.output import write_simulation
    from tbstore.simulate.shop import Simulation

    start_day = start.date() if start else None
    options: dict[str, Any] = {"users": users, "items": items, "days": days, "start": start_day, "seed": seed}
    overrides = {name: value for name, value in options.items() if value is not None}
    event_count = write_simulation(path, Simulation(keywords=keywords, **overrides), overwrite=overwrite, graph=graph)
    click.echo(f"Wrote {format_count(event_count, 'simulated event')} to {path}.")
