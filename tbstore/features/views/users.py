"""The views of a user's item features and totals."""

from tbstore.db.compiler.builtin_features import NINE_FEATURES, USER_STATS
from tbstore.db.compiler.definitions import FeatureDefinition
from tbstore.db.queries.features.view_joins import (
    build_packed_users_joins,
    build_pair_features_joins,
    build_user_stats_joins,
)
from tbstore.db.sql_files import CallFormatter
from tbstore.features.names import FEATURES
from tbstore.features.views.definition import NO_KNOWN_AT, OfflineSource, OnlineSource, View, build_array_fields
from tbstore.features.views.documentation import ViewDocumentation

_FEATURES_AT_PAIR_INDEX = ", ".join(f"u.{feature}[pair_index]" for feature in FEATURES)
# OFFSET 0 makes the planner call array_position once, instead of once for each feature.
_PAIR_ARRAY_JOINS = f"""
    JOIN tb.pairs AS p ON (p.item, p.event_type) = (r.item, r.event_type)
    CROSS JOIN LATERAL (SELECT array_position(u.pair_key, p.pair_key) AS pair_index OFFSET 0) AS located
    CROSS JOIN LATERAL (SELECT u.as_of, {_FEATURES_AT_PAIR_INDEX}) AS v
    WHERE pair_index IS NOT NULL
"""


def _build_user_item_joins(format_call: CallFormatter, known_at: str) -> str:
    if known_at != NO_KNOWN_AT:
        return build_pair_features_joins(format_call, known_at)
    return f"""
        JOIN LATERAL (SELECT r.day AS as_of, * FROM {format_call("tb.features_at", "r.day")} AS f) AS v
        ON (v.user_id, v.event_type, v.item) = (r.user_id, r.event_type, r.item)
    """


USER_VIEWS = (
    View(
        name="user_item",
        description="The nine features of one user and pair",
        keys=("user_id", "event_type", "item"),
        fields={**FEATURES, "as_of": str},
        online=OnlineSource("tb.user_interests", array_keys=("event_type", "item"), array_joins=_PAIR_ARRAY_JOINS),
        offline=OfflineSource(_build_user_item_joins, key_function="tb.features_at"),
    ),
    View(
        name="user_interests",
        description="All of a user's pairs, as parallel arrays",
        keys=("user_id",),
        fields=build_array_fields("item"),
        online=OnlineSource("tb.user_interests"),
        offline=OfflineSource(build_packed_users_joins, array_subject="item"),
    ),
    View(
        name="user_stats",
        description="A user's totals over the history window",
        keys=("user_id",),
        fields={
            "first_day": str,
            "days_since_first": int,
            "days_since_last": int,
            "active_days": int,
            "events": int,
            "value": float,
            "interests": int,
            "as_of": str,
        },
        online=OnlineSource("tb.known_users", active_relation="tb.active_users"),
        offline=OfflineSource(build_user_stats_joins, key_function="tb.features_at"),
    ),
)

# It is stored with the user, so nothing computes it.
_FIRST_DAY = FeatureDefinition(expression="as_of - days_since_first", description="The day of the first event")
USER_DOCUMENTATION = {
    "user_item": ViewDocumentation("features", NINE_FEATURES, "user_interests"),
    "user_category": ViewDocumentation("category_features", NINE_FEATURES, "user_categories"),
    "user_stats": ViewDocumentation("user_stats", {"first_day": _FIRST_DAY, **USER_STATS}),
}
