"""Twenty window features, as a declared view and as the SQL that an engineer would write for a rollup table."""

from tbstore import FeatureDefinition, ViewDefinition

VIEW = ViewDefinition(
    "windows",
    {
        "views": FeatureDefinition(event_type="view", function="count", windows=["1d", "7d", "30d", "all"]),
        "carts": FeatureDefinition(event_type="cart", function="count", windows=["1d", "7d", "30d"]),
        "purchases": FeatureDefinition(event_type="purchase", function="count", windows=["7d", "30d", "all"]),
        "spend": FeatureDefinition(event_type="purchase", function="sum", windows=["7d", "30d", "60d", "all"]),
        "mean_value": FeatureDefinition(event_type="purchase", function="mean", windows=["30d"]),
        "view_days": FeatureDefinition(event_type="view", function="active_days", windows=["7d", "30d"]),
        "view_recency": FeatureDefinition(event_type="view", function="days_since_last"),
        "purchase_recency": FeatureDefinition(event_type="purchase", function="days_since_last"),
        "view_tenure": FeatureDefinition(event_type="view", function="days_since_first"),
    },
)
# Over the table `c`, which has one row for each user, event type and day.
AGGREGATES_BY_FUNCTION = {
    "count": "coalesce(sum(c.events) {filter}, 0)::bigint",
    "sum": "coalesce(sum(c.value) {filter}, 0)",
    "mean": "sum(c.value) {filter} / sum(c.events) {filter}",
    "active_days": "count(*) {filter}",
    "days_since_last": "({day} - max(c.day) {filter})::bigint",
    "days_since_first": "({day} - min(c.day) {filter})::bigint",
}


def build_window_columns(day: str) -> dict[str, str]:
    """Return the aggregate for each column of VIEW, over the rows before the SQL expression `day`."""
    columns = {}
    for name, feature in VIEW.features.items():
        for window in feature.windows or [None]:
            condition = f"c.event_type = '{feature.event_type}'"
            if window not in (None, "all"):
                condition += f" AND c.day >= {day} - {window.removesuffix('d')}"
            template = AGGREGATES_BY_FUNCTION[feature.function]
            columns[f"{name}_{window}" if window else name] = template.format(
                filter=f"FILTER (WHERE {condition})", day=day
            )
    return columns


TYPES = {name: float if name.startswith(("spend", "mean")) else int for name in build_window_columns("day")}
COLUMNS = list(TYPES)


def build_window_query(day: str, source: str = "daily_rollup AS c", key: str = "c.user_id") -> str:
    columns = ", ".join(f"{aggregate} AS {name}" for name, aggregate in build_window_columns(day).items())
    return f"SELECT {key}, {columns} FROM {source} WHERE c.day < {day} GROUP BY {key}"
