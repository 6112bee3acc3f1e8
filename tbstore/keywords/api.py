"""The entry points of keyword profiles. The `Store` methods that call them document the parameters.

Each imports its implementation when called, so that start-up loads no numerical library.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from tbstore.db.database import Database
from tbstore.keywords.defaults import (
    CUTOFFS,
    EVALUATION_CACHE_SIZES,
    EVALUATION_INCREMENT,
    EVALUATION_SIZES,
    EVALUATION_USER_COUNT,
    LEARNERS,
    PROFILE_SIZE,
)
from tbstore.keywords.settings import EventTypes, update_event_types
from tbstore.utils.days import Day

if TYPE_CHECKING:
    from tbstore.keywords.client import ProfileClient
    from tbstore.keywords.inventory.loading import TableLike


def set_keyword_events(
    database: Database,
    search_event: str | None = None,
    click_event: str | None = None,
    impression_event: str | None = None,
    conversion_event: str | None = None,
) -> EventTypes:
    """Set the event types that carry keywords, publish their statistics, and return the stored types."""
    with database.open_connection() as connection:
        return update_event_types(
            connection, search=search_event, click=click_event, impression=impression_event, conversion=conversion_event
        )


def load_keywords(database: Database, table: TableLike, *, keyword: str | None = None) -> int:
    """Replace the keywords that supplement those of the events, the graph and the ads. Return their count."""
    from tbstore.keywords.inventory import loading

    with database.open_connection() as connection:
        return loading.load_vocabulary(connection, table, keyword)


def load_keyword_graph(
    database: Database, table: TableLike, *, context: str | None = None, keyword: str | None = None
) -> int:
    """Replace the graph with the edges in `table`, and return the edge count."""
    from tbstore.keywords.inventory import loading

    with database.open_connection() as connection:
        return loading.load_graph(connection, table, context, keyword)


def load_ads(
    database: Database,
    table: TableLike,
    *,
    ad: str | None = None,
    keyword: str | None = None,
    increment: str | None = None,
) -> int:
    """Replace the ads, and return the bid count."""
    from tbstore.keywords.inventory import loading

    with database.open_connection() as connection:
        return loading.load_ads(connection, table, ad, keyword, increment)


def build_keyword_graph(database: Database, *, searches: bool = True, as_of: Day | None = None) -> int:
    """Replace the graph with one derived from the keywords' words and the searches before `as_of`."""
    from tbstore.keywords.statistics.graph_building import build_full_graph, build_word_graph

    with database.open_connection() as connection:
        return build_full_graph(connection, as_of) if searches else build_word_graph(connection)


def match_keywords(database: Database, queries: str | Iterable[str]) -> list[str | None]:
    """Return each raw query's best keyword, or None."""
    from tbstore.keywords.inventory.matching import match_queries

    return match_queries(database, queries)


def train_keywords(
    database: Database,
    search_event: str | None = None,
    click_event: str | None = None,
    impression_event: str | None = None,
    conversion_event: str | None = None,
    *,
    learner: str = LEARNERS[0],
    horizon: int | None = None,
    cutoffs: int = CUTOFFS,
) -> dict[str, Any]:
    """Train and store the model's next version. An event type that is None stays unchanged."""
    from tbstore.keywords.models.training import TrainingOptions, train_model

    options = TrainingOptions(learner, horizon, cutoffs)
    set_keyword_events(database, search_event, click_event, impression_event, conversion_event)
    with database.open_connection() as connection:
        return train_model(connection, options)


def build_keyword_profiles(
    database: Database, size: int | None = None, *, max_bytes: int | None = None, min_lift: float | None = None
) -> dict[str, Any]:
    """Fill tb.keyword_profiles for the published day. If all options are None, reuse those of the last build."""
    from tbstore.keywords.selection.building import BuildOptions, build_profiles

    with database.open_connection() as connection:
        return build_profiles(connection, BuildOptions(size, max_bytes, min_lift))


def evaluate_keywords(
    database: Database,
    *,
    days: int | None = None,
    periods: int = 1,
    sizes: Sequence[int] = EVALUATION_SIZES,
    caches: Sequence[int] = EVALUATION_CACHE_SIZES,
    learners: Sequence[str] = LEARNERS,
    users: int = EVALUATION_USER_COUNT,
    cutoffs: int = CUTOFFS,
    increment: float = EVALUATION_INCREMENT,
) -> list[dict[str, Any]]:
    """Replay held-out days, fill tb.keyword_evaluation, and return its rows."""
    from tbstore.keywords.evaluation.backtest import EvaluationOptions, run_evaluation

    options = EvaluationOptions(
        period_days=days,
        period_count=periods,
        profile_sizes=sizes,
        cache_sizes=caches,
        learners=learners,
        max_users=users,
        max_cutoffs=cutoffs,
        increment=increment,
    )
    with database.open_connection() as connection:
        return run_evaluation(connection, options)


def create_keyword_client(
    database: Database,
    keys: str | Sequence[str] | None = None,
    *,
    size: int = PROFILE_SIZE,
    cache_size: int | None = None,
    min_lift: float | None = None,
) -> ProfileClient:
    """Read everything that cookie updates need into memory. `keys` defaults to TBSTORE_COOKIE_KEYS."""
    from tbstore.keywords.client import load_client

    return load_client(database, keys, size=size, cache_size=cache_size, min_lift=min_lift)
