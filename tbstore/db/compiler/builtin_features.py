"""The definitions of the built-in features, by column. Their SQL and the catalogue both follow from these."""

from tbstore.db.compiler.definitions import FeatureDefinition

# Beyond a declared feature's durations: these follow the settings history_days and decay, or a function's arguments.
HISTORY_WINDOW = "history_days"
DECAY_HALF_LIFE = "decay"
# The default of the argument `windows` of tb.user_keywords_at.
KEYWORD_WINDOW_DAYS = (1, 2, 4, 8, 16, 32, 64)


def _define_aggregate(
    description: str,
    function: str,
    windows: str | tuple[str, ...] = HISTORY_WINDOW,
    *,
    column: str | None = None,
    where: str | None = None,
    half_life: str | None = None,
    change: bool = False,
) -> FeatureDefinition:
    return FeatureDefinition(
        description=description,
        function=function,
        windows=windows,
        column=column,
        where=where,
        half_life=half_life,
        change=change,
    )


def _define_expression(description: str, expression: str) -> FeatureDefinition:
    return FeatureDefinition(description=description, expression=expression)


_CHANGE_DESCRIPTIONS = {
    "abs_long": "The last period minus the whole window",
    "abs_short": "The last period minus the one before",
    "rel_long_pos": "The last period's rate over the window's",
    "rel_long_neg": "The window's rate over the last period's",
    "rel_short_pos": "The last period's rate over the previous one's",
    "rel_short_neg": "The previous period's rate over the last one's",
}
# Of a user, an event type, and an item or a category. With `change`, the name selects one interest-change column.
NINE_FEATURES = {
    "frequency": _define_aggregate("Active days", "active_days"),
    "intensity": _define_aggregate("Active days with time decay", "active_days", half_life=DECAY_HALF_LIFE),
    "recency": _define_aggregate("Days since the last event", "days_since_last"),
    **{name: _define_aggregate(text, "active_days", change=True) for name, text in _CHANGE_DESCRIPTIONS.items()},
}

USER_STATS = {
    "days_since_first": _define_aggregate("Days since the first event", "days_since_first", "all"),
    "days_since_last": _define_aggregate("Days since the last event", "days_since_last", "all"),
    "active_days": _define_aggregate("Days with any event", "active_days"),
    "events": _define_aggregate("Events of any type", "count"),
    "value": _define_aggregate("The value of those events", "sum", column="value"),
    "interests": _define_aggregate("Distinct pairs", "count_distinct", column="pair_key"),
}


def _define_keyword_counts(windows: str | tuple[str, ...]) -> dict[str, FeatureDefinition]:
    """The conditions name columns of tb.keyword_pairs."""
    return {
        "searches": _define_aggregate("Searches", "count", windows, where="is_search"),
        "impressions": _define_aggregate("Ads shown", "count", windows, where="is_impression"),
        "clicks": _define_aggregate("Ad clicks", "count", windows, where="is_click"),
    }


KEYWORD_COUNTS = _define_keyword_counts(HISTORY_WINDOW)
KEYWORD_USER_STATS = KEYWORD_COUNTS | {
    "click_rate": _define_expression("Ad clicks for each search", "clicks / greatest(searches, clicks, 1)")
}

KEYWORD_WINDOWS = tuple(f"{days}d" for days in KEYWORD_WINDOW_DAYS)
# A feature with several windows is one array.
USER_KEYWORDS = {
    "recency": _define_aggregate("Days since the last event", "days_since_last", KEYWORD_WINDOWS[-1]),
    **_define_keyword_counts(KEYWORD_WINDOWS),
}

# Of a user and a keyword. tb.keyword_stats sums the counts, and its conditions on users name the other two.
KEYWORD_STATS_BY_USER = KEYWORD_COUNTS | {
    "days_since_first": _define_aggregate("Days since the first event", "days_since_first"),
    "days_since_last": _define_aggregate("Days since the last event", "days_since_last"),
}
KEYWORD_USER_COUNTS = {
    name: _define_aggregate(description, "count_distinct", column="user_id", where=condition)
    for name, description, condition in [
        ("users", "Users with a search, an impression or a click", None),
        ("repeat_users", "Those who have it on several days", "days_since_first > days_since_last"),
        ("users_7d", "Those who had it in the last 7 days", "days_since_last <= 7"),
    ]
}
# all_searches and all_clicks are the sums of tb.keyword_traffic over the same window.
KEYWORD_RATES = {
    "search_chance": _define_expression("Its share of all searches", "(searches + 0.5) / (all_searches + 1)"),
    # As if the keyword had ten more searches, at the click rate of all keywords.
    "click_chance": _define_expression(
        "Ad clicks for each search",
        "(clicks + 10 * ((all_clicks + 0.5) / (greatest(all_searches, all_clicks) + 1)))"
        " / (greatest(searches, clicks) + 10)",
    ),
    "repeat_chance": _define_expression("Its users who have it on several days", "(repeat_users + 1) / (users + 10)"),
    "trend": _define_expression("Its users who had it in the last 7 days", "(users_7d + 1) / (users + 4)"),
}
KEYWORD_STATS = {"users": KEYWORD_USER_COUNTS["users"], **KEYWORD_COUNTS, **KEYWORD_RATES}
