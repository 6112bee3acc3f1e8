"""The queries that read a real-time view as of a moment.

Each is one statement over the rollup and the pending pushes, which a refresh changes in one transaction. So an event
is in exactly one of them. On Citus both are on the coordinator, because shards share no snapshot with it.
"""

from tbstore.db.compiler.events import EventFilter, build_arrived_events, build_pending_events
from tbstore.db.compiler.names import build_dimension_sql
from tbstore.db.compiler.projection import Projection, format_columns, join_columns
from tbstore.db.compiler.reads import aggregate_events
from tbstore.db.compiler.rollups import Rollup
from tbstore.db.compiler.series import TIME, ReadContext
from tbstore.db.compiler.specs import ViewSpec
from tbstore.db.compiler.windows import ReadTime


def list_key_columns(spec: ViewSpec) -> list[str]:
    return ["user_id"] * spec.is_by_user + ["dimension"] * bool(spec.dimension)


def build_key_query(rollup: Rollup) -> str:
    """Return a query for the keys of the rollup and of the pending events, as `build_realtime_read` takes them."""
    spec = rollup.spec
    pending_keys = ["e.user_id"] * spec.is_by_user + ([build_dimension_sql(spec.dimension)] if spec.dimension else [])
    category_join = "JOIN tb.item_categories USING (item)" if spec.dimension == "category" else ""
    return f"""
        SELECT {", ".join(list_key_columns(spec))} FROM {rollup.table}
        UNION SELECT {", ".join(pending_keys)} FROM (SELECT * FROM tb.pending_events {category_join}) AS e
    """


def build_realtime_read(rollup: Rollup, key_query: str, as_of: str) -> str:
    """Return the columns of `build_rollup_read` for those keys that are known at `as_of`.

    `key_query` has the columns user_id and `dimension`, where the view has them.
    """
    spec = rollup.spec
    context = ReadContext(ReadTime(as_of, spec.zone), uses_rollup=True, uses_events=True)
    user_key = "coalesce(s.user_key, p.user_key)"
    is_pair = spec.is_by_user and spec.dimension
    context.user_first_day = "lifetime.first_day" if is_pair else "least(s.first_day, p.first_day)"
    projection = Projection(spec, context, user_key=user_key, user_id="k.user_id", dimension="k.dimension")
    time_check = _build_time_check(rollup, context, f"s.{rollup.untimed_series.get_array_name(TIME)}")

    conditions = [f"h.event_time < {as_of}", *["h.user_id = k.user_id"] * spec.is_by_user]
    is_entity = f"{build_dimension_sql(spec.dimension)} = k.dimension" if spec.dimension else "true"
    pending = aggregate_events(context, build_pending_events(spec, EventFilter(conditions)), None, is_entity)
    columns = [*["user_key"] * spec.is_by_user, "first_day", "first_time"]
    # array_cat fetches a large array once, where each subscript of the column would fetch it again.
    columns += [f"array_cat({name}, null) AS {name}" for name in rollup.arrays]
    source = f"""
        ({key_query}) AS k {_join_bounds(context)}
        LEFT JOIN LATERAL ({_select_rollup_row(rollup, ", ".join(columns), "k.dimension")} OFFSET 0) AS s ON true
        {join_columns("w", context.subscripts)}
        CROSS JOIN LATERAL ({pending}) AS p
    """
    if is_pair and spec.has_change:
        source += _join_lifetime(user_key, "null")
    is_known = f"(s.first_time < {as_of} OR p.first_day IS NOT NULL OR s.first_day < tb_private.kept_from())"
    return projection.build_query(source, f"{is_known} AND {time_check}")


def build_arrival_read(rollup: Rollup, events: str, as_of: str, known_at: str) -> str:
    """Return the same columns for all keys, from the events that had arrived by `known_at`.

    `events` is the query of `build_scoped_events` for the scope `k.scope`, or a call that returns its rows.
    """
    spec = rollup.spec
    context = ReadContext(ReadTime(as_of, spec.zone), uses_rollup=False, uses_events=True)
    context.user_first_day = "lifetime.first_day" if spec.is_by_user else "p.first_day"
    dimension = "p.dimension" if spec.is_by_user else "k.scope"
    projection = Projection(spec, context, user_key="k.scope", user_id="k.user_id", dimension=dimension)
    untimed_array = rollup.untimed_series.get_array_name(TIME)
    time_check = _build_time_check(rollup, context, f"({_select_rollup_row(rollup, untimed_array, dimension)})")

    scopes = "SELECT item AS scope FROM tb.pairs UNION SELECT item FROM tb.pending_events"
    if spec.is_by_user:
        scopes = """
            SELECT user_id, user_key AS scope FROM tb.stored_users UNION SELECT user_id, user_key FROM tb.pending_events
        """
    aggregated = aggregate_events(
        context, events, spec.dimension if spec.is_by_user else None, f"e.event_time < {as_of}"
    )
    source = f"({scopes}) AS k {_join_bounds(context)} CROSS JOIN LATERAL ({aggregated}) AS p"
    is_known = "p.first_day IS NOT NULL"
    if spec.is_by_user and spec.has_change:
        source += _join_lifetime("k.scope", known_at)
    if spec.dimension is None:
        is_known = f"({is_known} OR tb.read_first_day(k.scope, {known_at}) < tb_private.kept_from())"
    return projection.build_query(source, f"{is_known} AND {time_check}", known_at)


def build_scoped_events(spec: ViewSpec, scope: str, known_at: str) -> str:
    """Return the events of one user_key, or else of one item, that had arrived by `known_at`."""
    condition = f"h.{'user_key' if spec.is_by_user else 'item'} = {scope}"
    return build_arrived_events(spec, EventFilter([condition], known_at=known_at))


def _select_rollup_row(rollup: Rollup, columns: str, dimension: str) -> str:
    conditions = ["stored.user_id = k.user_id"] * rollup.spec.is_by_user
    conditions += [f"stored.dimension = {dimension}"] * bool(rollup.spec.dimension)
    return f"SELECT {columns} FROM {rollup.table} AS stored WHERE {' AND '.join(conditions)}"


def _join_bounds(context: ReadContext) -> str:
    return f"CROSS JOIN LATERAL (SELECT {format_columns(context.bounds)} OFFSET 0) AS b"


def _join_lifetime(user_key: str, known_at: str) -> str:
    return f" CROSS JOIN LATERAL (SELECT tb.read_first_day({user_key}, {known_at}) AS first_day OFFSET 0) AS lifetime"


def _build_time_check(rollup: Rollup, context: ReadContext, untimed_ends: str) -> str:
    """Return a condition that fails if a window starts or ends among events whose times were not kept."""
    time = context.time
    bounds = {time.as_of: None}
    for column in rollup.spec.columns.values():
        if column.aggregate:
            start, end = time.build_window(column.aggregate.length, column.aggregate.offset)
            is_midnight = column.aggregate.length is None or column.aggregate.length.unit == "d"
            bounds |= dict.fromkeys([end] if is_midnight or start is None else [start, end])
    bound_list = ", ".join(map(context.register_bound, bounds))
    return f"tb_private.check_event_times({untimed_ends}, ARRAY[{bound_list}], {time.quote_zone()}) IS NOT false"
