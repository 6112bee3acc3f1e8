"""Commands for user attributes."""

from dataclasses import asdict
from typing import Any

import click

from tbstore.cli.output import add_format_option, print_record
from tbstore.cli.root import add_db_option, main, open_store
from tbstore.utils.progress import format_count


@main.group("users")
@add_db_option
def manage_users() -> None:
    """Manage user attributes, such as country, tier and consent."""


@manage_users.command("load")
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option("--user", metavar="COL", help="The user's id.")
@click.option("--valid-from", metavar="COL", help="The day or time from which a row is valid. Default: the load's.")
@click.option("--attribute", "attributes", metavar="[NAME=]COL", multiple=True, help="Load only these. Repeatable.")
@click.option("--type", "types", metavar="NAME=TYPE", multiple=True, help="text, float8, boolean or date. Repeatable.")
@click.option("--date-order", type=click.Choice(["dmy", "mdy", "ymd"]), help="How to read a date such as 01/02/24.")
@click.option("--decimal", type=click.Choice(["point", "comma"]), help="How to read a number such as 1,500.")
@click.option("--encoding", metavar="NAME", help="Such as cp1251. Default: UTF-8, UTF-16, cp1252.")
@click.option("--sheet", metavar="NAME", help="The sheet of a workbook.")
@add_format_option
@add_db_option
def load_users(files: tuple[str, ...], output_format: str, **options: Any) -> None:
    """Load user attributes, and keep their history.

    Each column other than the user and --valid-from is an attribute. An empty cell removes the user's value.
    """
    summary = open_store().load_users(files, **options)
    if output_format == "table":
        click.echo(summary)
    else:
        print_record(asdict(summary), output_format)


@manage_users.command("unload")
@click.argument("load_id", metavar="LOAD", type=int)
@add_db_option
def unload_users(load_id: int) -> None:
    """Undo one load of attributes.

    LOAD is the number that the load printed; tb.user_attribute_loads lists them.
    """
    changed_count = open_store().unload_users(load_id)
    click.echo(f"Undid attribute load {load_id}, which changed {format_count(changed_count, 'user')}.")


@manage_users.command("drop")
@click.argument("name", metavar="ATTRIBUTE")
@add_db_option
def drop_user_attribute(name: str) -> None:
    """Delete an attribute, with all its history."""
    open_store().drop_user_attribute(name)
    click.echo(f"Dropped {name}.")
