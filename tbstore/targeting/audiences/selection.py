"""Selects an audience from the published scores, and saves or removes it."""

import math
from dataclasses import asdict
from datetime import date, timedelta
from typing import Any, NamedTuple

from tbstore.db.connection import Connection, Transaction, acquire_write_lock, begin_transaction, fetch_scalar
from tbstore.db.queries.settings import read_settings
from tbstore.db.queries.targeting import audiences as audience_queries
from tbstore.db.queries.targeting.scores import read_score_version
from tbstore.db.results import QueryResult, get_type_name
from tbstore.errors import TbstoreError, TrainingError
from tbstore.events.watermarks import read_watermark
from tbstore.features.refresh import require_published_day
from tbstore.targeting.audiences.audience import Audience
from tbstore.targeting.audiences.conditions import compile_attribute_condition
from tbstore.targeting.campaigns.definition import Campaign
from tbstore.targeting.campaigns.repository import read_campaigns
from tbstore.targeting.models.publication import update_scores
from tbstore.targeting.options import AudienceOptions
from tbstore.utils.ids import normalize_id
from tbstore.utils.progress import log

MAX_PERIOD_DAYS = 36_500


class EligibleUsers(NamedTuple):
    """The result of the `users` query. Its columns other than user_id are exported, but never stored."""

    column_types: dict[str, str]
    values_by_user: dict[str, tuple[Any, ...]]


def create_audience(connection: Connection, name: str, options: AudienceOptions) -> Audience:
    """Update the scores if they are stale, then select and save an audience of the campaign `name`."""
    _validate_options(options)
    [campaign] = read_campaigns(connection, [name])
    if fetch_scalar(connection, "SELECT model_version FROM tb.campaigns WHERE campaign = %s", [campaign.name]) is None:
        raise TrainingError(f"The campaign {campaign.name!r} has no model yet. Run `tbstore train`.")
    require_published_day(connection)
    update_scores(connection)

    column_types = {"user_id": "text", "score": "float8"}
    if options.by == "value":
        column_types["expected_value"] = "float8"
    eligible_users = None if options.users is None else _run_users_query(connection, options.users, list(column_types))
    # Hold the write lock so that a refresh or an erasure cannot commit between the selection and the insert.
    with acquire_write_lock(connection) as transaction:
        model_id, as_of = read_score_version(transaction, campaign.name)
        _create_candidates(transaction, campaign, as_of, options, eligible_users)
        audience_id = _save_audience(transaction, campaign, model_id, as_of, options)
        members = audience_queries.read_targeted_members(transaction, audience_id, list(column_types))
        totals = audience_queries.read_audience_totals(transaction, audience_id)
    if eligible_users is not None:
        column_types |= eligible_users.column_types
        members = [row + eligible_users.values_by_user[row[0]] for row in members]
    return Audience(
        audience_id=audience_id,
        campaign=campaign.name,
        as_of=as_of,
        needs_exposure=campaign.exposure_type is not None,
        rows=QueryResult(list(column_types), members),
        column_types=tuple(column_types.values()),
        timezone=read_settings(connection).timezone,
        **totals._asdict(),
    )


def remove_audience(connection: Connection, audience_id: int) -> None:
    with begin_transaction(connection) as transaction:
        if not audience_queries.delete_audience(transaction, audience_id):
            raise TbstoreError(f"There is no audience {audience_id}. tb.audiences lists them.")


def _validate_options(options: AudienceOptions) -> None:
    sizes = {"top": options.top, "share": options.share, "threshold": options.threshold}
    size_arguments = [f"{name}={value}" for name, value in sizes.items() if value is not None]
    if len(size_arguments) > 1:
        raise TbstoreError(f"top, share and threshold are mutually exclusive; got {', '.join(size_arguments)}.")
    if options.top is not None and options.top < 1:
        raise TbstoreError(f"--top must be 1 or more; got {options.top}.")
    if options.share is not None and not 0 < options.share <= 1:
        raise TbstoreError(f"--share must be over 0 and at most 1, such as 0.05; got {options.share}.")
    if options.by not in ("probability", "value"):
        raise TbstoreError(f"--by must be probability or value; got {options.by!r}.")
    if options.by == "probability" and not 0 <= (options.threshold or 0) <= 1:
        raise TbstoreError(f"--threshold must be a probability from 0 to 1; got {options.threshold}.")
    if not 0 <= (options.exclude_recent or 0) <= MAX_PERIOD_DAYS:
        raise TbstoreError(f"--exclude-recent must be 0 to {MAX_PERIOD_DAYS} days; got {options.exclude_recent}.")
    if not 0 <= options.holdout < 1:
        raise TbstoreError(f"--holdout must be at least 0 and under 1, such as 0.1; got {options.holdout}.")


