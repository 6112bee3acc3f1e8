"""A view's rollup: a table with the series of each entity, and the procedure that updates it.

A row does not change as time passes, so an update writes only the entities whose events have changed.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from tbstore.db.compiler.events import EventFilter, build_stored_events
from tbstore.db.compiler.functions import build_aggregate_sql
from tbstore.db.compiler.names import build_dimension_sql
from tbstore.db.compiler.series import TIME, Quantity, ReadContext, Series, build_merge_sql, get_axis
from tbstore.db.compiler.specs import ViewSpec, compute_digest
from tbstore.db.compiler.terms import quote_literal
from tbstore.db.compiler.windows import ReadTime

ROLLUP_SCHEMA = "tb_rollups"
PROCEDURE_PREFIX = "update_"
_NAME_PLACEHOLDER = "rollup"


@dataclass(frozen=True)
class Rollup:
    """Its key columns are user_key and `dimension`, where the view has them."""

    spec: ViewSpec

    @cached_property
    def quantities_by_series(self) -> Mapping[Series, set[Quantity]]:
        """What the view's features read."""
        spec = self.spec
        context = ReadContext(ReadTime("as_of", spec.zone), uses_rollup=True, uses_events=spec.is_realtime)
        for column in spec.columns.values():
            if column.aggregate:
                build_aggregate_sql(column.aggregate, context)
        if spec.is_realtime:
            context.quantities_by_series[self.untimed_series].add(TIME)
        return context.quantities_by_series

    @property
    def untimed_series(self) -> Series:
        """The events of any feature that share a daily count with others, and have no time of their own."""
        conditions = sorted({column.aggregate.condition for column in self.spec.columns.values() if column.aggregate})
        return Series(f"e.is_untimed AND ({' OR '.join(conditions) or 'false'})")

    @property
    def is_sharded_by_user(self) -> bool:
        """On Citus. The module realtime says why a real-time rollup is not."""
        return self.spec.is_by_user and not self.spec.is_realtime

    @cached_property
    def name(self) -> str:
        """Changes whenever the table's contents would."""
        return f"{self.spec.name}_{compute_digest(self._build_statements(_NAME_PLACEHOLDER))}"

    @property
    def table(self) -> str:
        return f"{ROLLUP_SCHEMA}.{self.name}"

    def build_table_statements(self) -> list[str]:
        columns = ["user_key bigint NOT NULL", "user_id text NOT NULL"] if self.spec.is_by_user else []
        columns += ["dimension text NOT NULL"] if self.spec.dimension else []
        columns += [f"{name} {data_type}" for name, data_type in self._value_types.items()]
        statements = [
            # The free space lets a day's load update rows with no index writes.
            f"""
            CREATE TABLE {self.table} ({", ".join(columns)}, PRIMARY KEY ({", ".join(self._keys)}))
            WITH (fillfactor = 80, toast_tuple_target = 8160)
            """
        ]
        # Each subscript would decompress the whole array. The planner's samples of it would outlive an erasure.
        settings = [f"ALTER {name} SET STORAGE EXTERNAL, ALTER {name} SET STATISTICS 0" for name in self.arrays]
        statements += [f"ALTER TABLE {self.table} {', '.join(settings)}"] if settings else []
        if self.spec.is_by_user:
            statements.append(f"CREATE INDEX ON {self.table} (user_id{', dimension' if self.spec.dimension else ''})")
        return statements

    def build_procedure_statement(self) -> str:
        """The procedure recomputes each of the keys $1 from its day in $2, or everything if $1 is null.

        A key is a user_key, or else an item. $3 is the earliest of $2, and no stored entry is after the day $4.
        """
        rebuild, update = self._build_statements(self.table)
        body = f"BEGIN IF $1 IS NULL THEN {'; '.join(rebuild)}; ELSE {'; '.join(update)}; END IF; END"
        return f"""
            CREATE PROCEDURE {ROLLUP_SCHEMA}.{PROCEDURE_PREFIX}{self.name}({self._scope_type}[], date[], date, date)
            LANGUAGE plpgsql SET plan_cache_mode = force_custom_plan AS {quote_literal(body)}
        """

    @property
    def _keys(self) -> list[str]:
        return ["user_key"] * self.spec.is_by_user + ["dimension"] * bool(self.spec.dimension)

    @property
    def _scope_type(self) -> str:
        return "bigint" if self.spec.is_by_user else "text"

    @cached_property
    def arrays(self) -> dict[str, tuple[Series, Quantity]]:
        arrays = {
            series.get_array_name(quantity): (series, quantity)
            for series, quantities in self.quantities_by_series.items()
            for quantity in quantities
        }
        return dict(sorted(arrays.items()))

    @property
    def _value_types(self) -> dict[str, str]:
        """The type of each column that is not a key."""
        array_types = {name: f"{quantity.data_type}[]" for name, (_, quantity) in self.arrays.items()}
        return {"first_day": "date", "last_day": "date", "first_time": "timestamptz"} | array_types

    def _build_statements(self, table: str) -> tuple[list[str], list[str]]:
        """Return the statements of a rebuild, and those of an update."""
        scope = f"unnest($1::{self._scope_type}[], $2::date[]) AS scope (key, first_day)"
        event_key = "h.user_key" if self.spec.is_by_user else "h.item"
        scope_filter = EventFilter(
            ["h.day >= $3::date"], f"JOIN {scope} ON scope.key = {event_key} AND h.day >= scope.first_day"
        )
        is_stale = f"scope.first_day <= $4::date AND s.{self._keys[0]} = scope.key"
        truncations = ["last_day = scope.first_day - 1"]
        appends = ["last_day = excluded.last_day"]
        axis = get_axis(self.spec.zone)
        last_kept = "scope.first_day - 1"
        if self.spec.zone is not None:
            last_kept = f"{ReadTime('', self.spec.zone).build_day_start('scope.first_day')} - interval '1 microsecond'"
        for name, (series, quantity) in self.arrays.items():
            prefix = f"s.{name}[:width_bucket({last_kept}, s.{series.get_array_name(axis)})]"
            truncations.append(f"{name} = nullif({prefix}, '{{}}')")  # A bare subscript here crashes Citus 14.
            suffix = f"excluded.{name}"
            if quantity.merge == "running_total":
                suffix = f"tb_private.shift_totals({suffix}, coalesce(s.{name}[cardinality(s.{name})], 0))"
            appends.append(f"{name} = s.{name} || {suffix}")
        rebuild = [f"DELETE FROM {table}", f"INSERT INTO {table} {self._build_query(EventFilter())}"]
        update = [
            f"DELETE FROM {table} AS s USING {scope} WHERE {is_stale} AND s.first_day >= scope.first_day",
            f"""
            UPDATE {table} AS s SET {", ".join(truncations)} FROM {scope}
            WHERE {is_stale} AND s.last_day >= scope.first_day
            """,
            f"""
            INSERT INTO {table} AS s {self._build_query(scope_filter)}
            ON CONFLICT ({", ".join(self._keys)}) DO UPDATE SET {", ".join(appends)}
            """,
        ]
        return rebuild, update

    def _build_query(self, event_filter: EventFilter) -> str:
        """Return the table's columns for the events that `event_filter` selects."""
        events = build_stored_events(self.spec, event_filter)
        # The series that have one entry for each day or time share a pass over the events.
        value_series = sorted(series for series in self.quantities_by_series if series.value)
        passes = " UNION ALL ".join(self._build_pass(events, series) for series in [None, *value_series])
        if value_series:  # Each column is null in all passes but one. A join could be planned as a nested loop.
            keys = ", ".join(self._keys)
            merged = ", ".join(f"max({name}) AS {name}" for name in self._value_types)
            passes = f"SELECT {keys}, {merged} FROM ({passes}) AS passes GROUP BY {keys}"
        source = f"({passes}) AS main"
        first_day = "main.first_day"
        last_day = "main.last_day"
        if self.spec.dimension is None and not event_filter.join:  # A user stays known after their events are pruned.
            source = f"tb.stored_users AS u LEFT JOIN {source} USING (user_key)"
            first_day = "CASE WHEN u.first_day < tb_private.kept_from() THEN u.first_day ELSE main.first_day END"
            last_day = "coalesce(main.last_day, u.first_day)"
        elif self.spec.is_by_user:
            source = f"tb.stored_users AS u JOIN {source} USING (user_key)"
        columns = ["u.user_key", "u.user_id"] if self.spec.is_by_user else []
        columns += ["main.dimension"] if self.spec.dimension else []
        columns += [first_day, last_day, "main.first_time", *self.arrays]
        return f"SELECT {', '.join(columns)} FROM {source} WHERE {first_day} IS NOT NULL"

    def _build_pass(self, events: str, value_series: Series | None) -> str:
        """Aggregate `events` to the arrays of `value_series`, or to those of all series that have no value."""
        arrays = {
            name: (series, quantity)
            for name, (series, quantity) in self.arrays.items()
            if (series if series.value else None) == value_series
        }
        axis = get_axis(self.spec.zone)
        key_columns = ["e.user_key"] if self.spec.is_by_user else []
        conditions = ["true"]
        if self.spec.dimension:
            key_columns.append(build_dimension_sql(self.spec.dimension))
            conditions.append(f"{key_columns[-1]} IS NOT NULL")
        entry_columns = dict(zip(self._keys, key_columns, strict=True)) | {"axis": axis.event_sql}
        if value_series and value_series.value:
            entry_columns["value"] = value_series.value.event_sql
            conditions.append(value_series.condition)

        merged = [f"{sql} AS {name}" for name, sql in entry_columns.items()] + ["max(e.day) AS day"]
        accumulated = [*entry_columns, "day"]
        collected = {name: f"null::{data_type}" for name, data_type in self._value_types.items()}
        if value_series is None:
            collected |= {"first_day": "min(day)", "last_day": "max(day)"}
            collected |= {} if self.spec.zone is None else {"first_time": "min(axis)"}
        for name, (series, quantity) in arrays.items():
            merged.append(f"{build_merge_sql(quantity, 'true' if value_series else series.condition)} AS {name}")
            is_total = quantity.merge == "running_total"
            accumulated.append(f"(sum({name}) OVER entity)::{quantity.data_type} AS {name}" if is_total else name)
            collected[name] = f"array_agg({name}) FILTER (WHERE {series.get_array_name(axis)} IS NOT NULL)"

        keys = ", ".join(self._keys)
        entries = f"""
            SELECT {", ".join(merged)} FROM ({events}) AS e WHERE {" AND ".join(conditions)}
            GROUP BY {", ".join(entry_columns.values())}
        """
        # array_agg keeps the subquery's order. An ORDER BY in each call would sort each entity many times.
        return f"""
            SELECT {keys}, {", ".join(f"{sql} AS {name}" for name, sql in collected.items())} FROM (
                SELECT {", ".join(accumulated)} FROM ({entries}) AS entries
                WINDOW entity AS (PARTITION BY {keys} ORDER BY axis ROWS UNBOUNDED PRECEDING) ORDER BY {keys}, axis
            ) AS sorted GROUP BY {keys}
        """
