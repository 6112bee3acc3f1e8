"""Infers an attribute's type, and builds the DuckDB SQL that parses its values."""

import re
from dataclasses import replace
from typing import NamedTuple

from duckdb.sqltypes import VARCHAR

from tbstore.db.queries.features.user_attributes import AttributeType
from tbstore.errors import LoadError
from tbstore.events.duckdb_utils import DuckDBConnection, quote_identifier, quote_literal
from tbstore.events.options import LoadOptions
from tbstore.events.readers.workbooks import ERROR_CELL_PREFIX
from tbstore.events.validation import times
from tbstore.events.validation.expressions import Binder
from tbstore.events.validation.relation import Column, Relation
from tbstore.events.validation.rows import FORMULA_ERROR_MESSAGE, MAX_EVENT_VALUE, MAX_SHOWN_VALUE_LENGTH
from tbstore.features.attributes.reading import InputTable, get_input_identifier
from tbstore.utils.ids import NULL_MARKERS

MAX_TEXT_BYTES = 10_000
# In text, NA can be Namibia and None a tier. In a column of another type they mean that there is no value.
TEXT_NULL_MARKERS = NULL_MARKERS - {"none", "nil"}
TYPED_NULL_MARKERS = NULL_MARKERS | {"na", "nat"}
TRUE_WORDS = ("true", "t", "yes", "y", "1", "1.0")
FALSE_WORDS = ("false", "f", "no", "n", "0", "0.0")
MAX_FLAG_VALUE_COUNT = 32  # Of distinct spellings.
TYPE_DESCRIPTIONS = {"float8": "a number", "boolean": "true or false", "date": "a date"}

# The names under which digits are an identifier, and those under which 0 and 1 are a flag.
IDENTIFIER_NAME_PATTERN = (
    r"(.*_)?(id|code|number|no|nr|zip|zipcode|postcode|postal|plz|(tele|cell)?phone|telefon|mobile|tel|fax|msisdn)"
    r"(_?\d+)?|(phone|tel)_(home|work)"
)
FLAG_NAME_PATTERN = r"(is|has)_.*|(.*_)?(consent(ed)?|opt(ed)?_?(in|out)|(un)?subscribed|flag)(_.*)?"
# Digits in groups with plain spaces and no decimals can be a phone number.
DIGITS_PATTERN = r"(\d{1,3}([.,'\x{a0}\x{202f}]\d{2,3})*[.,'\x{a0}\x{202f}]\d{3}|\d*)([.,]\d+)?|\d{1,3}( \d{3})+[.,]\d+"
NUMBER_PATTERN = rf"[-(]?[$€£]?-?({DIGITS_PATTERN})([eE][-+]?\d+)?( ?[$€£])?\)?"
LEADING_ZERO_PATTERN = r"0\d.*"
# A phone number, or any integer that long, is far more often an identifier than a quantity.
LONG_INTEGER_PATTERN = r"\d{10,}(\.0)?"
MONTH_PATTERN = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
DATE_PATTERN = (
    r"(\d{4}[-/]\d\d?[-/]\d\d?|"
    rf"(\d\d?[-/.]\d\d?[-/.]|\d\d?[- ]{MONTH_PATTERN}[- ]|{MONTH_PATTERN} \d\d?,? )\d{{4}})([T ]\d\d?:\d\d.*)?"
)
DAY_AND_MONTH_PATTERN = r"^(\d\d?)[-/.](\d\d?)[-/.]\d{4}"


class ParsedColumn(NamedTuple):
    data_type: AttributeType
    sql: str  # Over input_rows.


