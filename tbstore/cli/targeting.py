"""Commands for the catalogue, campaigns, models and audiences."""

from dataclasses import asdict
from typing import Literal

import click

from tbstore.cli.output import add_format_option, print_record, print_records, print_rows
from tbstore.cli.root import Callback, add_db_option, main, open_store
from tbstore.targeting.options import EXPERIMENTS, RECIPES, SplitMethod, TrainResult, compute_weighted_auc
from tbstore.utils.progress import format_count, log

# The fields of a TrainResult that only the CSV and JSON formats print.
DETAIL_FIELDS = ("problem", "caveat", "active_test_conversions")


def _connect_to_scheduler(ctx: click.Context, _: click.Parameter, address: str | None) -> None:
    if address is not None:
        from tbstore.learning.parallel import use_dask_cluster

        ctx.with_resource(use_dask_cluster(address))


scheduler_option = click.option(
    "--scheduler",
    metavar="ADDRESS",
    expose_value=False,
    callback=_connect_to_scheduler,
    help="Run the tasks on this Dask scheduler's workers.",
)
split_option = click.option(
    "--split", type=click.Choice(["time", "users"]), default="time", help="Test on later days, or on 34% of users."
)
seed_option = click.option("--seed", type=click.IntRange(0, 2**31), default=0, help="For sampling and splitting.")


@main.group("items")
@add_db_option
def manage_items() -> None:
    """Manage the catalogue of names and categories."""


@manage_items.command("load")
@click.argument("file")
@click.option("--item", metavar="COL", help="The item's id, or a tree node's.")
@click.option("--name", metavar="COL", help="Its name.")
@click.option("--category", "categories", metavar="COL", multiple=True, help="A category level, top first. Repeat it.")
@click.option("--separator", default=">", show_default=True, help="The separator of levels within one column.")
@click.option("--parent", metavar="COL", help="The parent's id, which makes the file a tree.")
@click.option("--replace", is_flag=True, help="Delete the items, or the tree, loaded before.")
@click.option("--encoding", metavar="NAME", help="Such as cp1251. Default: UTF-8, UTF-16, cp1252.")
@add_db_option
def load_items(
    file: str,
    item: str | None,
    name: str | None,
    categories: tuple[str, ...],
    separator: str,
    parent: str | None,
    replace: bool,
    encoding: str | None,
) -> None:
    """Load item names and category levels, or a category tree."""
    summary = open_store().load_items(
        file,
        item=item,
        name=name,
        categories=categories,
        separator=separator,
        parent=parent,
        replace=replace,
        encoding=encoding,
    )
    click.echo(
        f"The catalogue has {format_count(summary.items, 'item')}, {summary.items_with_events:,} of them with events, "
        f"and {summary.categories:,} categories. Run `tbstore refresh` to publish their features."
    )


@main.group("campaign")
@add_db_option
def manage_campaigns() -> None:
    """Define what to predict."""


def _add_campaign_options(command: Callback) -> Callback:
    options = [
        click.option("--event-type", metavar="TYPE", help="The event that is a conversion."),
        click.option(
            "--window", "window_days", metavar="DAYS", default=7, show_default=True, help="Days to look ahead."
        ),
        click.option("--exposure", "exposure_type", metavar="TYPE", help="Learn only from users who had this event."),
        click.option("--exposure-item", "exposure_items", metavar="ITEM", multiple=True, help="Default: any item."),
        click.option("--replace", is_flag=True, help="Redefine a campaign that exists."),
        add_db_option,
    ]
    for option in reversed(options):
        command = option(command)
    return command


@manage_campaigns.command("add")
@click.argument("name")
@click.argument("extra_items", nargs=-1, metavar="")
@click.option("--item", "items", metavar="ITEM ...", multiple=True, help="The items that convert. Default: any item.")
@click.option("--category", metavar="PATH", help="The category whose items convert.")
@_add_campaign_options
def add_campaign(
    name: str,
    extra_items: tuple[str, ...],
    items: tuple[str, ...],
    category: str | None,
    event_type: str | None,
    window_days: int,
    exposure_type: str | None,
    exposure_items: tuple[str, ...],
    replace: bool,
) -> None:
    """Add one campaign."""
    if extra_items and not items:
        raise click.UsageError(f"Got the extra argument {extra_items[0]!r}. Items follow --item.")
    campaign = open_store().add_campaign(
        name,
        event_type=event_type or "",
        items=items + extra_items,
        category=category,
        window_days=window_days,
        exposure_type=exposure_type,
        exposure_items=exposure_items,
        replace=replace,
    )
    click.echo(f"Added {campaign.name}.")


