"""Writes the command and SQL references from the product itself: python docs/generate.py."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import click

import tbstore
from tbstore.cli import main
from tbstore.store import Store

NOTICE = "`python docs/generate.py` writes this page."
COLUMNS = """
SELECT c.relname, obj_description(c.oid), c.relkind = 'm',
    array_agg(format('| `%s` | %s | %s |', attname, atttypid::regtype, col_description(c.oid, attnum)) ORDER BY attnum)
FROM pg_class AS c JOIN pg_attribute ON attrelid = c.oid AND attnum > 0
WHERE c.relnamespace = 'tb'::regnamespace AND c.relkind IN ('v', 'm') GROUP BY c.oid ORDER BY 1
"""
ROUTINES = """
SELECT proname, prokind = 'p', pg_get_function_arguments(oid), pg_get_function_result(oid), obj_description(oid)
FROM pg_proc WHERE pronamespace = 'tb'::regnamespace ORDER BY 1
"""


def _commands(command: click.Command, name: str, parent: click.Context | None) -> Iterator[str]:
    context = click.Context(command, parent, name, terminal_width=100, **command.context_settings)
    if isinstance(command, click.Group):
        for child_name, child in sorted(command.commands.items()):
            yield from _commands(child, child_name, context)
    else:
        yield f"## {context.command_path}\n\n```text\n{command.get_help(context)}\n```"


def command_reference() -> str:
    return "\n\n".join(["# Commands", NOTICE, *_commands(main, "tbstore", None)]) + "\n"


def sql_reference(store: Store) -> str:
    parts = ["# SQL reference", NOTICE + " In psql, `\\d+` and `\\df+` show the same."]
    for name, is_procedure, arguments, result, description in store.fetch_rows(ROUTINES).values:
        call = f"CALL tb.{name}({arguments})" if is_procedure else f"tb.{name}({arguments})\nRETURNS {result}"
        parts += [f"## tb.{name}()", description, f"```text\n{call}\n```"]
    for name, description, materialized, columns in store.fetch_rows(COLUMNS).values:
        table = "\n".join(["| Column | Type | Meaning |", "|---|---|---|", *columns])
        parts += [f"## tb.{name}", description + " It is materialized." * materialized, table]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        scratch = tbstore.connect(Path(folder) / "store")
        try:
            Path(__file__).with_name("sql-reference.md").write_text(sql_reference(scratch), "utf-8")
        finally:
            scratch.stop()
    Path(__file__).with_name("commands.md").write_text(command_reference(), "utf-8")
