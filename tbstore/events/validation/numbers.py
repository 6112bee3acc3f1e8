"""Builds SQL that parses locale-formatted numbers and amounts, such as 1.234,5 or $1,234.50 or (12.00)."""

import re

from tbstore.events.currency_codes import CODES, CODES_BY_SYMBOL
from tbstore.events.duckdb_utils import quote_literal

SEPARATORS_BY_STYLE = {"point": (".", ","), "comma": (",", ".")}  # (decimal separator, thousands separator)
_SPACES = " \u00a0\u2009\u202f"
_GROUP_SEPARATORS = _SPACES + "'\u2019"  # These separate thousands in either style.
_DASHES = "\u2212\u2013\u2014-"  # The minus sign, the en and em dashes, and the hyphen.
_GAP = f"[{_SPACES}\t\u200e\u200f]*"  # With the direction marks that surround an amount in some locales.
_SYMBOLS = sorted([*CODES, *CODES_BY_SYMBOL], key=lambda symbol: (-len(symbol), symbol))
_CURRENCY = rf"(?:{'|'.join(map(re.escape, _SYMBOLS))})\.?"
_ZERO_CENTS = f"[.,][{_DASHES}]{{1,2}}"  # 12,- is twelve, and not negative.
# These currencies are written with a decimal point, so $1,250 is not ambiguous.
_POINT_CURRENCY_PATTERN = quote_literal(r"[$£¥￥₹₩] ?-?[1-9]\d{0,2},\d{3}\)?$")


def _build_digits_pattern(style: str) -> str:
    decimal, thousands = SEPARATORS_BY_STYLE[style]
    grouped_digits = rf"[1-9]\d{{0,2}}(?:[{thousands}{_GROUP_SEPARATORS}]\d{{3}})+"
    if style == "point":
        grouped_digits += r"|[1-9]\d?(?:,\d\d)+,\d{3}"  # Lakhs and crores: 12,34,567.
    return rf"(?:(?:{grouped_digits}|\d+)(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?"


def _build_amount_predicate(value_sql: str, style: str) -> str:
    """Return SQL that is true if `value_sql` is a number in `style`, with at most one sign, or a dash for zero."""
    digits = f"{_build_digits_pattern(style)}(?:{_ZERO_CENTS})?"
    currency = f"{_GAP}(?:¤{_GAP}){{0,2}}"
    sign = f"[+{_DASHES}]"
    forms = [
        f"(?:{sign}{currency})?{digits}",
        f"{digits}{currency}(?:{sign}|(?i:[CD]R)\\.?)",
        f"\\({currency}{digits}{currency}\\)",
        f"[{_DASHES}]",
    ]
    # Spreadsheet exports put an apostrophe before a minus sign, so that the cell is not run as a formula.
    pattern = f"{_GAP}'?{currency}(?:{'|'.join(forms)}){currency}"
    return f"regexp_full_match({_mask_currencies(value_sql)}, {quote_literal(pattern)})"


def _mask_currencies(value_sql: str) -> str:
    """Return SQL that replaces each currency with ¤, which keeps the list of currencies out of the other patterns."""
    pattern = quote_literal(rf"(?i)(^|[^\pL]){_CURRENCY}([^\pL]|$)")
    return rf"regexp_replace(regexp_replace({value_sql}, {pattern}, '\1¤\2'), {pattern}, '\1¤\2')"


def build_currency_sql(value_sql: str) -> str:
    """Return SQL for the currency symbol or code in `value_sql`, or ''. A code takes precedence, as in $5 CAD."""
    code_pattern = quote_literal(rf"(?i)(?:^|[^\pL])({'|'.join(sorted(CODES))})(?:[^\pL]|$)")
    symbol_pattern = quote_literal(rf"(?i)(?:^|[^\pL])({_CURRENCY})(?:[^\pL]|$)")
    return f"""CASE WHEN regexp_matches({value_sql}, '[\\pL\\p{{Sc}}]') THEN coalesce(
        nullif(regexp_extract({value_sql}, {code_pattern}, 1), ''), regexp_extract({value_sql}, {symbol_pattern}, 1)
    ) END"""


def build_number_sql(value_sql: str, style: str | None) -> str:
    """Return SQL that parses `value_sql` to a DOUBLE or NULL. If `style` is None, it is a much faster plain cast."""
    if style is None:
        return f"try_cast({value_sql} AS DOUBLE)"
    decimal, thousands = SEPARATORS_BY_STYLE[style]

    def cast_digits(digits_sql: str) -> str:
        # Map the decimal separator to ".", and delete the thousands separators.
        separators = quote_literal(decimal + thousands + _GROUP_SEPARATORS)
        return f"try_cast(translate({digits_sql}, {separators}, '.') AS DOUBLE)"

    digits_pattern = _build_digits_pattern(style)
    # The dot of "Rs.5" belongs to the symbol.
    extraction_pattern = quote_literal(rf"^(?:\D*\pL\.)?\D*?({digits_pattern})\D*$")
    digits_sql = f"regexp_extract({value_sql}, {extraction_pattern}, 1)"
    # On a customer's account, a debit (DR) is a sale and a credit (CR) is a refund.
    negative_pattern = rf"\(|^\D*[{_DASHES}]|(?:\d|[^\d.,{_DASHES}]|\pL\.)[{_DASHES}]\D*$|(?i:(?:^|\PL)CR\.?(?:\PL|$))"
    return f"""CASE
        WHEN regexp_full_match({value_sql}, {quote_literal("-?" + digits_pattern)}) THEN {cast_digits(value_sql)}
        WHEN {_build_amount_predicate(value_sql, style)} THEN coalesce(
            {cast_digits(digits_sql)} * if(regexp_matches({value_sql}, {quote_literal(negative_pattern)}), -1, 1), 0
        )
    END"""


def build_localized_number_predicate(value_sql: str) -> str:
    """Return SQL that is true if `value_sql` fails a plain cast, but is an amount in either style."""
    point = _build_amount_predicate(value_sql, "point")
    comma = _build_amount_predicate(value_sql, "comma")
    return f"CASE WHEN try_cast({value_sql} AS DOUBLE) IS NULL THEN {point} OR {comma} END"


def build_decimal_style_query(value_sql: str) -> str:
    """Return a query over `all_rows` for the counts of point-only and comma-only values, and one ambiguous value."""
    return rf"""
        SELECT sum(row_count) FILTER (is_point AND NOT is_comma), sum(row_count) FILTER (is_comma AND NOT is_point),
            min(example) FILTER (is_point AND is_comma AND regexp_matches(example, '\d[.,]\d'))
        FROM (
            SELECT *, {_build_amount_predicate("example", "point")} AS is_point,
                {_build_amount_predicate("example", "comma")}
                    AND NOT regexp_matches(example, {_POINT_CURRENCY_PATTERN}) AS is_comma
            FROM (
                SELECT min({value_sql}) AS example, count(*) AS row_count
                FROM all_rows GROUP BY translate({value_sql}, '23456789', '11111111')
            )
        )
    """