@manage_campaigns.command("add-many")
@click.option(
    "--file", metavar="FILE", help="Columns: name, and event_type, item, category, window, exposure, exposure_item."
)
@click.option(
    "--top-items", metavar="N", type=click.IntRange(1), help="One for each of the N items with most converters."
)
@click.option("--category", metavar="PATH", help="One for each item of a category, or for its top items.")
@click.option("--level", metavar="N", type=click.IntRange(1), help="One for each category of this level; 1 is the top.")
@_add_campaign_options
def add_campaigns(
    file: str | None,
    top_items: int | None,
    category: str | None,
    level: int | None,
    event_type: str | None,
    window_days: int,
    exposure_type: str | None,
    exposure_items: tuple[str, ...],
    replace: bool,
) -> None:
    """Add campaigns in bulk, in one transaction."""
    campaigns = open_store().add_campaigns(
        file=file,
        top_items=top_items,
        category=category,
        level=level,
        event_type=event_type,
        window_days=window_days,
        exposure_type=exposure_type,
        exposure_items=exposure_items,
        replace=replace,
    )
    click.echo(f"Added {format_count(len(campaigns), 'campaign')}.")


@manage_campaigns.command("list")
@add_format_option
@add_db_option
def list_campaigns(output_format: str) -> None:
    """Show the campaigns and their models."""
    print_rows(*open_store().fetch_rows("SELECT * FROM tb.campaigns ORDER BY campaign"), output_format)


@manage_campaigns.command("remove")
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
@add_db_option
def remove_campaigns(names: tuple[str, ...]) -> None:
    """Remove campaigns. Their models and saved audiences are kept."""
    open_store().remove_campaigns(names)
    click.echo(f"Removed {format_count(len(set(names)), 'campaign')}.")


@main.command("train")
@click.argument("names", metavar="[NAME]...", nargs=-1)
@click.option("--recipe", type=click.Choice(RECIPES), default="auto", help="Default: the best on validation days.")
@click.option(
    "--views", metavar="A,B,...", help="The declared views to use as inputs, or none. Default: all but real-time ones."
)
@click.option("--techniques", metavar="A,B,...", help="For the paper's recipe, such as frequency,recency,rel_long.")
@click.option("--normalise/--no-normalise", default=None, help="For the paper's recipe: L2-normalize each user.")
@click.option("--top-k", type=int, help="For the paper's recipe: columns that each campaign adds. Default: 100.")
@split_option
@seed_option
@click.option("--dry-run", is_flag=True, help="Evaluate, but do not replace the active models.")
@click.option("--shuffle-labels", is_flag=True, help="A dry run on shuffled labels: every AUC should be near 0.5.")
@scheduler_option
@add_format_option
@add_db_option
def train_campaigns(
    names: tuple[str, ...],
    recipe: str,
    views: str | None,
    techniques: str | None,
    normalise: bool | None,
    top_k: int | None,
    split: SplitMethod,
    seed: int,
    dry_run: bool,
    shuffle_labels: bool,
    output_format: str,
) -> None:
    """Train every campaign, or the named ones, and score all users."""
    results = open_store().train(
        names,
        recipe=recipe,
        views=views,
        techniques=techniques,
        normalise=normalise,
        top_k=top_k,
        split=split,
        seed=seed,
        dry_run=dry_run,
        shuffle_labels=shuffle_labels,
    )
    _print_train_results(results, split, output_format)


def _print_train_results(results: list[TrainResult], split: SplitMethod, output_format: str) -> None:
    for result in results:
        if result.problem:
            log.warning("%s was not trained: %s.", result.campaign, result.problem)
        if result.caveat:
            log.warning("%s was trained, but %s.", result.campaign, result.caveat)
    if all(result.problem for result in results):
        raise click.ClickException("No campaign could be trained.")
    hidden_fields = DETAIL_FIELDS if output_format == "table" else ()
    records = [{name: value for name, value in asdict(r).items() if name not in hidden_fields} for r in results]
    print_records(records, output_format)
    auc = compute_weighted_auc(results)
    if auc is not None:
        test_set = "later days" if split == "time" else "other users"
        baseline_auc = compute_weighted_auc(results, "baseline_auc")
        log.info("Weighted AUC on %s: %.3f. Recency and frequency alone give %.3f.", test_set, auc, baseline_auc)


@main.command("score")
@scheduler_option
@add_db_option
def score_campaigns() -> None:
    """Update the scores to the published day, as after `CALL tb.refresh()`."""
    click.echo(f"Scored {format_count(open_store().score(), 'campaign')}.")


