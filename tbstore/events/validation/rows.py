"""Builds the SQL that classifies each row of a scan as an event, a skipped row or an invalid row."""

from dataclasses import dataclass
from datetime import date

from tbstore.errors import LoadError
from tbstore.events import zones
from tbstore.events.columns import find_currency_in_name
from tbstore.events.currency_codes import CODES_WITHOUT_DECIMALS
from tbstore.events.duckdb_utils import MAX_EXACT_INTEGER_BY_TYPE, quote_literal
from tbstore.events.options import LoadOptions
from tbstore.events.readers.workbooks import ERROR_CELL_PREFIX
from tbstore.events.validation import currencies, numbers
from tbstore.events.validation.expressions import Binder, Check, Expression, PlainCastCheck, build_constant
from tbstore.events.validation.placeholders import EXPORTED_NULLS
from tbstore.events.validation.times import (
    build_day_sql,
    build_timestamp_sql,
    get_max_event_day,
    select_source_zone,
)
from tbstore.utils.days import EPOCH
from tbstore.utils.ids import MAX_ID_BYTES

# Exporters write 1970-01-01 or earlier for a missing date, and time zone conversion can shift that by a day.
MIN_EVENT_DAY = date(1970, 1, 3)
MAX_EVENT_COUNT = 2**31 - 1
MAX_EVENT_VALUE = 1e100  # Keeps sums of values finite.
ROUNDED_ID_PATTERN = r"-?\d(\.\d+)?[eE]\+[1-9]\d"  # For example, 8.8453E+18.
MIN_OPAQUE_ID_BYTES = 32  # Longer than any rounded number or formula error.
FORMULA_ERRORS = "('#REF!', '#VALUE!', '#NAME?', '#DIV/0!', '#NUM!', '#NULL!', '#SPILL!', '#CALC!', '#ERROR!')"
FORMULA_ERROR_MESSAGE = "comes from a formula that failed"

# A row's status is one of these, or the index in RowValidator.rules of the first check that it fails.
# NO_USER, ERASED and TOTAL are assigned after the ids are normalized, and override every status except FILTERED.
EVENT, FILTERED, ZERO_COUNT, TOO_EARLY, NO_USER, ERASED, TOTAL = range(-1, -8, -1)
USER_STATUSES = (NO_USER, ERASED, TOTAL)
SKIP_REASONS = {
    FILTERED: "left out by --where",
    NO_USER: "no user",
    ERASED: "the user was erased or opted out",
    TOTAL: "a total of other rows",
    ZERO_COUNT: "a count of zero",
    TOO_EARLY: "before --since, or before the first day that the store keeps",
}
MAX_SHOWN_VALUE_LENGTH = 80
STRING_FIELDS = ("user", "event_type", "item", "event_id", "attributes", "currency")


@dataclass(frozen=True)
class DayLimits:
    kept_from: date | None = None  # Rows before this day are skipped.
    outliers_after: date | None = None  # Rows after this day are invalid.
    days_without_ids: tuple[date, ...] = ()  # On these days, event ids are dropped.


@dataclass(frozen=True)
class RowValidator:
    # Each projection maps field names to SQL, and may use the fields of earlier ones. They are nested subqueries
    # because, within one SELECT, DuckDB would evaluate a field again for each reference.
    projections: list[dict[str, str]]
    # Checks and (predicate, status) pairs. The first rule whose predicate is true determines the row's status.
    rules: list[Check | tuple[str, int]]
    source_zone: str | None = None  # The session's time zone for its queries.

    @property
    def plain_cast_statuses(self) -> list[int]:
        return [status for status, check in self.checks_by_status.items() if isinstance(check, PlainCastCheck)]

    @property
    def checks_by_status(self) -> dict[int, Check]:
        return {index: rule for index, rule in enumerate(self.rules) if isinstance(rule, Check)}

    def has_field(self, field: str) -> bool:
        return any(field in projection for projection in self.projections)

    def build_query(self, scan: str, *, check_ids: bool) -> str:
        """Return a subquery with the columns of `scan`, the event fields (tb_user, tb_day and so on) and tb_status.

        If `check_ids` is false, the IdChecks are omitted, and the caller must apply them to the distinct ids.
        """
        branches = [
            (rule.predicate, index) if isinstance(rule, Check) else rule
            for index, rule in enumerate(self.rules)
            if check_ids or not isinstance(rule, IdCheck)
        ]
        cases = " ".join(f"WHEN {predicate} THEN {status}" for predicate, status in branches)
        query = scan
        for projection in [*self.projections, {"status": f"CASE {cases} ELSE {EVENT} END::SMALLINT"}]:
            fields = ", ".join(f"{sql} AS tb_{field}" for field, sql in projection.items())
            query = f"(SELECT *, {fields} FROM {query})"
        return query

    def build_select_list(self) -> str:
        """Return the columns of an event, over `build_query`. None of them is null."""
        columns = [f"coalesce(tb_{field}, '') AS {field}" for field in STRING_FIELDS if self.has_field(field)]
        if self.has_field("line"):
            columns.append("tb_line AS line")
        return f"""
            {", ".join(columns)}, tb_status AS status, coalesce(epoch_us(tb_instant), 0) AS time, tb_value AS value,
            coalesce(try_cast(tb_day - DATE '{EPOCH}' AS INTEGER), 0) AS day,
            coalesce(try_cast(tb_count AS INTEGER), 0) AS events
        """

    def build_invalid_value_sql(self) -> str:
        """Return SQL, over `build_query`, for the value that failed a row's check."""
        branches = (
            f"WHEN {status} THEN try({check.value_sql})::VARCHAR" for status, check in self.checks_by_status.items()
        )
        return f"CASE tb_status {' '.join(branches)} END"

    def format_error(self, status: int, value: str | None) -> str:
        check = self.checks_by_status[status]
        if value and len(value) > MAX_SHOWN_VALUE_LENGTH:
            value = value[:MAX_SHOWN_VALUE_LENGTH] + "..."
        return f"column {check.column}: {'an empty value' if value is None else repr(value)} {check.error_message}"


