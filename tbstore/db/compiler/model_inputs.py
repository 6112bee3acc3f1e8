"""The definitions of the campaign models' built-in inputs. Both their SQL and their NumPy evaluation follow from these.

Stored models depend on each name and formula, including the smoothing constants.
"""

from typing import NamedTuple

from tbstore.db.compiler.definitions import FeatureDefinition

LOOKBACK_DAYS = 730
# Event counts and values come from the daily counts, which are much slower to read than the activity bitmaps.
AMOUNT_WINDOW_DAYS = 56
HALF_LIFE_DAYS = (3, 10, 35, 120)

_LOOKBACK = f"{LOOKBACK_DAYS}d"
_AMOUNT_WINDOW = f"{AMOUNT_WINDOW_DAYS}d"
# A summary is these features of the events in one scope. An input's name is SCOPE_FEATURE.
SUMMARY_FEATURES = {
    **{
        f"active_days_half_life_{days}d": FeatureDefinition(
            function="active_days",
            windows=_LOOKBACK,
            half_life=f"{days}d",
            description=f"active days, half-life {days} days",
        )
        for days in HALF_LIFE_DAYS
    },
    "active_days": FeatureDefinition(function="active_days", windows=_LOOKBACK, description="active days in all"),
    "days_since_last": FeatureDefinition(
        function="days_since_last", windows=_LOOKBACK, description="days since the last"
    ),
    "days_since_first": FeatureDefinition(
        function="days_since_first", windows=_LOOKBACK, description="days since the first"
    ),
    "events_56d": FeatureDefinition(function="count", windows=_AMOUNT_WINDOW, description="events in the last 56 days"),
    "value_56d": FeatureDefinition(function="sum", windows=_AMOUNT_WINDOW, description="value in the last 56 days"),
}
# The models take no nulls, so these are the values with no event.
EMPTY_VALUES = dict.fromkeys(SUMMARY_FEATURES, 0) | {"days_since_last": 2 * LOOKBACK_DAYS}

# The scopes: the items that a summary covers.
ANY_ITEM = "any_item"
CAMPAIGN_ITEMS = "campaign_items"
CAMPAIGN_CATEGORY = "campaign_category"
# In an expression, ANY_ITEM and CAMPAIGN_ITEMS with only the event type that converts.
ANY_CONVERSION = "any_conversion"
CONVERSION = "conversion"

# A user's interest in a pair is the square root of one of these features.
LONG_TERM_INTEREST = "active_days_half_life_120d"
RECENT_INTEREST = "active_days_half_life_35d"


class DerivedInput(NamedTuple):
    expression: str  # Valid as both SQL and Python.
    label: str


# These do not depend on the campaign's items.
USER_EXPRESSIONS = {
    "any_item_conversion_rate": DerivedInput(
        "any_conversion_active_days / (any_item_days_since_first + 30)", "daily rate of conversions on any item"
    ),
    "any_item_gap_ratio": DerivedInput(
        "any_conversion_days_since_last * any_conversion_active_days"
        " / greatest(any_conversion_days_since_first - any_conversion_days_since_last + 30, 1)",
        "time since the last conversion on any item, over the usual gap",
    ),
}
INTEREST_EXPRESSIONS = {
    "interests_per_active_day": DerivedInput(
        "interest_breadth / (any_item_active_days_half_life_120d + 0.5)", "interests for each active day"
    ),
}
CAMPAIGN_EXPRESSIONS = {
    "conversion_share_long_term": DerivedInput(
        "conversion_active_days_half_life_120d / (any_conversion_active_days_half_life_120d + 0.5)",
        "the campaign's items as a share of converting days, long-run",
    ),
    "conversion_share_recent": DerivedInput(
        "conversion_active_days_half_life_35d / (any_conversion_active_days_half_life_35d + 0.3)",
        "the campaign's items as a share of converting days, lately",
    ),
    "value_share": DerivedInput(
        "abs(conversion_value_56d) / (abs(any_conversion_value_56d) + 1)", "the campaign's items as a share of value"
    ),
    "expected_conversion_rate": DerivedInput(
        "conversion_share_long_term * any_item_conversion_rate",
        "expected daily rate of conversions on the campaign's items",
    ),
    "conversion_gap_ratio": DerivedInput(
        "conversion_days_since_last * greatest(conversion_active_days - 1, 0)"
        " / greatest(conversion_days_since_first - conversion_days_since_last, 1)",
        "time since the last conversion, over the usual gap",
    ),
}

# In the order of `CampaignStatistics.values`.
STATISTIC_LABELS = {
    **{
        f"popularity_half_life_{days}d": f"the campaign's items: share of all activity, half-life {days} days"
        for days in HALF_LIFE_DAYS
    },
    "popularity_trend": "the campaign's items: trend in popularity",
    "repeat_conversion_rate": "the campaign's items: rate of repeat conversions",
    "item_count": "the campaign's items: number of items",
}
# In the order of the columns of `CampaignStatistics.relation_weights`.
RELATION_LABELS = {
    "loosely_related": "loosely related items",
    "closely_related": "closely related items",
    "predictive": "predictive items",
}
# By relation.
RELATION_EXPRESSIONS = {
    name: {
        f"{name}_interest_share": DerivedInput(
            f"{name}_interest_long_term / (interest_breadth + 3)", f"interest in {label}, as a share of all interests"
        )
    }
    for name, label in RELATION_LABELS.items()
}
# In the order of `day_number % 7`. Day number 0 is a Thursday.
WEEKDAY_LABELS = {
    f"is_{weekday.lower()}": f"it is {weekday}"
    for weekday in ("Thursday", "Friday", "Saturday", "Sunday", "Monday", "Tuesday", "Wednesday")
}
EXPRESSIONS = USER_EXPRESSIONS | INTEREST_EXPRESSIONS | CAMPAIGN_EXPRESSIONS
for _expressions in RELATION_EXPRESSIONS.values():
    EXPRESSIONS |= _expressions


def _build_labels(scope: str, prefix: str) -> dict[str, str]:
    return {f"{scope}_{name}": f"{prefix}: {feature.description}" for name, feature in SUMMARY_FEATURES.items()}


# The inputs with no argument, which are the columns of tb.campaign_inputs.
INPUT_LABELS = {
    **_build_labels(ANY_ITEM, "any event on any item"),
    **_build_labels(CAMPAIGN_CATEGORY, "any event in their category"),
    "interest_breadth": "breadth of interests",
    "interest_count": "number of distinct interests",
    **{f"{name}_interest_long_term": f"interest in {label}, long-run" for name, label in RELATION_LABELS.items()},
    **{f"{name}_interest_recent": f"interest in {label}, lately" for name, label in RELATION_LABELS.items()},
    **{name: derived.label for name, derived in EXPRESSIONS.items()},
    **STATISTIC_LABELS,
    "is_exposed": "exposed",
    **WEEKDAY_LABELS,
}
# The inputs of one event type, which precedes the label. They are the columns of tb.campaign_event_inputs.
EVENT_INPUT_LABELS = _build_labels(ANY_ITEM, "of any item") | _build_labels(CAMPAIGN_ITEMS, "of the campaign's items")