def _run_users_query(connection: Connection, query: str, audience_columns: list[str]) -> EligibleUsers:
    """Run `query` read-only. Its column names must be distinct, and overlap `audience_columns` only in user_id."""
    with begin_transaction(connection) as transaction:
        transaction.execute("SET TRANSACTION READ ONLY")
        cursor = transaction.execute(query)
        columns = cursor.description or []
        names = [column.name for column in columns]
        reserved_names = [name for name in audience_columns if name != "user_id"]
        if "user_id" not in names or len(set(names) - set(reserved_names)) != len(names):
            raise TbstoreError(
                "The --users query must return a column named user_id, and its other columns need distinct names "
                f"other than {' and '.join(reserved_names)}. It returns: {', '.join(names)}"
            )
        id_index = names.index("user_id")
        values_by_user: dict[str, tuple[Any, ...]] = {}
        for row in cursor.fetchall():
            user_id = row[id_index]
            values = row[:id_index] + row[id_index + 1 :]
            if user_id is not None and values_by_user.setdefault(normalize_id(user_id), values) != values:
                raise TbstoreError(f"The --users query returns the user {user_id!r} twice, with different values.")
    column_types = {column.name: get_type_name(column) for column in columns if column.name != "user_id"}
    return EligibleUsers(column_types, values_by_user)


def _create_candidates(
    transaction: Transaction,
    campaign: Campaign,
    as_of: date,
    options: AudienceOptions,
    eligible_users: EligibleUsers | None,
) -> None:
    audience_queries.create_candidates(transaction, campaign.name, campaign.conversion_filter, as_of, options.holdout)
    if options.by == "value" and not audience_queries.has_expected_values(transaction):
        raise TbstoreError(f"The conversions of {campaign.name!r} have no value to rank by. Load them with --value.")
    last_day = audience_queries.read_last_conversion_day(transaction)
    if last_day is None or (as_of - last_day).days > 2 * max(7, campaign.window_days):
        period = f"since {last_day}" if last_day else "at all"
        log.warning("%s has had no conversion %s, so its scores may be too high.", campaign.name, period)
    if options.exclude_recent is not None:
        since = as_of - timedelta(days=options.exclude_recent)
        _require_complete_days(transaction, campaign.event_type, since, as_of)
        audience_queries.delete_converted_candidates(transaction, campaign.conversion_filter, since)
    if options.where is not None:
        audience_queries.filter_candidates_by_attributes(
            transaction, compile_attribute_condition(transaction, options.where)
        )
    if eligible_users is not None:
        audience_queries.filter_candidates(transaction, eligible_users.values_by_user)


def _require_complete_days(connection: Connection, event_type: str, since: date, as_of: date) -> None:
    """Raise if a day in [since, as_of) is pruned, or is incomplete for `event_type`."""
    kept_from = read_settings(connection).kept_from
    if kept_from and since < kept_from:
        raise TbstoreError(
            f"--exclude-recent needs the days from {since}, and those before {kept_from} have been pruned. "
            f"Pass at most {(as_of - kept_from).days} days."
        )
    watermark = read_watermark(connection, [event_type])
    if watermark is None or (as_of - watermark).days > 1:
        raise TbstoreError(
            f"--exclude-recent needs the days before {as_of}, and {event_type!r} events are complete only "
            f"through {watermark}. Load the rest, or declare them complete with `tbstore complete`."
        )


def _save_audience(
    transaction: Transaction, campaign: Campaign, model_id: int, as_of: date, options: AudienceOptions
) -> int:
    """Save the top candidates as a new audience, and return its id."""
    limit = options.top
    if options.share is not None:
        # Round first, because 0.07 * 100 is slightly over 7.
        limit = math.ceil(round(options.share * audience_queries.count_candidates(transaction), 6))
    stored_options = {name: value for name, value in asdict(options).items() if value}
    # The text of a query or a condition may identify users, and an erasure could not remove them from it.
    stored_options["users"] = options.users is not None
    if options.where is not None:
        stored_options["where"] = True
    audience_id = audience_queries.insert_audience(
        transaction, campaign.name, model_id, as_of, stored_options, asdict(campaign)
    )
    rank_column: audience_queries.RankColumn = "expected_value" if options.by == "value" else "score"
    audience_queries.insert_members(transaction, audience_id, rank_column, options.threshold, limit)
    return audience_id