class IdCheck(Check):
    """A check that depends on a single id, so it can run once per distinct id instead of once per row."""


def _build_id_rules(field: str) -> dict[str, str]:
    """Return the error message for each predicate under which the id in `field` is invalid."""
    is_rounded = (
        f"CASE WHEN contains({field}, '+') THEN regexp_full_match({field}, {quote_literal(ROUNDED_ID_PATTERN)}) END"
    )
    is_formula_error = f"starts_with({field}, {quote_literal(ERROR_CELL_PREFIX)})"
    # In a CSV export, formula errors are plain strings that would merge many ids into one.
    if field in ("tb_user", "tb_raw_event_id"):
        is_formula_error = f"({is_formula_error} OR {field} IN {FORMULA_ERRORS})"
    rules = {
        is_formula_error: FORMULA_ERROR_MESSAGE,
        is_rounded: "has lost digits, as long numbers do in a spreadsheet. Export ids as text",
    }
    if field == "tb_raw_event_id":  # These run on every row. Only a hash is stored, so any long id is valid.
        return {f"CASE WHEN strlen({field}) < {MIN_OPAQUE_ID_BYTES} THEN {key} END": rules[key] for key in rules}
    if field == "tb_event_type":
        rules["coalesce(trim(tb_event_type), '') = ''"] = "is no event type"
    return {
        f"strlen({field}) > {MAX_ID_BYTES}": f"is over {MAX_ID_BYTES} bytes long",
        f"contains({field}, chr(0))": "holds a NUL character",
    } | rules


def build_invalid_id_predicate(*fields: str) -> str:
    """Return SQL that is true if any of `fields` fails an IdCheck."""
    return " OR ".join(predicate for field in fields for predicate in _build_id_rules(field))


def _build_id_checks(column: Expression, field: str, check_class: type[Check] = IdCheck) -> list[Check]:
    checks = list(column.checks)
    for predicate, error_message in _build_id_rules(field).items():
        checks.append(check_class(predicate, column.label, field, error_message))
    max_exact_integer = MAX_EXACT_INTEGER_BY_TYPE.get(column.type)
    if max_exact_integer:
        is_inexact = f"isfinite({column.sql}) AND abs({column.sql}) >= {max_exact_integer}"
        checks.append(Check(is_inexact, column.label, field, "is a float that has lost digits. Export ids as text"))
    return checks


