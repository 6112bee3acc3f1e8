"""The views of category features, campaign scores and model inputs."""

from collections.abc import Iterable

from tbstore.db.compiler.model_inputs import EVENT_INPUT_LABELS, INPUT_LABELS
from tbstore.db.queries.features.view_joins import build_packed_categories_joins
from tbstore.db.sql_files import CallFormatter
from tbstore.errors import TbstoreError
from tbstore.features.names import FEATURES
from tbstore.features.views.definition import (
    OfflineSource,
    OnlineSource,
    View,
    build_array_fields,
    build_unversioned_source,
)

_ARRAY_COLUMNS = ("event_type", "category", *FEATURES)
_CATEGORY_ARRAY_JOINS = f"""
    JOIN LATERAL (
        SELECT u.as_of, * FROM unnest({", ".join(f"u.{column}" for column in _ARRAY_COLUMNS)})
        AS unpacked ({", ".join(_ARRAY_COLUMNS)})
    ) AS v ON (v.event_type, v.category) = (r.event_type, r.category)
"""


def _build_user_category_joins(format_call: CallFormatter, known_at: str) -> str:
    category_features = format_call("tb.category_features_at", "r.day", "null", "null", "null", known_at)
    # ORDER BY makes the planner compute one user at a time, instead of all users for each day.
    return f"""
        CROSS JOIN LATERAL (
            SELECT r.day AS as_of, * FROM {category_features} AS f
            WHERE (f.user_id, f.event_type, f.category) = (r.user_id, r.event_type, r.category) ORDER BY f.user_id
        ) AS v
    """


def _build_input_view(name: str, description: str, keys: tuple[str, ...], inputs: Iterable[str]) -> View:
    """Return a view that reads `tb.NAME` online, and calls `tb.NAME_at(day, known_at)` offline."""
    function = f"tb.{name}_at"
    conditions = ["v.user_key = u.user_key", *(f"v.{key} = r.{key}" for key in keys[1:])]

    def build_joins(format_call: CallFormatter, known_at: str) -> str:
        # ORDER BY makes the planner compute one user at a time, instead of all users for each day.
        return f"""
            JOIN tb.stored_users AS u ON u.user_id = r.user_id
            CROSS JOIN LATERAL (
                SELECT r.day AS as_of, * FROM {format_call(function, "r.day", known_at)} AS v
                WHERE {" AND ".join(conditions)} ORDER BY v.user_key
            ) AS v
        """

    return View(
        name=name,
        description=description,
        keys=keys,
        fields={**dict.fromkeys(inputs, float), "as_of": str},
        online=OnlineSource(f"tb.{name}"),
        offline=OfflineSource(build_joins, key_function=function),
        is_computed_at_read=True,
    )


def _refuse_score_query(format_call: CallFormatter, known_at: str) -> str:
    raise TbstoreError("live_score is computed in Python, so it has no SQL. Use to_df() or to_arrow().")


def _build_statistics_joins(format_call: CallFormatter, known_at: str) -> str:
    return f"""
        JOIN LATERAL (SELECT r.day AS as_of, * FROM tb.campaign_statistics) AS v ON v.campaign = r.campaign
            AND r.day BETWEEN v.first_day AND v.last_day AND (v.known_from > {known_at}) IS NOT true
    """


# tbstore.targeting computes its rows, from the next two views and those that the campaign's model reads.
LIVE_SCORE_VIEW = View(
    name="live_score",
    description="The probability that a user converts in a campaign, computed at the moment of the request",
    keys=("user_id", "campaign"),
    fields={"score": float, "model_version": int, "as_of": str},
    online=OnlineSource(relation=""),
    offline=OfflineSource(_refuse_score_query),
    follows_refresh=False,
    is_realtime=True,
    is_computed_at_read=True,
)
USER_PRESENCE_VIEW = View(
    name="user_presence",
    description="A row for each user who has an event before the moment",
    keys=("user_id",),
    fields={"as_of": str},
    online=OnlineSource("tb.read_user_presence"),
    offline=OfflineSource(
        lambda _, known_at: f"CROSS JOIN LATERAL tb.read_user_presence(r.time, r.user_id, {known_at}) AS v"
    ),
    follows_refresh=False,
    is_realtime=True,
)
CAMPAIGN_STATISTICS_VIEW = View(
    name="campaign_statistics",
    description="The item statistics of a campaign, for a user who has no row in campaign_inputs",
    keys=("campaign",),
    fields={"item_statistics": list[float], "as_of": str},
    online=OnlineSource(
        "(SELECT c.*, s.published_day AS as_of FROM tb.campaign_statistics AS c "
        "JOIN tb.settings AS s ON s.published_day BETWEEN c.first_day AND c.last_day)"
    ),
    offline=OfflineSource(_build_statistics_joins),
)

TARGETING_VIEWS = (
    View(
        name="user_category",
        description="The nine features of one user, event type and category",
        keys=("user_id", "event_type", "category"),
        fields={**FEATURES, "as_of": str},
        online=OnlineSource(
            "tb.user_categories", array_keys=("event_type", "category"), array_joins=_CATEGORY_ARRAY_JOINS
        ),
        offline=OfflineSource(_build_user_category_joins, key_function="tb.category_features_at"),
    ),
    View(
        name="user_categories",
        description="All of a user's categories, as parallel arrays",
        keys=("user_id",),
        fields=build_array_fields("category"),
        online=OnlineSource("tb.user_categories"),
        offline=OfflineSource(build_packed_categories_joins, array_subject="category"),
    ),
    View(
        name="campaign_score",
        description="The probability that a user converts in a campaign",
        keys=("user_id", "campaign"),
        fields={"score": float, "model_version": int, "as_of": str},
        online=OnlineSource("tb.scores"),
        # A score for an earlier day would leak labels, because the model was trained on the days after it.
        offline=build_unversioned_source("tb.scores", ("user_id", "campaign")),
        follows_refresh=False,
    ),
    LIVE_SCORE_VIEW,
    _build_input_view(
        name="campaign_inputs",
        description="The built-in model inputs of a user in a campaign",
        keys=("user_id", "campaign"),
        inputs=INPUT_LABELS,
    ),
    _build_input_view(
        name="campaign_event_inputs",
        description="The built-in model inputs of a user in a campaign, for one event type",
        keys=("user_id", "campaign", "event_type"),
        inputs=EVENT_INPUT_LABELS,
    ),
)
