"""Runs the validator as a prepared statement. For a few rows, planning its query takes ten times as long as running it.

DuckDB plans a statement again if it reads a table, so the rows are passed as parameters: one list for each column.
A single row is passed as scalars, which is faster still.
"""

import threading
from typing import Any

import pyarrow as pa

from tbstore.events.duckdb_utils import DuckDBConnection, quote_identifier, quote_literal
from tbstore.events.options import LoadOptions
from tbstore.events.validation.expressions import Binder
from tbstore.events.validation.relation import Relation
from tbstore.events.validation.rows import DayLimits, build_row_validator

# The types whose values survive a conversion to text and back.
TYPE_PREDICATES = (
    pa.types.is_string,
    pa.types.is_large_string,
    pa.types.is_boolean,
    pa.types.is_integer,
    pa.types.is_float32,
    pa.types.is_float64,
    pa.types.is_date32,
    pa.types.is_timestamp,
)


def format_arguments(table: pa.Table) -> str | None:
    """Return SQL for the strings of each column of `table`, or None if a value has no exact literal."""
    arguments = []
    for column in table.columns:
        if not any(has_type(column.type) for has_type in TYPE_PREDICATES):
            return None
        is_zoned = pa.types.is_timestamp(column.type) and column.type.tz
        values = column.cast(pa.timestamp(column.type.unit, "UTC")) if is_zoned else column
        texts = values.cast(pa.string()).to_pylist()
        literals = ("NULL::VARCHAR" if text is None else quote_literal(text) for text in texts)
        arguments.append(next(literals) if len(table) == 1 else f"[{', '.join(literals)}]")
    sql = ", ".join(arguments)
    return None if "\0" in sql else sql


class PreparedValidator:
    """Validates rows that are cast to `schema`. It owns `cursor`, and can be shared between threads."""

    def __init__(
        self,
        cursor: DuckDBConnection,
        schema: pa.Schema,
        options: LoadOptions,
        store_zone: str,
        limits: DayLimits,
        *,
        is_single_row: bool,
    ) -> None:
        self._cursor = cursor
        self._lock = threading.Lock()
        self._column_names: list[str] = []
        cursor.register("no_rows", schema.empty_table())
        relation = Relation(cursor, "no_rows", schema.names)
        binder = Binder(relation, options, "The push", is_sampled=False)
        self.validator = build_row_validator(binder, options, store_zone, limits)
        parameter = "${}::VARCHAR" if is_single_row else "unnest(${}::VARCHAR[])"
        columns = (
            f"try_cast({parameter.format(number)} AS {relation.columns[name].type}) AS {quote_identifier(name)}"
            for number, name in enumerate(schema.names, start=1)
        )
        rows = self.validator.build_query(relation.build_scan(f"(SELECT {', '.join(columns)})"), check_ids=True)
        cursor.execute(f"PREPARE validate_rows AS SELECT {self.validator.build_select_list()} FROM {rows}")

    def validate_rows(self, arguments: str) -> pa.Table:
        """Return the rows in `arguments`, from `format_arguments`, as `RowValidator.build_select_list` gives them."""
        with self._lock:
            return self._cursor.sql(f"EXECUTE validate_rows({arguments})").to_arrow_table()

    def validate_records(self, arguments: str) -> list[dict[str, Any]]:
        """Do `validate_rows`, and return Python objects."""
        with self._lock:
            result = self._cursor.execute(f"EXECUTE validate_rows({arguments})")
            self._column_names = self._column_names or [column[0] for column in result.description]
            return [dict(zip(self._column_names, row, strict=True)) for row in result.fetchall()]