def _build_time_checks(time: Expression, store_zone: str, outliers_after: date | None) -> list[Check]:
    def build_check(predicate: str, error_message: str) -> Check:
        return Check(predicate, time.label, time.sql, error_message)

    is_unparsed = "tb_day IS NULL OR tb_day < DATE '1000-01-01'"  # DuckDB parses 01/02/24 as a date in the year 1.
    text = f"try({time.sql}::VARCHAR)"
    number = f"try_cast({text} AS DOUBLE)"
    checks = [
        *time.checks,
        build_check(
            f"CASE WHEN {is_unparsed} THEN coalesce(trim({text}), '') = '' END",
            "is not a time. Every event needs one, so leave out rows such as subtotals",
        ),
        build_check(
            f"CASE WHEN {is_unparsed} THEN {number} BETWEEN 25570 AND 80000 END",
            "is not a time. If it is a spreadsheet's count of days, give --time-format excel",
        ),
        build_check(
            f"CASE WHEN {is_unparsed} THEN isfinite({number}) END",
            "is out of range for an epoch (Unix time), and may be truncated. For another format, give --time-format",
        ),
        build_check(
            f"CASE WHEN {is_unparsed} THEN {zones.build_unknown_zone_predicate(text)} END",
            "has a zone with several meanings, or an unknown one. Remove it in --time, as with "
            "regexp_replace(COLUMN, ' [A-Z]+$', ''), and name it with --source-timezone",
        ),
        build_check(is_unparsed, "is not a time. Give its format with --date-order, or --time-format '%d/%m/%Y %H:%M'"),
        build_check(f"tb_day < DATE '{MIN_EVENT_DAY}'", f"is before {MIN_EVENT_DAY}"),
        build_check(f"tb_day > DATE '{get_max_event_day(store_zone)}'", "is in the future"),
    ]
    if outliers_after:
        message = (
            f"is long after nearly all other events, which end on {outliers_after}. If it is right, load it separately"
        )
        checks.append(build_check(f"tb_day > DATE '{outliers_after}'", message))
    return checks


def build_row_validator(binder: Binder, options: LoadOptions, store_zone: str, limits: DayLimits) -> RowValidator:
    """Bind the column options in `options`, whose `user` and `time` must be set, and build the validation rules."""
    assert options.user and options.time
    user = binder.bind_id("user", options.user)
    item = binder.bind_id("item", options.item or "NULL")
    event = build_constant(quote_literal(options.event_type), "VARCHAR")
    if options.event:
        event = binder.bind_id("event", options.event)
    time = binder.bind_id("time", options.time)
    count = binder.bind_number("count", options.count) if options.count else build_constant("1", "DOUBLE")
    value = binder.bind_number("value", options.value) if options.value else build_constant("0", "DOUBLE")
    where = binder.bind_expression("where", options.where) if options.where else build_constant("true", "BOOLEAN")
    if where.type not in ("BOOLEAN", "VARCHAR"):
        raise LoadError(f"--where {options.where!r} is not a condition. Compare it with something.")

    detail_fields, detail_checks, measure_symbols = _bind_details(binder, options)
    currency_labels = []
    if options.currency != "NULL":
        value_labels = _bind_currency(binder, options.currency, value)
        currency_labels = [f"CASE WHEN tb_number <> 0 THEN {label} END" for label in value_labels] + measure_symbols

    # A row whose --user expression fails gets an invalid id, because a row with no user would be skipped.
    user_failures = "".join(f"WHEN {check.predicate} THEN {quote_literal(ERROR_CELL_PREFIX)} " for check in user.checks)
    user_sql = f"try({user.sql})::VARCHAR"
    fields = {
        "user": f"coalesce({user_sql}, CASE {user_failures} END)" if user.checks else user_sql,
        "item": f"try({item.sql})::VARCHAR",
        "event_type": f"try({event.sql})::VARCHAR",
        "instant": f"try({build_timestamp_sql(binder, time, options, store_zone)})",
        "count": f"try({count.sql})",
        "number": f"try({value.sql})",
        **detail_fields,
    }
    derived_fields = {"day": build_day_sql("tb_instant", store_zone), "value": "if(isfinite(tb_number), tb_number, 0)"}
    if currency_labels:
        derived_fields["currency"] = f"concat_ws('{currencies.LABEL_SEPARATOR}', {', '.join(currency_labels)})"
    id_fields = {}
    if options.event_id:
        days = ", ".join(f"DATE '{day}'" for day in limits.days_without_ids)
        id_fields["event_id"] = f"if(tb_day IN ({days}), NULL, tb_raw_event_id)" if days else "tb_raw_event_id"
    if options.has_attributes:
        members = (f"'{name}', tb_attribute_{name}" for name, _ in sorted(options.properties + options.measures))
        # Merging into an empty object removes the null members.
        derived_fields["attributes"] = f"json_merge_patch('{{}}', json_object({', '.join(members)}))::VARCHAR"
    is_invalid_count = (
        f"tb_count IS NULL OR tb_count <> floor(tb_count) OR tb_count NOT BETWEEN 0 AND {MAX_EVENT_COUNT}"
    )
    first_day = max(filter(None, [options.since, limits.kept_from and str(limits.kept_from)]), default=None)
    rules: list[Check | tuple[str, int]] = [
        *where.checks,
        (f"({where.sql}::BOOLEAN AND {binder.relation.filter_sql}) IS NOT true", FILTERED),
        *_build_time_checks(time, store_zone, limits.outliers_after),
        (f"tb_day < DATE '{first_day}'" if first_day else "false", TOO_EARLY),
        *_build_id_checks(user, "tb_user"),
        *_build_id_checks(item, "tb_item"),
        *_build_id_checks(event, "tb_event_type"),
        *count.checks,
        Check(
            is_invalid_count,
            count.label,
            _get_raw_value_sql(count),
            f"is not a whole number from 0 to {MAX_EVENT_COUNT:,}",
        ),
        *_build_number_checks(value, "tb_number"),
        *(map(_build_thousands_check, binder.list_assumed_point_columns(value)) if currency_labels else ()),
        *detail_checks,
        ("tb_count = 0", ZERO_COUNT),
    ]
    projections = list(filter(None, [fields, derived_fields, id_fields]))
    return RowValidator(projections, rules, select_source_zone(binder, time, fields["instant"], options))


