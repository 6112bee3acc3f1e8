"""Commands for the scheduled pipeline, verification, privacy, retention and roles."""

import json
import re
import sys
from datetime import timedelta
from pathlib import Path
from typing import Literal

import click

import tbstore
from tbstore.cli.root import Callback, add_db_option, get_db_option, main, open_store
from tbstore.cli.targeting import scheduler_option
from tbstore.errors import TbstoreError
from tbstore.utils.progress import format_count, log

MAX_PRINTED_DIFFERENCES = 20


@main.command("run")
@click.argument("config_path", metavar="[CONFIG]", type=click.Path(path_type=Path), default="tbstore.toml")
@click.option("--daily", is_flag=True, help="Keep running, and repeat each day at the config's daily_at.")
@click.option(
    "--every",
    "interval_minutes",
    metavar="MINUTES",
    type=click.FloatRange(0, min_open=True),
    help="Keep running, and repeat at this interval.",
)
@click.option("--backfill-from", metavar="DAY", help="Read table and query sources again from this day.")
@scheduler_option
@add_db_option
def run_pipeline(config_path: Path, daily: bool, interval_minutes: float | None, backfill_from: str | None) -> None:
    """Run the daily pipeline: load new events, refresh, rescore, retrain when due, and prune.

    It is idempotent, and a concurrent run does nothing. tb.runs lists the runs. CONFIG defaults to tbstore.toml,
    and may be as short as:

    \b
        [sources.web]
        files = "exports/*.csv"
    """
    from tbstore.operations.config import read_config
    from tbstore.operations.timer import run_on_schedule

    config = read_config(config_path)
    store = tbstore.connect(get_db_option() or config.store_location)

    def run_once() -> None:
        record = store.run(config_path, backfill_from=backfill_from)
        if record is None:
            click.echo("Another run is under way, so this one did nothing.")
        else:
            events = format_count(record["events"], "new event")
            click.echo(f"Run {record['run_id']}: {events}, and the features are as of {record['published_day']}.")

    def try_run() -> bool:
        try:
            run_once()
        except (TbstoreError, OSError) as error:
            log.error("%s", error)
            return False
        return True

    if daily or interval_minutes:
        timezone = config.settings.timezone or store.status()["timezone"]
        interval = timedelta(minutes=interval_minutes) if interval_minutes else None
        run_on_schedule(try_run, config.daily_at, timezone, interval)
    else:
        run_once()


@main.command("verify")
@click.option(
    "--users", "user_count", type=click.IntRange(1), default=100, show_default=True, help="How many users to sample."
)
@click.option("--repo", type=click.Path(exists=True), help="Read online values through this Feast repo's store.")
@add_db_option
def verify_features(user_count: int, repo: str | None) -> None:
    """Compare sampled users' features online, offline, and recomputed from the daily counts."""
    result = open_store().verify(user_count, repo=repo)
    sample = f"{format_count(result.values, 'value')} of {format_count(result.users, 'user')} as of {result.day}"
    if result.differences:
        lines = [f"{format_count(len(result.differences), 'difference')} in {sample}:"]
        lines += result.differences[:MAX_PRINTED_DIFFERENCES]
        if result.refresh_due:
            lines.append("Data or settings have changed since the last refresh. Run `tbstore refresh`.")
        raise TbstoreError("\n".join(lines))
    click.echo(f"Online, offline and rebuilt features agree: {sample}.")