@main.command("audience")
@click.argument("name")
@click.option("--top", metavar="N", type=int, help="The top N users.")
@click.option("--share", type=float, help="The top share of users, such as 0.05.")
@click.option("--threshold", type=float, help="Users at or over this probability, or expected value.")
@click.option("--all", "all_users", is_flag=True, help="All known users.")
@click.option("--by", type=click.Choice(["probability", "value"]), default="probability", help="What to rank by.")
@click.option(
    "--exclude-recent", metavar="DAYS", type=int, help="Exclude users who converted in these last days, or since."
)
@click.option("--where", metavar="CONDITION", help="Restrict to users whose current attributes meet it.")
@click.option("--users", metavar="SQL", help="Restrict to the user_id values of a query, and add its other columns.")
@click.option("--holdout", metavar="SHARE", default=0.0, help="Hold out this share of the users as a control group.")
@click.option("--output", "-o", metavar="FILE", help="Write a .csv or .parquet file instead of printing.")
@add_format_option
@add_db_option
def create_audience(
    name: str,
    top: int | None,
    share: float | None,
    threshold: float | None,
    all_users: bool,
    by: Literal["probability", "value"],
    exclude_recent: int | None,
    where: str | None,
    users: str | None,
    holdout: float,
    output: str | None,
    output_format: str,
) -> None:
    """Select, save and print a campaign's audience."""
    from tbstore.targeting.audiences.audience import parse_export_format

    size_option_count = all_users + sum(size is not None for size in (top, share, threshold))
    if size_option_count != 1:
        raise click.UsageError(f"Pass exactly one of --top, --share, --threshold and --all; got {size_option_count}.")
    if output is not None:
        parse_export_format(output)  # Reject the path before an audience is saved.
    audience = open_store().audience(
        name,
        top=top,
        share=share,
        threshold=threshold,
        by=by,
        exclude_recent=exclude_recent,
        users=users,
        holdout=holdout,
        where=where,
    )
    if output is None:
        print_rows(*audience.rows, output_format)
    else:
        audience.export(output)
    log.info("%s", audience)


@main.command("remove-audience")
@click.argument("audience_id", metavar="AUDIENCE", type=int)
@add_db_option
def remove_audience(audience_id: int) -> None:
    """Delete a saved audience."""
    open_store().remove_audience(audience_id)
    click.echo(f"Removed audience {audience_id}.")


@main.command("lift")
@click.argument("audience_id", metavar="AUDIENCE", type=int)
@click.option("--from", "start", metavar="DAY", help="When the campaign began. Default: the audience's day.")
@click.option("--days", type=int, help="Default: the campaign's window.")
@add_format_option
@add_db_option
def measure_lift(audience_id: int, start: str | None, days: int | None, output_format: str) -> None:
    """Compare conversions in a saved audience and its holdout."""
    print_record(asdict(open_store().lift(audience_id, start=start, days=days)), output_format)


@main.command("explain", context_settings={"ignore_unknown_options": True})  # A user id may start with a hyphen.
@click.argument("name")
@click.argument("user")
@click.option("--top", type=click.IntRange(1), default=10, show_default=True, help="How many inputs to list.")
@add_format_option
@add_db_option
def explain_score(name: str, user: str, top: int, output_format: str) -> None:
    """List the inputs that contribute most to a user's score in a campaign."""
    explanation = open_store().explain(name, user, top=top)
    print_rows(*explanation.to_table(), output_format)
    log.info("The score as of %s is %.4g. The effects add up to its log-odds.", explanation.as_of, explanation.score)


@main.command("study")
@click.argument("names", metavar="[NAME]...", nargs=-1)
@click.option("--experiment", "experiments", type=click.Choice(EXPERIMENTS), multiple=True, help="Default: all.")
@split_option
@seed_option
@scheduler_option
@add_format_option
@add_db_option
def run_study(
    names: tuple[str, ...], experiments: tuple[str, ...], split: SplitMethod, seed: int, output_format: str
) -> None:
    """Run the temporal-features paper's experiments on this store."""
    findings = open_store().study(names, experiments=experiments, split=split, seed=seed)
    print_records(list(map(asdict, findings)), output_format)


@main.command("report")
@click.argument("file", default="report.html")
@click.option("--title", default="Audience report", help="The page's heading.")
@add_db_option
def write_report(file: str, title: str) -> None:
    """Write the models' results, and the last study's, as one HTML file."""
    click.echo(f"Wrote {open_store().report(file, title=title)}.")
