"""Commands that declare, list and describe features."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from tbstore.cli.output import add_format_option, print_record, print_records
from tbstore.cli.root import add_db_option, main, open_store
from tbstore.operations.feature_catalogue import entries

if TYPE_CHECKING:
    from tbstore.features.declared.changes import ViewChange


def _print_changes(changes: list[ViewChange], output_format: str) -> None:
    if output_format != "table":
        print_records([asdict(change) for change in changes], output_format)
        return
    for change in changes:
        click.echo(change)


@main.command("apply")
@click.argument("file")
@click.option("--dry-run", is_flag=True, help="Show what would change, and change nothing.")
@click.option("--force", is_flag=True, help="Accept an event type with no events, or a change to a column in use.")
@add_format_option
@add_db_option
def apply_definitions(file: str, dry_run: bool, force: bool, output_format: str) -> None:
    """Create or change the feature views that a TOML file declares.

    \b
        [views.spending.features]
        spend = { event_type = "purchase", function = "sum", column = "value", windows = ["30d"] }

    Each is then in SQL as tb_features.NAME and tb_features.NAME_at(day), for all stored history. A view that FILE
    declared before and no longer has is dropped.
    """
    _print_changes(open_store().apply_definitions(file, dry_run=dry_run, force=force), output_format)
    if dry_run:
        click.echo("This was a dry run, so nothing was changed.", err=True)


@main.group("features")
@add_db_option
def features() -> None:
    """List, describe and drop features."""


def _format_row(summary: entries.FeatureSummary) -> dict[str, Any]:
    quantiles = [entries.format_number(getattr(summary, name)) for name in entries.NUMBER_FIELDS if name != "mean"]
    distribution = entries.format_top_values(summary, max_count=2) or " / ".join(filter(None, quantiles))
    return {
        "view": summary.view,
        "feature": summary.column,
        "version": summary.version,
        "nulls": entries.format_share(summary.null_share),
        "min / quartiles / max, or top values": distribution,
        "definition": entries.format_definition(summary.definition),
        "users": summary.users,
    }


def _print_details(summary: entries.FeatureSummary) -> None:
    record = {name: value for name, value in asdict(summary).items() if value not in (None, "", {})}
    record["definition"] = entries.format_definition(summary.definition)
    if summary.top_values:
        record["top_values"] = entries.format_top_values(summary)
    if summary.sample_share == 1:
        del record["sample_share"]
    del record["earlier_versions"]
    for earlier in summary.earlier_versions:
        period = f"{earlier.applied_at:%Y-%m-%d %H:%M} to {earlier.retired_at:%Y-%m-%d %H:%M}"
        label = f"version {earlier.version}"
        column = f"{earlier.column} = {entries.format_definition(earlier.definition)}"
        record[label] = f"{record.get(label, period)}; {column}"
    print_record(record, "table")


def _print_sample_note(summaries: list[entries.FeatureSummary]) -> None:
    if note := entries.format_sample_note(summaries):
        click.echo(note, err=True)


@features.command("list")
@add_format_option
@add_db_option
def list_features(output_format: str) -> None:
    """List the declared features, the user attributes and the built-in features.

    Each has its definition, version, users, null share and distribution on the published day.
    """
    summaries = open_store().list_features()
    if output_format == "table":
        print_records(list(map(_format_row, summaries)), output_format)
    else:
        print_records(list(map(asdict, summaries)), output_format)
    _print_sample_note(summaries)


@features.command("describe")
@click.argument("name")
@add_format_option
@add_db_option
def describe_features(name: str, output_format: str) -> None:
    """Show a view or a feature in full, with its earlier versions.

    NAME is a view, VIEW:COLUMN or VIEW.COLUMN, or a column or feature that only one view has.
    """
    summaries = open_store().describe_features(name)
    if output_format == "table":
        for index, summary in enumerate(summaries):
            if index:
                click.echo()
            _print_details(summary)
    else:
        print_records(list(map(asdict, summaries)), output_format)
    _print_sample_note(summaries)


@features.command("drop")
@click.argument("views", metavar="VIEW...", nargs=-1, required=True)
@click.option("--force", is_flag=True, help="Drop a view although a model reads it.")
@add_format_option
@add_db_option
def drop_views(views: tuple[str, ...], force: bool, output_format: str) -> None:
    """Drop declared views."""
    _print_changes(open_store().drop_views(views, force=force), output_format)