class _UserIdCommand(click.Command):
    """Accepts a negative id, such as -8845298781299428018, as an argument and not as an option."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # A leading space hides the hyphen from click, and id normalization strips it again.
        return super().parse_args(ctx, [f" {arg}" if re.match(r"-\d", arg) else arg for arg in args])


def _add_user_id_parameters(command: Callback) -> Callback:
    decorators = [
        click.argument("users", metavar="USER...", nargs=-1),
        click.option("--file", metavar="FILE", help="More user ids: one per line, or a table in any format of `load`."),
        click.option("--user", "user_column", metavar="COLUMN", help="The column of --file that has the ids."),
        click.option("--columns", metavar="NAMES", help="Comma-separated column names, for a --file with no header."),
        click.option("--encoding", help="The encoding of --file, if it is not detected."),
        add_db_option,
    ]
    for decorator in reversed(decorators):
        command = decorator(command)
    return command


def _collect_user_ids(users: tuple[str, ...], file: str | None, **list_options: str | None) -> list[str]:
    from tbstore.operations.user_lists import read_user_list

    user_ids = list(users)
    if file is not None:
        with open_store().database.open_connection() as connection:
            user_ids += read_user_list(connection, file, **list_options)
    elif any(list_options.values()):
        raise click.UsageError("--user, --columns and --encoding describe a --file. Pass ids as arguments.")
    if not user_ids:
        raise click.UsageError("Pass at least one USER, or a --file that lists one.")
    return user_ids


def _report_erasure(user_ids: list[str], erased_count: int) -> None:
    from tbstore.operations.privacy import parse_user_ids

    click.echo(f"Erased {format_count(erased_count, 'user')}. No load or push will bring them back.")
    unknown_count = len(parse_user_ids(user_ids)) - erased_count
    if unknown_count:
        unknown_ids = format_count(unknown_count, "id")
        log.warning("The store had no events for %s. Later ones will be left out too.", unknown_ids)


@main.command("erase", cls=_UserIdCommand)
@_add_user_id_parameters
def erase_users(users: tuple[str, ...], file: str | None, **list_options: str | None) -> None:
    """Permanently delete users from every table and online store."""
    user_ids = _collect_user_ids(users, file, **list_options)
    _report_erasure(user_ids, open_store().erase(user_ids))


@main.command("opt-out", cls=_UserIdCommand)
@_add_user_id_parameters
def opt_out_users(users: tuple[str, ...], file: str | None, **list_options: str | None) -> None:
    """Erase users who refuse tracking, and skip their future events."""
    user_ids = _collect_user_ids(users, file, **list_options)
    _report_erasure(user_ids, open_store().opt_out(user_ids))


@main.command("export-erasures")
@click.argument("path", metavar="FILE", type=click.Path(dir_okay=False, path_type=Path))
@add_db_option
def export_erasures(path: Path) -> None:
    """Write the list of erased users to FILE, as salted hashes with no ids. Keep it apart from the backups."""
    user_count = open_store().export_erasures(path)
    click.echo(f"Wrote {format_count(user_count, 'erased user')} to {path}.")


@main.command("apply-erasures")
@click.argument("path", metavar="FILE", type=click.Path(dir_okay=False, path_type=Path))
@add_db_option
def apply_erasures(path: Path) -> None:
    """Erase the users in a FILE from `export-erasures`. Run it after restoring a backup."""
    user_count = open_store().apply_erasures(path)
    click.echo(f"Erased {format_count(user_count, 'user')}. The store had already erased any others in the list.")


@main.command("export-user", cls=_UserIdCommand)
@click.argument("user")
@add_db_option
def export_user(user: str) -> None:
    """Print all that is stored about a user, as JSON."""
    json.dump(open_store().export_user(user), sys.stdout, indent=2, ensure_ascii=False)
    print()


@main.command("prune")
@add_db_option
def prune_history() -> None:
    """Drop the months that retention no longer covers. `init --keep-days` enables retention."""
    store = open_store()
    kept_from = store.prune()
    if store.status()["keep_days"] is None:
        click.echo("Retention is off. Turn it on with: tbstore init --keep-days DAYS")
    else:
        click.echo(f"The days from {kept_from} are kept." if kept_from else "No month is old enough to drop.")


@main.command("grant")
@click.argument("role")
@click.option(
    "--as",
    "kind",
    type=click.Choice(["analyst", "server", "loader", "none"]),
    required=True,
    help="The set of privileges. `none` revokes them.",
)
@add_db_option
def grant_role(role: str, kind: Literal["analyst", "server", "loader", "none"]) -> None:
    """Give a Postgres role the privileges of an analyst, a Feast server or a loader."""
    open_store().grant(role, kind)
    click.echo(f"{role} now has " + ("no rights in the store." if kind == "none" else f"the {kind}'s rights."))
