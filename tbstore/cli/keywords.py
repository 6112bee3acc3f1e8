"""Commands for keyword profiles."""

from collections.abc import Callable
from dataclasses import asdict

import click

from tbstore.cli.output import add_format_option, print_record, print_records, print_rows
from tbstore.cli.root import Callback, add_db_option, main, open_store
from tbstore.keywords.defaults import (
    CUTOFFS,
    EVALUATION_CACHE_SIZES,
    EVALUATION_INCREMENT,
    EVALUATION_SIZES,
    EVALUATION_USER_COUNT,
    KEYS_VARIABLE,
    LEARNERS,
    PROFILE_SIZE,
)
from tbstore.utils.progress import format_count, log

EVALUATION_TABLE_COLUMNS = (
    "method",
    "learner",
    "cache_size",
    "matched_share",
    "of_server_side",
    "margin",
    "p_value",
    "revenue_gain",
)

min_lift_option = click.option(
    "--min-lift", type=float, help="Leave out keywords last seen at a time whose lift in tb.keyword_lift is lower."
)


def add_event_options(command: Callback) -> Callback:
    for role, help_text in (
        ("conversion", "Optional: conversions, for the lift curve. '' unsets it."),
        ("impression", "Optional: ad impressions. '' unsets it."),
        ("click", "Ad clicks. It can be the same as the searches."),
        ("search", "Searches. Their items are the keywords."),
    ):
        command = click.option(f"--{role}-event", metavar="TYPE", help=help_text)(command)
    return command


def add_column_option(role: str) -> Callable[[Callback], Callback]:
    return click.option(f"--{role}", metavar="COL", help=f"Default: the column named {role}.")


@main.group("keywords")
@add_db_option
def manage_keywords() -> None:
    """Choose each user's keywords for bid increments, on the server or in a cookie."""


@manage_keywords.command("events")
@add_event_options
@add_format_option
@add_db_option
def set_event_types(
    search_event: str | None,
    click_event: str | None,
    impression_event: str | None,
    conversion_event: str | None,
    output_format: str,
) -> None:
    """Name the event types that carry keywords, and publish their statistics. `train` does this too."""
    event_types = open_store().set_keyword_events(search_event, click_event, impression_event, conversion_event)
    print_record(asdict(event_types), output_format)


@manage_keywords.command("load-vocabulary")
@click.argument("file")
@add_column_option("keyword")
@add_db_option
def load_vocabulary(file: str, keyword: str | None) -> None:
    """Replace the list of keywords that are known beside those of the events, the graph and the ads."""
    keyword_count = open_store().load_keywords(file, keyword=keyword)
    click.echo(f"Loaded {format_count(keyword_count, 'keyword')}.")


@manage_keywords.command("load-graph")
@click.argument("file")
@add_column_option("context")
@add_column_option("keyword")
@add_db_option
def load_graph(file: str, context: str | None, keyword: str | None) -> None:
    """Replace the graph. A row says that ads on the keyword match searches for the context."""
    edge_count = open_store().load_keyword_graph(file, context=context, keyword=keyword)
    click.echo(f"Loaded {format_count(edge_count, 'edge')}.")


@manage_keywords.command("load-ads")
@click.argument("file")
@add_column_option("ad")
@add_column_option("keyword")
@add_column_option("increment")
@add_db_option
def load_ads(file: str, ad: str | None, keyword: str | None, increment: str | None) -> None:
    """Replace the ads. A row is an ad, a keyword that it bids on, and its increment, which can be negative."""
    bid_count = open_store().load_ads(file, ad=ad, keyword=keyword, increment=increment)
    click.echo(f"Loaded {format_count(bid_count, 'bid')}.")


@manage_keywords.command("build-graph")
@click.option("--searches/--no-searches", default=True, help="Also link keywords that people search for together.")
@click.option("--as-of", metavar="DAY", help="Use only searches before this day.")
@add_db_option
def build_graph(searches: bool, as_of: str | None) -> None:
    """Replace the graph with one from the keywords' words and from the log."""
    edge_count = open_store().build_keyword_graph(searches=searches, as_of=as_of)
    click.echo(f"Built {format_count(edge_count, 'edge')}.")


@manage_keywords.command("match")
@click.argument("queries", nargs=-1)
@click.option("--file", help="Print this table, with a keyword for each row's query.")
@click.option("--query", "query_column", metavar="COL", default="query", help="The file's column of queries.")
@add_format_option
@add_db_option
def match_queries(queries: tuple[str, ...], file: str | None, query_column: str, output_format: str) -> None:
    """Map raw queries to their best keywords."""
    if bool(queries) == bool(file):
        raise click.UsageError("Exactly one of QUERIES and --file is required.")
    store = open_store()
    if not file:
        print_rows(["query", "keyword"], zip(queries, store.match_keywords(queries), strict=True), output_format)
        return
    from tbstore.events.readers.tables import read_table
    from tbstore.keywords.inventory.loading import find_column

    table = read_table(file)
    keywords = store.match_keywords(table[find_column(table, file, "query", query_column)].fillna(""))
    rows = ((*row, keyword) for row, keyword in zip(table.itertuples(index=False), keywords, strict=True))
    print_rows([*table.columns, "keyword"], rows, output_format)


