"""Commands that change the store's data."""

from dataclasses import asdict
from typing import Any

import click

from tbstore.cli.output import add_format_option, print_record, print_records
from tbstore.cli.root import add_db_option, main, open_store
from tbstore.cli.targeting import scheduler_option
from tbstore.events.options import DEFAULT_SOURCE
from tbstore.events.validation.presets import PRESETS
from tbstore.utils.progress import format_count


@main.command("load")
@click.argument("files", nargs=-1)
@click.option("--table", metavar="NAME", help="Load a table of the store's database, instead of files.")
@click.option("--query", metavar="SQL", help="Load the rows of a query on the store's database.")
@click.option("--preset", type=click.Choice(list(PRESETS)), help="The columns of a well-known export.")
@click.option("--user", metavar="COL", help="The user's id.")
@click.option("--time", metavar="COL", help="The event's time or day.")
@click.option("--item", metavar="COL", help="What the event was about. NULL for none.")
@click.option("--event", metavar="COL", help="The event's type.")
@click.option("--event-type", metavar="NAME", help="One event type for all rows.")
@click.option("--count", metavar="COL", help="How many events a row stands for.")
@click.option("--value", metavar="COL", help="A row's value, such as revenue.")
@click.option("--event-id", metavar="COL", help="The event's id. An id counts once for each user, type and item.")
@click.option("--property", metavar="NAME=COL", multiple=True, help="A text property to store. Repeatable.")
@click.option("--measure", metavar="NAME=COL", multiple=True, help="A further number to store. Repeatable.")
@click.option("--keep-events", is_flag=True, help="Store each event's time.")
@click.option("--where", metavar="CONDITION", help="Load only the rows that meet it.")
@click.option("--source", metavar="NAME", default=DEFAULT_SOURCE, help="Where the events come from. Sources add up.")
@click.option("--source-timezone", metavar="ZONE", help="The zone of times that have none. Default: the store's.")
@click.option("--time-format", metavar="FORMAT", help="The format of times, such as '%d/%m/%Y %H:%M'.")
@click.option("--date-order", type=click.Choice(["dmy", "mdy", "ymd"]), help="How to read a date such as 01/02/24.")
@click.option("--year", type=int, help="The year of dates that have none.")
@click.option("--since", metavar="DAY", help="Leave out earlier days.")
@click.option("--decimal", type=click.Choice(["point", "comma"]), help="How to read a number such as 1,500.")
@click.option("--currency", metavar="COL", help="The currency of each value. NULL to allow several.")
@click.option("--placeholder-ids", metavar="A,B,...", help="User ids that mean no user, such as 0. Or none.")
@click.option("--encoding", metavar="NAME", help="Such as cp1251. Default: UTF-8, UTF-16, cp1252.")
@click.option("--sheet", metavar="NAME", help="The sheet of a workbook, or * for all.")
@click.option("--columns", metavar="A,B,...", help="The columns' names, for a CSV file with no header.")
@click.option("--unnest", metavar="PATH", help="A list, at any depth. Each element is an event.")
@click.option("--dry-run", is_flag=True, help="Show what would load, and change nothing.")
@click.option("--bad-rows", metavar="FILE", help="Append bad rows to this CSV file, and load the rest.")
@click.option("--add", is_flag=True, help="Keep what the source has for these days, and add the rest.")
@click.option("--replace", is_flag=True, help="Let the input correct the events that it overlaps.")
@click.option("--force", is_flag=True, help="Confirm a --replace or --add that the load refused.")
@add_format_option
@add_db_option
def load_events(files: tuple[str, ...], output_format: str, **options: Any) -> None:
    """Load events from CSV, Parquet, JSON Lines or Excel files, or from a table.

    A COL is a column or a SQL expression. Columns with usual names are found without their option.
    """
    summary = open_store().load(files or None, **options)
    if output_format == "table":
        click.echo(summary)
        print_records(summary.first_counts, output_format)
    else:
        print_record(asdict(summary), output_format)


@main.command("unload")
@click.argument("load_id", metavar="LOAD", type=int)
@add_db_option
def unload_events(load_id: int) -> None:
    """Remove what one load added.

    LOAD is the number that the load printed; tb.loads lists them. What it replaced comes back.
    """
    removed_count = open_store().unload(load_id)
    click.echo(f"Removed {format_count(removed_count, 'event')}. Run `tbstore refresh` to publish that.")


@main.command("complete")
@click.argument("day")
@click.option("--source", metavar="NAME", help="Default: every source.")
@add_db_option
def declare_complete(day: str, source: str | None) -> None:
    """Declare that all events up to and including DAY are loaded."""
    open_store().complete(day, source=source)
    click.echo(f"{source or 'Every source'} is complete through {day}.")


@main.command("source")
@click.argument("name")
@click.option("--scheduled/--unscheduled", required=True, help="Whether a refresh waits for this source.")
@add_db_option
def set_source_schedule(name: str, scheduled: bool) -> None:
    """Say whether a source is loaded on a schedule."""
    open_store().set_scheduled(name, scheduled)
    click.echo(f"A refresh {'waits' if scheduled else 'does not wait'} for {name}.")


@main.command("refresh")
@click.option(
    "--as-of", metavar="DAY", help="Default: the day after the last complete one. `feast materialize` keeps it."
)
@click.option("--no-score", is_flag=True, help="Leave the campaigns' scores as they are.")
@scheduler_option
@add_db_option
def refresh_features(as_of: str | None, no_score: bool) -> None:
    """Publish a day's features and scores, all at once."""
    day = open_store().refresh(as_of, score=not no_score)
    click.echo(f"Published the features as of {day}." if day else "The store is empty, so nothing is published.")
