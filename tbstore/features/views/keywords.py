"""The views of keyword statistics and keyword profiles."""

from collections.abc import Sequence

from tbstore.db.compiler.builtin_features import (
    KEYWORD_COUNTS,
    KEYWORD_RATES,
    KEYWORD_STATS,
    KEYWORD_USER_STATS,
    KEYWORD_WINDOW_DAYS,
    USER_KEYWORDS,
)
from tbstore.db.sql_files import CallFormatter
from tbstore.features.views.definition import FieldType, OfflineSource, OnlineSource, View, build_unversioned_source
from tbstore.features.views.documentation import ViewDocumentation


def _build_statistics_view(
    name: str, description: str, keys: tuple[str, ...], fields: dict[str, FieldType], arguments: Sequence[str] = ()
) -> View:
    """Return a view that reads `tb.NAME` online, and calls `tb.NAME_at(day, *arguments, known_at)` offline."""
    function = f"tb.{name}_at"
    has_user = "user_id" in keys
    user_join = "JOIN tb.stored_users AS u ON u.user_id = r.user_id" if has_user else ""
    # The functions group by user_key, so the planner can push down a condition on it, but not one on user_id.
    conditions = ["v.user_key = u.user_key" if key == "user_id" else f"v.{key} = r.{key}" for key in keys]
    # ORDER BY makes the planner compute one key at a time, instead of all keys for each day.
    sort_column = "user_key" if has_user else "keyword"

    def build_joins(format_call: CallFormatter, known_at: str) -> str:
        return f"""
            {user_join}
            CROSS JOIN LATERAL (
                SELECT r.day AS as_of, * FROM {format_call(function, "r.day", *arguments, known_at)} AS v
                WHERE {" AND ".join(conditions)}
                ORDER BY v.{sort_column}
            ) AS v
        """

    return View(
        name=name,
        description=description,
        keys=keys,
        fields=fields | {"as_of": str},
        online=OnlineSource(f"tb.{name}"),
        offline=OfflineSource(build_joins, key_function=function),
    )


KEYWORD_VIEWS = (
    _build_statistics_view(
        name="keyword_stats",
        description="A keyword's counts and smoothed rates over all users",
        keys=("keyword",),
        fields={"users": int, **dict.fromkeys(KEYWORD_COUNTS, int), **dict.fromkeys(KEYWORD_RATES, float)},
        arguments=("null", "r.keyword"),
    ),
    _build_statistics_view(
        name="keyword_user_stats",
        description="A user's searches, ad impressions and ad clicks",
        keys=("user_id",),
        fields={**dict.fromkeys(KEYWORD_COUNTS, int), "click_rate": float},
    ),
    _build_statistics_view(
        name="user_keywords",
        description="A user's events for one keyword in the last 1, 2, 4, 8, 16, 32 and 64 days",
        keys=("user_id", "keyword"),
        fields={"recency": int, **dict.fromkeys(KEYWORD_COUNTS, list[int])},
        arguments=(f"ARRAY{list(KEYWORD_WINDOW_DAYS)}",),
    ),
    View(
        name="keyword_profiles",
        description="A user's profile from the last build, as parallel arrays in order of rank",
        keys=("user_id",),
        fields={"keyword": list[str], "gain": list[float], "as_of": str},
        online=OnlineSource("tb.packed_keyword_profiles"),
        offline=build_unversioned_source("tb.packed_keyword_profiles", ("user_id",)),
        follows_refresh=False,
    ),
)

KEYWORD_DOCUMENTATION = {
    "keyword_stats": ViewDocumentation("keyword_stats", KEYWORD_STATS),
    "keyword_user_stats": ViewDocumentation("keyword_user_stats", KEYWORD_USER_STATS),
    "user_keywords": ViewDocumentation("user_keywords", USER_KEYWORDS),
}
