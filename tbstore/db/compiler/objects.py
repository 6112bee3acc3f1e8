"""The statements that create a declared view's SQL interface over its rollup."""

import json
from collections.abc import Mapping, Sequence

from tbstore.db.compiler import realtime
from tbstore.db.compiler.definitions import FEATURE_SCHEMA
from tbstore.db.compiler.events import list_event_column_types
from tbstore.db.compiler.reads import build_direct_read, build_rollup_read
from tbstore.db.compiler.rollups import ROLLUP_SCHEMA, Rollup
from tbstore.db.compiler.specs import ViewSpec
from tbstore.db.compiler.terms import quote_identifier, quote_literal


def format_view_name(name: str) -> str:
    return f"{FEATURE_SCHEMA}.{name}"


def format_online_name(name: str) -> str:
    """Return the name of the public view's rows with user_key, by which Citus routes a read.

    For a real-time view it names a function of a time and one row's keys.
    """
    return f"{ROLLUP_SCHEMA}.{name}_online"


def format_events_name(name: str) -> str:
    return f"{ROLLUP_SCHEMA}.{name}_events"


def format_key_marker(keys: Sequence[str]) -> str:
    """Return a column of the online view. A read that names it fails once the view has other keys."""
    return quote_identifier(f"keys: {', '.join(keys)}")


def list_column_types(spec: ViewSpec) -> dict[str, str]:
    """Return the type of each column of the public view."""
    as_of_type = "date" if spec.zone is None else "timestamptz"
    feature_types: dict[str, str] = {name: column.data_type for name, column in spec.columns.items()}
    return dict.fromkeys(spec.keys, "text") | {"as_of": as_of_type} | feature_types


def build_interface_statements(rollup: Rollup, column_names: Sequence[str], *, is_distributed: bool) -> list[str]:
    """Return statements that create or replace the views and functions, with the columns in the given order."""
    spec = rollup.spec
    view = format_view_name(spec.name)
    # The catalogue is in reference tables, to which the same restrictions apply.
    reads_shards = is_distributed and (not spec.is_realtime or "catalogue" in spec.dependencies)
    if spec.is_realtime:
        key_query = realtime.build_key_query(rollup)
        current_rows = f"({realtime.build_realtime_read(rollup, key_query, 'statement_timestamp()')}) AS f"
        read = realtime.build_realtime_read(rollup, key_query, "$1")
        statements = [_build_lookup_function(rollup, reads_shards)]
        events = realtime.build_scoped_events(spec, "k.scope", "$2")
        if is_distributed:  # Citus cannot combine sharded and local tables for each row of another query.
            statements.append(_build_events_function(spec))
            events = f"SELECT * FROM {format_events_name(spec.name)}(k.scope, $2)"
        known_read = realtime.build_arrival_read(rollup, events, "$1", "$2")
    else:
        current_rows = f"""
            tb.published_day AS published
            CROSS JOIN LATERAL ({build_rollup_read(spec, rollup.table, "published.day")}) AS f
        """
        read = build_rollup_read(spec, rollup.table, "$1")
        if is_distributed:  # Citus's planner for a single table fails on the join that computes the subscripts.
            day_read = build_rollup_read(spec, rollup.table, "d.day")
            read = f"SELECT f.* FROM unnest(ARRAY[$1]) AS d (day) CROSS JOIN LATERAL ({day_read}) AS f"
        known_read = build_direct_read(spec, "$1", "$2")
        online_rows = f"SELECT f.*, true AS {format_key_marker(spec.keys)} FROM {current_rows}"
        statements = [f"CREATE VIEW {format_online_name(spec.name)} AS {online_rows}"]

    select_list = ", ".join(f"f.{quote_identifier(name)}" for name in column_names)
    statements.append(f"CREATE OR REPLACE VIEW {view} AS SELECT {select_list} FROM {current_rows}")
    statements.append(f"COMMENT ON VIEW {view} IS {quote_literal(spec.definition.description)}")
    for name, column in spec.columns.items():
        comment = column.description or json.dumps(column.parameters, ensure_ascii=False)
        statements.append(f"COMMENT ON COLUMN {view}.{quote_identifier(name)} IS {quote_literal(comment)}")

    # Two overloads, so that the usual call is planned without the larger query of the other.
    as_of = f"as_of {list_column_types(spec)['as_of']}"
    for parameters, query, is_opaque in [
        (as_of, read, reads_shards),
        (f"{as_of}, known_at timestamptz", known_read, is_distributed),
    ]:
        query = f"SELECT {select_list} FROM ({query}) AS f"
        statements.append(_build_function(f"{view}_at({parameters})", f"SETOF {view}", query, is_opaque))
    return statements


def _build_function(signature: str, result_type: str, query: str, reads_shards: bool) -> str:
    """Citus refuses a SQL function that reads a sharded table, as tbstore.db.sql_files explains."""
    language = "plpgsql" if reads_shards else "sql"
    body = f"#variable_conflict use_column\nBEGIN RETURN QUERY {query}; END" if reads_shards else query
    return f"""
        CREATE OR REPLACE FUNCTION {signature} RETURNS {result_type}
        LANGUAGE {language} STABLE PARALLEL SAFE AS {quote_literal(body)}
    """


def _build_table_function(signature: str, column_types: Mapping[str, str], query: str, reads_shards: bool) -> str:
    """The keys of `column_types` are quoted names of columns of `query`."""
    columns = ", ".join(f"{name} {data_type}" for name, data_type in column_types.items())
    select_list = ", ".join(f"f.{name}" for name in column_types)
    return _build_function(signature, f"TABLE ({columns})", f"SELECT {select_list} FROM ({query}) AS f", reads_shards)


def _build_lookup_function(rollup: Rollup, reads_shards: bool) -> str:
    spec = rollup.spec
    marker = format_key_marker(spec.keys)
    keys = ", ".join(f"${number} AS {name}" for number, name in enumerate(realtime.list_key_columns(spec), 2))
    return _build_table_function(
        f"{format_online_name(spec.name)}(timestamptz{', text' * len(spec.keys)})",
        {quote_identifier(name): data_type for name, data_type in list_column_types(spec).items()}
        | {marker: "boolean"},
        f"SELECT *, true AS {marker} FROM ({realtime.build_realtime_read(rollup, f'SELECT {keys}', '$1')}) AS f",
        reads_shards,
    )


def _build_events_function(spec: ViewSpec) -> str:
    return _build_table_function(
        f"{format_events_name(spec.name)}({'bigint' if spec.is_by_user else 'text'}, timestamptz)",
        list_event_column_types(spec),
        realtime.build_scoped_events(spec, "$1", "$2"),
        reads_shards=True,
    )
