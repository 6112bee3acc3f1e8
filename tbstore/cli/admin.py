"""Commands for settings, the server and Feast."""

from dataclasses import asdict

import click

from tbstore.cli.output import add_format_option, print_record
from tbstore.cli.root import add_db_option, get_db_option, main, open_store


@main.command("init")
@click.option("--timezone", metavar="ZONE", help="Where days begin and end. Fixed by the first load. Default: UTC.")
@click.option("--decay", type=float, help="How much more a day weighs than the day before it. Default: 1.1.")
@click.option("--period-days", type=int, help="The period that interest-change features compare. Default: 28.")
@click.option("--history-days", type=int, help="The length of the feature window. Default: 56.")
@click.option("--keep-days", type=int, help="Retention: `prune` drops older months. Default: 0, which keeps all.")
@add_format_option
@add_db_option
def init_store(
    timezone: str | None,
    decay: float | None,
    period_days: int | None,
    history_days: int | None,
    keep_days: int | None,
    output_format: str,
) -> None:
    """Change the store's settings, and print them all. A store works without this."""
    settings = open_store().init(
        timezone=timezone, decay=decay, period_days=period_days, history_days=history_days, keep_days=keep_days
    )
    print_record(asdict(settings), output_format)


@main.group("db")
@add_db_option
def manage_database() -> None:
    """Manage the database."""


@manage_database.command("url")
@click.option(
    "--tcp",
    "tcp_port",
    metavar="PORT",
    type=int,
    help="Also listen on this loopback port, with a password. 0 turns TCP off.",
)
@add_db_option
def print_url(tcp_port: int | None) -> None:
    """Print the URL for psql and other clients, without any password."""
    click.echo(open_store().get_client_url(tcp_port))


@manage_database.command("stop")
@add_db_option
def stop_server() -> None:
    """Stop the embedded server. The next command starts it again."""
    from tbstore.db.connection import get_embedded_server

    was_running = get_embedded_server(get_db_option()).stop()
    click.echo("Stopped." if was_running else "The server was not running.")


@manage_database.command("upgrade")
@add_db_option
def upgrade_store() -> None:
    """Migrate the store's tables, views and functions to this version of tbstore."""
    from tbstore.db import connection, errors, schema

    with errors.translate_database_errors():
        schema.upgrade_schema(connection.resolve_url(get_db_option()))
    click.echo("The store is up to date.")


@manage_database.command("distribute")
@add_db_option
def distribute_store() -> None:
    """Shard the store by user over the workers of a Citus cluster, in one transaction."""
    open_store().distribute()
    click.echo("The store is distributed.")


@main.group("feast")
@add_db_option
def manage_feast() -> None:
    """Serve the store through Feast."""


@manage_feast.command("init")
@click.argument("directory")
@add_db_option
def init_feast_repo(directory: str) -> None:
    """Write a Feast repo for this store into DIRECTORY, and apply it."""
    click.echo(f"The Feast repo in {open_store().feast_init(directory)} is applied.")


@manage_feast.command("forget")
@click.argument("address")
@add_db_option
def unregister_external_store(address: str) -> None:
    """Stop tracking an external online store that no longer exists. A failed erasure prints its ADDRESS."""
    open_store().unregister_external_store(address)
    click.echo(f"Erasures no longer reach {address}.")
