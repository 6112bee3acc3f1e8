"""Commands that read the store."""

import sys
from itertools import chain, islice

import click

from tbstore.cli.output import add_format_option, print_record, print_rows
from tbstore.cli.root import add_db_option, main, open_store
from tbstore.errors import TbstoreError
from tbstore.utils.progress import format_count, log


@main.command("sql")
@click.argument("query")
@add_format_option
@add_db_option
def run_sql(query: str, output_format: str) -> None:
    """Run SQL and print its rows. With - the query is read from standard input.

    The table format buffers all rows. CSV and JSON are streamed, so they can be of any size.
    """
    from tbstore.db.results import stream_rows

    store = open_store()
    query = sys.stdin.read() if query == "-" else query
    with store.open_connection() as connection, stream_rows(connection, query) as (columns, rows):
        first_rows = list(islice(rows, 1))  # Fetch first, so that a failing query prints no header.
        print_rows(columns, chain(first_rows, rows), output_format)
    if columns and not first_rows and store.status()["published_day"] is None:
        log.info("No day is published yet. Views such as tb.features are empty until `tbstore refresh`.")


@main.command("status")
@click.option(
    "--check",
    is_flag=True,
    help="Fail if the features are stale or the last run failed. Warn of days with anomalous volume.",
)
@click.option(
    "--max-age",
    "max_age_days",
    metavar="DAYS",
    default=1,
    show_default=True,
    help="The maximum age of the published day, for --check.",
)
@click.option("--strict", is_flag=True, help="Like --check, but also fail on an anomalous day.")
@add_format_option
@add_db_option
def show_status(check: bool, max_age_days: int, strict: bool, output_format: str) -> None:
    """Show the published day, its age, and what waits for a refresh."""
    store = open_store()
    print_record(store.status(), output_format)
    if check or strict:
        health = store.check(max_age_days)
        for warning in health.warnings:
            log.warning("%s", warning)
        if health.problems or (strict and health.warnings):
            raise TbstoreError(
                "\n".join(health.problems)
                or f"--strict is set, and the check found {format_count(len(health.warnings), 'anomalous day')}."
            )