@manage_keywords.command("train")
@add_event_options
@click.option("--learner", type=click.Choice(LEARNERS), default=LEARNERS[0], show_default=True)
@click.option(
    "--horizon", type=int, metavar="DAYS", help="How far ahead to predict. Default: 7, or less in a short log."
)
@click.option("--cutoffs", default=CUTOFFS, show_default=True, help="Earlier days on which to simulate profiles.")
@add_format_option
@add_db_option
def train_model(
    search_event: str | None,
    click_event: str | None,
    impression_event: str | None,
    conversion_event: str | None,
    learner: str,
    horizon: int | None,
    cutoffs: int,
    output_format: str,
) -> None:
    """Learn which of a user's keywords will get ad clicks. The event types are remembered."""
    summary = open_store().train_keywords(
        search_event, click_event, impression_event, conversion_event, learner=learner, horizon=horizon, cutoffs=cutoffs
    )
    print_record(summary, output_format)


@manage_keywords.command("build")
@click.option("--size", type=int, help=f"Keywords in a profile. Default: {PROFILE_SIZE}.")
@click.option("--max-bytes", type=int, help="Instead of --size: their bytes in UTF-8, with one more for each.")
@min_lift_option
@add_format_option
@add_db_option
def build_profiles(size: int | None, max_bytes: int | None, min_lift: float | None, output_format: str) -> None:
    """Fill tb.keyword_profiles for the published day. With no options, it takes those of the last build."""
    print_record(open_store().build_keyword_profiles(size, max_bytes=max_bytes, min_lift=min_lift), output_format)


@manage_keywords.command("evaluate")
@click.option("--days", type=int, help="Days in a held-out period. Default: 7, or less in a short log.")
@click.option("--periods", default=1, help="Held-out periods, at the end of the log. Default: 1.")
@click.option("--size", "sizes", type=int, multiple=True, help="Can be repeated. Default: 5, 10, 20 and 40.")
@click.option("--cache", "caches", type=int, multiple=True, help="Default: 0, 10, 25, 50 and 100, and a full cookie.")
@click.option("--learner", "learners", type=click.Choice(LEARNERS), multiple=True, help="Default: all.")
@click.option("--users", default=EVALUATION_USER_COUNT, help="Maximum users to replay. Default: 2,000.")
@click.option(
    "--increment", default=EVALUATION_INCREMENT, help="As a share of the bid, for the revenue gain. Default: 0.25."
)
@add_format_option
@add_db_option
def evaluate_profiles(
    days: int | None,
    periods: int,
    sizes: tuple[int, ...],
    caches: tuple[int, ...],
    learners: tuple[str, ...],
    users: int,
    increment: float,
    output_format: str,
) -> None:
    """Replay held-out days, and report the share of their clicks that each kind of profile matches.

    The table shows the main rows. CSV, JSON and tb.keyword_evaluation have all, and `tbstore report` draws them.
    """
    rows = open_store().evaluate_keywords(
        days=days,
        periods=periods,
        sizes=sizes or EVALUATION_SIZES,
        caches=caches or EVALUATION_CACHE_SIZES,
        learners=learners or LEARNERS,
        users=users,
        increment=increment,
    )
    if output_format == "table":
        rows = [row for row in rows if row["headline"]]
        log.info(
            "Profiles of %(profile_size)s keywords, against %(clicks)s clicks by %(users)s users "
            "from %(first_day)s to %(last_day)s.",
            rows[0],
        )
        rows = [{column: row[column] for column in EVALUATION_TABLE_COLUMNS} for row in rows]
    print_records(rows, output_format)


@manage_keywords.command("new-key")
def print_new_key() -> None:
    """Print a new secret key for cookies."""
    from tbstore.keywords.cookie.encryption import generate_key

    click.echo(generate_key())


@manage_keywords.command(
    "serve", epilog=f"{KEYS_VARIABLE} holds the secret keys, separated by commas. The first one encrypts."
)
@click.option("--host", default="127.0.0.1", show_default=True, help="Any but a loopback address needs --origin.")
@click.option("--port", type=click.IntRange(0, 65535), default=8077, show_default=True, help="0 picks a free one.")
@click.option("--origin", metavar="URL", help="Where browsers reach the service, such as https://shop.example.")
@click.option("--size", default=PROFILE_SIZE, show_default=True, help="Keywords in a profile.")
@click.option("--cache", "cache_size", type=int, help="Further keywords to keep. Default: all that fit.")
@min_lift_option
@add_db_option
def serve_profiles(
    host: str, port: int, origin: str | None, size: int, cache_size: int | None, min_lift: float | None
) -> None:
    """Update profile cookies over HTTP, and show people their own. The server keeps nothing about them."""
    from tbstore.keywords.service.server import run_server

    run_server(open_store().database, host, port, origin, size=size, cache_size=cache_size, min_lift=min_lift)
