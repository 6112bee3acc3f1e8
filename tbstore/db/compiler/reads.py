"""The queries that read a view as of a day: from its rollup, or from the counts that were known at some time."""

from tbstore.db.compiler.events import EventFilter, build_known_condition, build_stored_events
from tbstore.db.compiler.names import build_dimension_sql
from tbstore.db.compiler.projection import Projection, join_columns
from tbstore.db.compiler.series import ReadContext
from tbstore.db.compiler.specs import ViewSpec
from tbstore.db.compiler.windows import ReadTime


def build_rollup_read(spec: ViewSpec, rollup_table: str, as_of: str) -> str:
    """Return a query for user_key, if the view has users, and for its keys, as_of and columns."""
    has_own_first_day = not (spec.is_by_user and spec.dimension)
    context = ReadContext(ReadTime(as_of, None), uses_rollup=True, uses_events=False)
    context.user_first_day = "s.first_day" if has_own_first_day else "u.first_day"
    projection = Projection(spec, context, user_key="s.user_key", user_id="s.user_id", dimension="s.dimension")
    source = f"{rollup_table} AS s {join_columns('w', context.subscripts)}"
    if spec.has_change and not has_own_first_day:
        source += " LEFT JOIN tb.stored_users AS u ON u.user_key = s.user_key"
    return projection.build_query(source, f"s.first_day < {as_of}")


def build_direct_read(spec: ViewSpec, as_of: str, known_at: str) -> str:
    """Return the columns of `build_rollup_read`, aggregated from the counts that were current at `known_at`."""
    context = ReadContext(ReadTime(as_of, None), uses_rollup=False, uses_events=True)
    conditions = [f"h.day < {as_of}"]
    context.user_first_day = "p.first_day"
    if spec.is_by_user:  # One user at a time, so that a filter or a join on user_id uses an index.
        conditions.append("h.user_key = s.user_key")
        known_first_day = "lifetime.first_day" if spec.dimension else "p.first_day"
        context.user_first_day = (
            f"CASE WHEN s.first_day < tb_private.kept_from() THEN s.first_day ELSE {known_first_day} END"
        )
    projection = Projection(spec, context, user_key="s.user_key", user_id="s.user_id", dimension="p.dimension")
    events = build_stored_events(spec, EventFilter(conditions, known_at=known_at))
    source = f"({aggregate_events(context, events, spec.dimension)}) AS p"
    if spec.is_by_user:
        source = f"tb.stored_users AS s CROSS JOIN LATERAL {source}"
        if spec.has_change and spec.dimension:
            source += f"""
                CROSS JOIN LATERAL (
                    SELECT min(h.day) AS first_day FROM tb.count_history AS h
                    WHERE h.user_key = s.user_key AND {build_known_condition("h", known_at)}
                ) AS lifetime
            """
    is_known = "true" if spec.dimension else f"{context.user_first_day} < {as_of}"
    return projection.build_query(source, is_known, known_at)


def aggregate_events(context: ReadContext, events: str, dimension: str | None, condition: str = "true") -> str:
    """Return the query for `p`: one row, or one for each value of `dimension`, over the `events` in `condition`."""
    aggregates = [f"{sql} AS {alias}" for sql, alias in context.aggregates.items()]
    columns = ", ".join(["min(e.day) AS first_day", "min(e.user_key) AS user_key", *aggregates])
    if dimension is None:
        return f"SELECT {columns} FROM ({events}) AS e WHERE {condition}"
    key = build_dimension_sql(dimension)
    return (
        f"SELECT {key} AS dimension, {columns} FROM ({events}) AS e WHERE {key} IS NOT NULL AND {condition} GROUP BY 1"
    )
