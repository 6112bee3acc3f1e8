"""Recognizes currencies, finds the column that holds a value's currency, and rejects a mix of them."""

from collections.abc import Collection, Sequence

from tbstore.errors import LoadError
from tbstore.events.columns import split_words
from tbstore.events.currency_codes import CODES, CODES_BY_SYMBOL, CODES_THAT_ARE_WORDS
from tbstore.utils.ids import NULL_MARKERS

LABEL_SEPARATOR = "|"
_CURRENCY_WORDS = {"currency", "currencycode", "ccy", "curr", "devise", "moneda", "moeda", "valuta", "währung"}
_NEUTRAL_WORDS = {"code", "iso", "id", "preset"}
_CONVERSION_WORDS = {"fx", "exchange", "exchangerate", "fxrate"}
_UNIT_WORDS = {"unit", "units", "uom", "denomination", "cur"}
_QUANTITY_WORDS = {"quantity", "qty", "units"}


def is_unconverted_amount(value_columns: Sequence[str]) -> bool:
    """Return whether a value that is computed from `value_columns` can be money in each row's own currency."""
    word_sets = [set(split_words(column)) for column in value_columns]
    reads_rate = any(words & (_CURRENCY_WORDS | _CONVERSION_WORDS) or words == {"rate"} for words in word_sets)
    is_converted = reads_rate and len(value_columns) > 1
    return not is_converted and not all(words & _QUANTITY_WORDS for words in word_sets)


def find_currency_column(value_columns: Sequence[str], columns: Sequence[str]) -> str | None:
    """Return the currency column whose name fits best: "Converted Currency" for "Converted Amount"."""
    value_words = {word for column in value_columns for word in split_words(column)}
    scores = {}
    for column in columns:
        words = set(split_words(column))
        if words & _CURRENCY_WORDS and not words & {"rate", "amount", "value"} and column not in value_columns:
            qualifiers = words - _CURRENCY_WORDS - _NEUTRAL_WORDS
            scores[column] = (len(qualifiers & value_words) - len(qualifiers - value_words), "preset" in words)
    return max(scores, key=scores.__getitem__, default=None)


def is_unit_column(column: str) -> bool:
    """Return whether `column` has a name such as "unit" or "price_unit", which can hold currencies or other units."""
    words = [word for word in split_words(column) if word not in _NEUTRAL_WORDS]
    return bool(words) and words[-1] in _UNIT_WORDS


def build_unit_currency_sql(unit_sql: str) -> str:
    """Return SQL for `unit_sql` if it is a currency, and '' for another unit, such as "kgs" or "cup"."""
    labels = "|".join(sorted(CODES - CODES_THAT_ARE_WORDS))
    return rf"regexp_extract(upper(trim({unit_sql}::VARCHAR)), '^({labels}|\p{{Sc}})$')"


def parse_labels(row_labels: Collection[str]) -> set[str]:
    """Return the distinct currencies in `row_labels`, each of which joins one row's with LABEL_SEPARATOR."""
    labels = {label.strip().rstrip(".").upper() for text in row_labels for label in text.split(LABEL_SEPARATOR)}
    return {label for label in labels if label.lower() not in NULL_MARKERS}


def is_mixed(labels: Collection[str]) -> bool:
    """Return whether no single currency fits all `labels`. "$" fits "USD", and "US$" does not fit "CAD"."""
    for symbol in "$¥":  # A locale writes its own currency with the bare symbol, and others with a prefix.
        if symbol in labels and any(label != symbol and symbol in label for label in labels):
            return True
    names = {label for label in labels if label not in CODES_BY_SYMBOL}
    code_sets = [set(CODES_BY_SYMBOL[label].split()) for label in labels if label in CODES_BY_SYMBOL]
    return len(names) > 1 or not (names & CODES or CODES).intersection(*code_sets)


def check_single_currency(labels: Collection[str], subject: str, hint: str) -> None:
    if is_mixed(labels):
        listed_labels = ", ".join(sorted(labels)[:10])
        raise LoadError(f"{subject} has values in several currencies ({listed_labels}), which cannot be added. {hint}")