class ValueParser:
    """Parses the columns of input_rows, and raises LoadError for the first value that does not fit."""

    def __init__(self, database: DuckDBConnection, table: InputTable, options: LoadOptions, store_zone: str) -> None:
        self._database = database
        self._table = table
        self._options = options
        self._store_zone = store_zone

    def reject_rows(self, column: str, predicate: str, error_message: str) -> None:
        """Raise LoadError if `predicate` is true for a row of input_rows."""
        query = f"SELECT rowid, {get_input_identifier(column)} FROM input_rows WHERE {predicate} ORDER BY rowid LIMIT 1"
        for row_index, value in self._database.execute(query).fetchall():
            raise LoadError(
                f"{self._table.name}, row {row_index + 1}, column {column}: "
                f"{value[:MAX_SHOWN_VALUE_LENGTH]!r} {error_message}."
            )

    def infer_type(self, name: str, column: str) -> AttributeType | None:
        """Return the type that all values of `column` have, or None if it has no value."""
        value = _build_value_sql(column, TYPED_NULL_MARKERS)
        [(examples, is_number, is_date, has_identifier)] = self._database.execute(f"""
            SELECT min(value, {MAX_FLAG_VALUE_COUNT + 1}),
                bool_and(regexp_full_match(value, {quote_literal(NUMBER_PATTERN)}) AND regexp_matches(value, '\\d')),
                bool_and(regexp_full_match(value, {quote_literal(DATE_PATTERN)})),
                bool_or(regexp_full_match(value, {quote_literal(f"{LEADING_ZERO_PATTERN}|{LONG_INTEGER_PATTERN}")}))
            FROM (SELECT {value} AS value FROM (SELECT DISTINCT {get_input_identifier(column)} FROM input_rows))
            WHERE value IS NOT NULL
        """).fetchall()
        if not examples:
            query = f"FROM input_rows WHERE {_build_value_sql(column, TEXT_NULL_MARKERS)} IS NOT NULL LIMIT 1"
            return "text" if self._database.execute(query).fetchall() else None
        if len(examples) <= MAX_FLAG_VALUE_COUNT and _is_boolean(name, examples):
            return "boolean"
        if is_date:
            return "date"
        is_declared_text = self._table.parquet_types.get(column) == "VARCHAR"
        is_identifier = has_identifier or re.fullmatch(IDENTIFIER_NAME_PATTERN, name)
        return "float8" if is_number and not (is_identifier or is_declared_text) else "text"

    def parse_column(self, name: str, column: str, data_type: AttributeType, *, is_explicit: bool) -> ParsedColumn:
        """Parse `column` as `data_type`. `is_explicit` tells whether --type has set that type."""
        if data_type == "text":
            return ParsedColumn(data_type, self._parse_text(name, column))
        value = _build_value_sql(column, TYPED_NULL_MARKERS)
        hint = (
            f", and the attribute {name} has the type {data_type}. Correct the value, or load it with "
            f"--type {name}=text, after `tbstore users drop {name}` if it is stored"
        )
        if data_type == "boolean":
            word = f"lower({value})"
            sql = f"CASE WHEN {word} IN {TRUE_WORDS} THEN true WHEN {word} IN {FALSE_WORDS} THEN false END"
        elif data_type == "date":
            sql = f"{self._parse_time(column)}.day"
        else:
            if not is_explicit:
                has_leading_zero = f"regexp_full_match({value}, {quote_literal(LEADING_ZERO_PATTERN)})"
                self.reject_rows(column, has_leading_zero, f"would lose its leading zero{hint}")
            number = self._create_binder(column).bind_number("attribute", column)
            sql = f"CASE WHEN abs({number.sql}) <= {MAX_EVENT_VALUE} THEN {number.sql} END"
        self.reject_rows(
            column, f"{value} IS NOT NULL AND {sql} IS NULL", f"is not {TYPE_DESCRIPTIONS[data_type]}{hint}"
        )
        return ParsedColumn(data_type, sql)

    def parse_valid_from(self, column: str) -> str:
        """Return SQL for `column` as in `_parse_time`. Its day is null only where it is empty."""
        time_sql = self._parse_time(column)
        is_invalid = f"{_build_value_sql(column, TYPED_NULL_MARKERS)} IS NOT NULL AND {time_sql}.day IS NULL"
        self.reject_rows(column, is_invalid, "is not a day or a time. Write it as YYYY-MM-DD, or give --date-order")
        return time_sql

    def _parse_time(self, column: str) -> str:
        """Return SQL for `column` as a struct of its `day` and `valid_at`. Midnight stands for the whole day.

        Parsing is slow, so each distinct value is parsed once, into a lookup table.
        """
        binder = self._create_binder(column)
        options = replace(self._options, date_order=self._options.date_order or self._infer_date_order(column))
        time_sql = times.build_timestamp_sql(binder, binder.bind_id("valid-from", column), options, self._store_zone)
        text = get_input_identifier(column)
        table = quote_identifier(f"times {column}")
        # DuckDB reads 01/02/24 as a day of the year 1. Tables use 0001-01-01 for "since always".
        self._database.execute(f"""
            CREATE OR REPLACE TABLE {table} AS
            SELECT text, {{day: time::DATE, valid_at: nullif(time, time::DATE::TIMESTAMPTZ)}} AS parsed
            FROM (SELECT {text} AS text, try({time_sql}) AS time FROM (SELECT DISTINCT {text} FROM input_rows))
            WHERE year(time) BETWEEN 1000 AND 9999 OR starts_with(text, '0001-01-0')
        """)
        return f"(SELECT any_value(parsed) FROM {table} WHERE text = {text})"

    def _parse_text(self, name: str, column: str) -> str:
        value = _build_value_sql(column, TEXT_NULL_MARKERS)
        text = get_input_identifier(column)
        is_invalid = f"strlen({text}) > {MAX_TEXT_BYTES} OR contains({text}, chr(0))"
        self.reject_rows(column, is_invalid, f"holds a NUL character, or is over {MAX_TEXT_BYTES:,} bytes long")
        self.reject_rows(column, f"starts_with({text}, {quote_literal(ERROR_CELL_PREFIX)})", FORMULA_ERROR_MESSAGE)
        # pandas turns integers into floats once one is missing. In other text, such as a version, the .0 stays.
        if re.fullmatch(IDENTIFIER_NAME_PATTERN, name) or self._table.parquet_types.get(column) == "DOUBLE":
            value = rf"regexp_replace({value}, '^(-?(0|[1-9]\d*))\.0$', '\1')"
        return f"nfc_normalize({value})"

    def _infer_date_order(self, column: str) -> str | None:
        """Return the order of dates such as 01/02/1960. A load infers it only from days between 1970 and today."""
        pattern = quote_literal(DAY_AND_MONTH_PATTERN)
        value = get_input_identifier(column)
        first, second = (f"try_cast(regexp_extract({value}, {pattern}, {group}) AS INTEGER)" for group in (1, 2))
        query = f"SELECT max({first}), max({second}) FROM (SELECT DISTINCT {value} FROM input_rows)"
        [(max_first, max_second)] = self._database.execute(query).fetchall()
        if max_first is None:
            return None
        if max(max_first, max_second) <= 12:
            message = "could have the day or the month first. Say --date-order dmy or --date-order mdy"
            self.reject_rows(column, f"{first} <> {second}", message)
        return "mdy" if max_second > 12 else "dmy"

    def _create_binder(self, column: str) -> Binder:
        """Return a binder for `column`, whose SQL reads input_rows. Null markers are nulls in it."""
        relation = Relation(self._database, "input_rows", [])
        relation.columns[column] = Column(_build_value_sql(column, TYPED_NULL_MARKERS), VARCHAR)
        return Binder(relation, self._options, self._table.name, separator=self._table.separator, is_sampled=False)


def _build_value_sql(column: str, null_markers: frozenset[str]) -> str:
    """Return SQL for the text of `column`, which is null if it is one of `null_markers`."""
    text = get_input_identifier(column)
    markers = ", ".join(map(quote_literal, sorted(null_markers)))
    return f"CASE WHEN NOT list_contains([{markers}], lower({text})) THEN {text} END"


def _is_boolean(name: str, values: list[str]) -> bool:
    """Return whether the distinct `values` are a flag. A sole NO can be Norway, and a sole F a gender."""
    words = {value.lower() for value in values}
    if not words <= {*TRUE_WORDS, *FALSE_WORDS}:
        return False
    if re.fullmatch(FLAG_NAME_PATTERN, name) or words & {"true", "false", "yes"}:
        return True
    return words in ({"y", "n"}, {"t", "f"}) or (words == {"no"} and values != ["NO"])
