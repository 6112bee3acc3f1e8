"""The relation `e`, in which a row stands for `events` equal events, over the daily counts or the pending pushes."""

from collections.abc import Sequence
from typing import NamedTuple

from tbstore.db.compiler.specs import ViewSpec

_HAS_DETAILS = """
num_nonnulls(h.event_values, h.event_counts, h.event_attributes, h.event_times, h.event_sequence) > 0
"""
# unnest in a select list is several times faster than in FROM. It pads the shorter arrays with nulls.
_UNNESTED_COLUMNS = f"""
    h.last_event_at, h.events > 1 AND num_nonnulls(h.event_times, h.event_sequence) = 0 AS is_untimed,
    unnest(CASE WHEN {_HAS_DETAILS} THEN h.event_counts ELSE ARRAY[h.events] END) AS events,
    unnest(CASE WHEN {_HAS_DETAILS} THEN h.event_values ELSE ARRAY[h.value] END) AS value,
    unnest(coalesce(h.event_times, h.event_sequence)) AS event_time,
    unnest(h.event_attributes) AS attributes
"""
_UNNESTED_ARRIVALS = f"""
    h.known_from, unnest(h.event_arrivals) AS received_at,
    unnest(CASE WHEN {_HAS_DETAILS} OR h.events = 1 THEN h.event_keys END) AS event_key
"""
_PADDED_COLUMNS = """
    coalesce(h.events, 1) AS events, coalesce(h.value, 0) AS value,
    coalesce(h.event_time, h.last_event_at) AS event_time, h.attributes, h.is_untimed
"""
_DAILY_COLUMNS = "h.events, h.value, h.last_event_at AS event_time"
_PENDING_COLUMNS = "h.events, h.value, h.event_time, h.attributes, false AS is_untimed"


class EventFilter(NamedTuple):
    """Selects the rows `h`, which have user_id, user_key, item and day."""

    conditions: Sequence[str] = ()
    join: str = ""
    known_at: str | None = None  # An SQL expression whose null means now.


def build_known_condition(alias: str, known_at: str | None) -> str:
    """Return the condition for the rows of `alias`, which has known_from and known_until."""
    if known_at is None:
        return f"{alias}.known_until IS NULL"
    time = f"coalesce({known_at}, 'infinity')"
    return f"{alias}.known_from <= {time} AND ({alias}.known_until > {time}) IS NOT false"


def build_attribute_join(alias: str, user_key: str, day: str, known_at: str | None, *, is_local: bool = False) -> str:
    """Join the user's attributes as of `day`. `is_local` says that Citus runs the query on the coordinator."""
    if is_local:
        attributes = f"tb.read_user_attributes({user_key}, {day}, {known_at or 'null'})"
        return f"CROSS JOIN LATERAL (SELECT {attributes} AS attributes OFFSET 0) AS {alias}"
    return f"""
        LEFT JOIN tb.user_attribute_history AS {alias} ON {alias}.user_key = {user_key}
            AND {day} BETWEEN {alias}.first_day AND {alias}.last_day AND {build_known_condition(alias, known_at)}
    """


def build_stored_events(spec: ViewSpec, event_filter: EventFilter) -> str:
    known_at = event_filter.known_at
    is_known = "h.is_current" if known_at is None else build_known_condition("h", known_at)
    if "details" not in spec.dependencies:
        return _build_query(spec, "tb.count_history", _DAILY_COLUMNS, event_filter, is_known)
    unnested = _build_query(spec, "tb.count_history", _UNNESTED_COLUMNS, event_filter, is_known)
    return f"SELECT {', '.join(_list_shared_columns(spec))}, {_PADDED_COLUMNS} FROM ({unnested}) AS h"


def build_pending_events(spec: ViewSpec, event_filter: EventFilter) -> str:
    return _build_query(spec, "tb.pending_events", _PENDING_COLUMNS, event_filter, "NOT h.is_duplicate")


def build_arrived_events(spec: ViewSpec, event_filter: EventFilter) -> str:
    """Return the events that had been loaded or pushed by known_at. One that had been both is returned once."""
    known_at = f"coalesce({event_filter.known_at}, 'infinity')"
    shared_columns = ", ".join(_list_shared_columns(spec))
    unnested = _build_query(
        spec,
        "tb.count_history",
        f"{_UNNESTED_COLUMNS}, {_UNNESTED_ARRIVALS}",
        event_filter,
        f"(h.known_until > {known_at}) IS NOT false",
    )
    pending_columns = f"{_PENDING_COLUMNS}, h.event_key, h.received_at"
    pending = _build_query(spec, "tb.pending_events", pending_columns, event_filter, f"h.received_at <= {known_at}")
    arrived = f"""
        SELECT {shared_columns}, {_PADDED_COLUMNS}, nullif(h.event_key, 0) AS event_key, h.received_at
        FROM ({unnested}) AS h WHERE coalesce(h.received_at, h.known_from) <= {known_at}
        UNION ALL {pending}
    """
    identity = "user_key, event_type, item, event_key" + (", category" if spec.dimension == "category" else "")
    return f"""
        SELECT * FROM (
            SELECT *, row_number() OVER (PARTITION BY {identity} ORDER BY received_at NULLS FIRST) AS copy_number
            FROM ({arrived}) AS arrived
        ) AS numbered WHERE copy_number = 1 OR event_key IS NULL
    """


def list_event_column_types(spec: ViewSpec) -> dict[str, str]:
    """Return the columns of `e` in a real-time view."""
    shared_types = {"user_key": "bigint", "day": "date", "user_attributes": "jsonb"}
    event_types = {"events": "integer", "value": "float8", "event_time": "timestamptz", "attributes": "jsonb"}
    return {name: shared_types.get(name, "text") for name in _list_shared_columns(spec)} | event_types


def _list_shared_columns(spec: ViewSpec) -> dict[str, str]:
    """Return the SQL, by name, of the columns that all events of one row of the counts have in common."""
    columns = {name: f"h.{name}" for name in ("user_key", "event_type", "item", "day")}
    if "catalogue" in spec.dependencies:
        columns["category"] = "catalogue.category"
    if "attributes" in spec.dependencies:
        columns["user_attributes"] = "history.attributes"
    return columns


def _build_query(spec: ViewSpec, relation: str, event_columns: str, event_filter: EventFilter, is_known: str) -> str:
    joins = [event_filter.join]
    if spec.dimension == "category":  # An event counts for its category at every level.
        joins.append("JOIN tb.item_categories AS catalogue ON catalogue.item = h.item")
    elif "catalogue" in spec.dependencies:
        joins.append("LEFT JOIN tb.items AS catalogue ON catalogue.item = h.item")
    if "attributes" in spec.dependencies:
        is_local = relation == "tb.pending_events"
        joins.append(build_attribute_join("history", "h.user_key", "h.day", event_filter.known_at, is_local=is_local))
    shared_columns = ", ".join(f"{sql} AS {name}" for name, sql in _list_shared_columns(spec).items())
    # The counts of a pruned month stay until no query reads its partition.
    conditions = [is_known, "h.day >= coalesce(tb_private.kept_from(), '-infinity')", *event_filter.conditions]
    return f"""
        SELECT {shared_columns}, {event_columns} FROM {relation} AS h {" ".join(joins)}
        WHERE {" AND ".join(conditions)}
    """