def _bind_currency(binder: Binder, column: str | None, value: Expression) -> list[str]:
    """Return SQL for each label of the currency that `value` is in: its symbols, and a currency column."""
    symbols = list(map(numbers.build_currency_sql, value.amount_texts))
    if column is None:
        if not currencies.is_unconverted_amount(value.columns):
            return []
        if codes := list(filter(None, map(find_currency_in_name, value.columns))):
            return [*symbols, quote_literal(codes[0])]
        paths = [label.split(".") for label in value.columns]
        sibling_paths = [".".join([*keys[:length], "currency"]) for keys in paths for length in range(1, len(keys))]
        candidates = [*filter(binder.has_nested_field, sibling_paths), *binder.relation.columns]
        column = currencies.find_currency_column(value.columns, candidates)
        if column is None:
            unit_columns = filter(currencies.is_unit_column, binder.relation.column_names)
            symbols += [currencies.build_unit_currency_sql(binder.relation.columns[name].sql) for name in unit_columns]
    return [*symbols, f"try({binder.bind_expression('currency', column).sql})::VARCHAR"] if column else symbols


def _build_thousands_check(column: Expression) -> Check:
    """Return the check that an amount such as 12.000 is not in a currency that is written without decimals."""
    predicate = rf"""CASE WHEN {column.sql} LIKE '%.___' THEN
        regexp_matches({column.sql}, '^\D*[1-9]\d?\d?\.\d+$')
        AND regexp_matches(tb_currency, '(?i){"|".join(CODES_WITHOUT_DECIMALS)}')
    END"""
    error_message = (
        "is in a currency with no decimals. Say --decimal comma if the dot marks thousands, or --decimal point"
    )
    return Check(predicate, column.label, column.sql, error_message)


def _build_number_checks(number: Expression, field: str) -> list[Check]:
    is_too_large = f"NOT isnan({field}) AND abs({field}) > {MAX_EVENT_VALUE}"
    return [*number.checks, Check(is_too_large, number.label, _get_raw_value_sql(number), "is too large")]


def _bind_details(binder: Binder, options: LoadOptions) -> tuple[dict[str, str], list[Check], list[str]]:
    """Return the fields and checks for the event id, the properties and the measures, and the measures' symbols."""
    fields = {}
    checks = []
    symbols: list[str] = []
    if options.event_id:
        event_id = binder.bind_id("event-id", options.event_id)
        fields["raw_event_id"] = f"try({event_id.sql})::VARCHAR"
        checks += _build_id_checks(event_id, "tb_raw_event_id", Check)
        # The elements of a list share an id from outside it, and two of them can have the same item.
        if line_keys := binder.relation.line_keys[event_id.list_depth :]:
            fields["line"] = f"(hash({', '.join(line_keys)}) >> 1)::BIGINT"
    for name, spec in options.properties:
        text = binder.bind_id("property", spec)
        normalized = rf"regexp_replace(nfc_normalize(trim(try({text.sql})::VARCHAR)), '^(-?(?:0|[1-9]\d*))\.0$', '\1')"
        null_values = ", ".join(map(quote_literal, ["", *EXPORTED_NULLS]))
        fields[f"attribute_{name}"] = (
            f"CASE WHEN trim(try({text.sql})::VARCHAR) NOT IN ({null_values}) THEN {normalized} END"
        )
        checks += _build_id_checks(text, f"tb_attribute_{name}", Check)
    for name, spec in options.measures:
        number = binder.bind_number("measure", spec)
        fields[f"attribute_{name}"] = f"nullif(try({number.sql}), 'nan'::DOUBLE)"
        checks += _build_number_checks(number, f"tb_attribute_{name}")
        symbols += map(numbers.build_currency_sql, number.amount_texts)
    return fields, checks, symbols


def _get_raw_value_sql(number: Expression) -> str:
    """Return SQL for `number` before its cast to DOUBLE, so that errors show the value as it is in the file."""
    return next((check.value_sql for check in number.checks if check.column == number.label), number.sql)
