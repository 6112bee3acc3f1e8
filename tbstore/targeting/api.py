"""The entry points of targeting. Each opens a connection, and imports the heavy libraries only when it runs."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from datetime import date, datetime
from typing import TYPE_CHECKING

from tbstore.db.database import Database
from tbstore.features.refresh import refresh_features
from tbstore.targeting.campaigns import repository
from tbstore.targeting.campaigns.bulk import CampaignDefaults, define_campaigns
from tbstore.targeting.campaigns.definition import DEFAULT_WINDOW_DAYS, Campaign, ItemIds, build_campaign
from tbstore.targeting.models.publication import publish_stale_scores, update_scores
from tbstore.targeting.options import AudienceOptions, SplitMethod, TrainOptions, TrainResult
from tbstore.utils.days import Day, parse_day

if TYPE_CHECKING:
    import pandas as pd

    from tbstore.targeting.audiences.audience import Audience
    from tbstore.targeting.audiences.lift import Lift
    from tbstore.targeting.models.explanation import Explanation
    from tbstore.targeting.study.runner import Finding

Names = str | Sequence[str]


def refresh_features_and_scores(
    database: Database, as_of: date | None = None, *, score: bool = True, keep_pin: bool = False
) -> date | None:
    """Publish the features as of `as_of`, and with `score` the scores, in one transaction."""
    with database.open_connection() as connection:
        return refresh_features(connection, as_of, publish_stale_scores if score else None, keep_pin=keep_pin)


def add_campaign(
    database: Database,
    name: str,
    *,
    event_type: str,
    items: ItemIds = (),
    category: str | None = None,
    window_days: int = DEFAULT_WINDOW_DAYS,
    exposure_type: str | None = None,
    exposure_items: ItemIds = (),
    replace: bool = False,
) -> Campaign:
    campaign = build_campaign(
        name,
        event_type,
        items=items,
        category=category,
        window_days=window_days,
        exposure_type=exposure_type,
        exposure_items=exposure_items,
    )
    with database.open_connection() as connection:
        repository.save_campaigns(connection, [campaign], replace=replace)
    return campaign


def add_campaigns(
    database: Database,
    *,
    file: str | os.PathLike[str] | None = None,
    top_items: int | None = None,
    category: str | None = None,
    level: int | None = None,
    event_type: str | None = None,
    window_days: int = DEFAULT_WINDOW_DAYS,
    exposure_type: str | None = None,
    exposure_items: ItemIds = (),
    replace: bool = False,
) -> list[Campaign]:
    defaults = CampaignDefaults(
        event_type=event_type, window_days=window_days, exposure_type=exposure_type, exposure_items=exposure_items
    )
    with database.open_connection() as connection:
        campaigns = define_campaigns(
            connection, defaults, file=file, top_items=top_items, category=category, level=level
        )
        repository.save_campaigns(connection, campaigns, replace=replace)
    return campaigns


def remove_campaigns(database: Database, names: Names) -> None:
    with database.open_connection() as connection:
        repository.remove_campaigns(connection, names)


def train_campaigns(database: Database, names: Names, options: TrainOptions) -> list[TrainResult]:
    """Train the campaigns in `names`, or all if it is empty, and publish the scores of the new models."""
    with database.open_connection() as connection:
        campaigns = repository.read_campaigns(connection, names)
        # Imported after the lookup, so that an unknown name fails without waiting for the import.
        from tbstore.targeting.models.training import train_and_publish

        return train_and_publish(connection, campaigns, options)


def score_campaigns(database: Database) -> int:
    with database.open_connection() as connection:
        return update_scores(connection)


def predict_scores(database: Database, names: Names, as_of: Day | None = None) -> pd.DataFrame:
    from tbstore.targeting.models.scoring import predict_probabilities

    with database.open_connection() as connection:
        campaigns = repository.read_campaigns(connection, names)
        return predict_probabilities(connection, campaigns, None if as_of is None else parse_day(as_of))


def score_users(
    database: Database, name: str, user_ids: str | int | Iterable[str | int], at: datetime | str | None = None
) -> dict[str, float]:
    from tbstore.targeting.models import live_scoring

    if isinstance(user_ids, str) or not isinstance(user_ids, Iterable):
        user_ids = [user_ids]
    return live_scoring.score_users(database, name, list(user_ids), at)


def explain_score(database: Database, name: str, user_id: str, *, top: int = 10) -> Explanation:
    from tbstore.targeting.models.explanation import build_explanation

    with database.open_connection() as connection:
        [campaign] = repository.read_campaigns(connection, [name])
        return build_explanation(connection, campaign, user_id, top)


def create_audience(database: Database, name: str, options: AudienceOptions) -> Audience:
    from tbstore.targeting.audiences import selection

    with database.open_connection() as connection:
        return selection.create_audience(connection, name, options)


def remove_audience(database: Database, audience_id: int) -> None:
    from tbstore.targeting.audiences import selection

    with database.open_connection() as connection:
        selection.remove_audience(connection, audience_id)


def measure_audience_lift(
    database: Database, audience_id: int, *, start: Day | None = None, days: int | None = None
) -> Lift:
    from tbstore.targeting.audiences.lift import measure_lift

    with database.open_connection() as connection:
        return measure_lift(connection, audience_id, None if start is None else parse_day(start), days)


def study_campaigns(
    database: Database, names: Names = (), *, experiments: Names = (), split: SplitMethod = "time", seed: int = 0
) -> list[Finding]:
    from tbstore.targeting.study.runner import run_study

    with database.open_connection() as connection:
        return run_study(connection, repository.read_campaigns(connection, names), experiments, split, seed)
