"""The `demo` command."""

import shlex
from pathlib import Path

import click

from tbstore.cli.output import print_records, print_rows
from tbstore.cli.root import main

TRAINING_COLUMNS = ("campaign", "recipe", "auc", "baseline_auc", "test_conversions")
NEXT_STEPS = """
All of this data is simulated. Open {report} in a browser, then try:

  export TBSTORE_DB={store}
  tbstore status
  tbstore features describe rfm:spend_30d
  tbstore sql "select * from tb.item_stats order by reach desc limit 10"
  tbstore explain {campaign} {user_id}
  tbstore train --recipe paper-frequency --dry-run
  tbstore audience {campaign} --share 0.05 --holdout 0.1 --output audience.csv
  tbstore sql "select * from tb.keyword_profiles limit 10"
  tbstore db stop"""


@main.command("demo")
@click.argument("directory", default="tbstore-demo", type=click.Path(path_type=Path, file_okay=False))
def show_demo(directory: Path) -> None:
    """Load, train and serve simulated data, in a new store in DIRECTORY (default: tbstore-demo)."""
    click.echo("This demo runs on a simulated shop. Buyers in its burst campaigns show a burst of interest first.\n")
    from tbstore.demo import run_demo

    result = run_demo(directory)
    audience = result.audience
    click.echo(f"\n{result.load_summary}\n\nWho is warming to {audience.campaign}, from SQL:")
    print_rows(*result.sql_features, "table")
    click.echo("\nThe first of them, from Feast:")
    print_records([result.online_features], "table")
    click.echo(f"\nRecency, frequency and spend, declared in {directory / 'features.toml'}, from tb_features.rfm:")
    print_rows(*result.declared_features, "table")
    click.echo("\nEach campaign's AUC on later days, which its model had not seen:")
    training_rows = [[getattr(row, column) for column in TRAINING_COLUMNS] for row in result.train_results]
    print_rows(TRAINING_COLUMNS, training_rows, "table")
    click.echo(f"\n{audience}")
    print_rows(*audience.rows, "table")
    click.echo("\nThe share of later ad clicks that keyword profiles matched:")
    print_rows(*result.keyword_evaluation, "table")
    next_steps = NEXT_STEPS.format(
        report=directory / "report.html",
        store=shlex.quote(str(directory.absolute() / "store")),
        campaign=audience.campaign,
        user_id=audience.rows.values[0][0],
    )
    click.echo(next_steps)
