"""Infers the column for each role (user, time, item and so on) that the load options leave unset."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tbstore.errors import LoadError
from tbstore.events.currency_codes import CODES, CODES_BY_SYMBOL, CODES_THAT_ARE_WORDS
from tbstore.events.options import DEFAULT_EVENT_TYPE, LoadOptions
from tbstore.events.zones import find_header_zone
from tbstore.utils.ids import NO_ITEM

# Each role has tiers of names in priority order. The first tier with a match is used; two matches in it are an error.
# Price and quantity are never inferred: whether they represent the value or the count depends on the data set.
COLUMN_NAMES_BY_ROLE = {
    "user": [
        "userid user uid customerid visitorid clientid userpseudoid anonymousid distinctid cookieid memberid",
        "customer visitor client accountid personid deviceid username userkey custid",
    ],
    "time": [
        "timestamp time ts datetime eventtime eventtimestamp eventts eventdatetime occurredat",
        "createdat date day eventdate invoicedate orderdate transactiondate purchasedate creationdate dt",
    ],
    "item": [
        "item itemid productid sku stockcode articleid contentid movieid",
        "product itemname productname keyword query searchterm page url pageurl path category categoryid topic",
    ],
    "event": [
        "event eventtype eventname",
        "action actiontype behavior behaviour behaviortype activity",
        "type",
    ],
    "count": ["count events eventcount"],
    "value": ["value eventvalue revenue amount"],
}

TIME_NAME_PATTERN = re.compile(r"(?i:(?<!up)(?<!candi)date|timestamp|utc\b|[_ ](at|on|ts)$)|[a-z](At|On)$")

NO_HEADER_HINT = " If the file has no header, name all its columns with --columns."
_KNOWN_COLUMN_NAMES = {column for tiers in COLUMN_NAMES_BY_ROLE.values() for tier in tiers for column in tier.split()}


def normalize_column_name(column: str) -> str:
    """Return `column` in lower case, with only its letters and digits."""
    return re.sub(r"[\W_]", "", column).lower()


def split_words(column: str) -> list[str]:
    """Return the lower-case words of a name in snake_case, camelCase or plain text."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column).lower())


def find_currency_in_name(column: str) -> str | None:
    """Return the currency that ends or begins a column's name, as in amount_usd, "Total (€)" or usdAmount."""
    words = [word.upper() for word in split_words(column)]
    codes = [word for word in words[-1:] + words[:1] if word in CODES and word not in CODES_THAT_ARE_WORDS]
    symbols = [symbol for symbol in re.findall(r"[A-Z]*\$|\W", column.lstrip("$"))[::-1] if symbol in CODES_BY_SYMBOL]
    # In a path such as properties.$revenue, the sign marks a reserved key.
    return next(iter(codes + ([] if ".$" in column else symbols)), None)


def find_amount_columns(columns: Sequence[str]) -> list[str]:
    """Return the columns such as amount_usd and "Revenue (in EUR)", whose names are a value's name and a currency."""
    value_names = " ".join(COLUMN_NAMES_BY_ROLE["value"]).split()

    def is_amount(column: str) -> bool:
        currency = normalize_column_name(find_currency_in_name(column) or "")
        return bool(currency) and "".join(w for w in split_words(column) if w not in (currency, "in")) in value_names

    return list(filter(is_amount, columns))


def _find_zoned_time_columns(columns: Sequence[str]) -> list[str]:
    """Return the columns such as created_at_utc and "Date (PST)", whose names are a time's name and a zone."""
    time_names = {*" ".join(COLUMN_NAMES_BY_ROLE["time"]).split(), "created", "createddate"}
    names = {column: re.sub(r"(?i)[(\[].*|utc|gmt|[ _]([a-z]{2,3}|[ecmp])t$", "", column) for column in columns}
    return [
        column for column in columns if normalize_column_name(names[column]) in time_names and find_header_zone(column)
    ]


def is_known_column(cell: str, options: LoadOptions) -> bool:
    """Return whether `cell` is a conventional column name, or a column that `options` specifies."""
    if normalize_column_name(cell) in _KNOWN_COLUMN_NAMES:
        return True
    specified_columns = [getattr(options, role) or "" for role in COLUMN_NAMES_BY_ROLE]
    return bool(cell.strip() and find_column(cell, specified_columns))


def find_column(spec: str, columns: Sequence[str]) -> str | None:
    """Return the column equal to `spec`, or else the first that matches ignoring case and surrounding whitespace."""
    if spec in columns:
        return spec
    return next((column for column in columns if column.strip().lower() == spec.strip().lower()), None)


def infer_columns(options: LoadOptions, columns: Sequence[str], file_name: str) -> LoadOptions:
    """Return `options` with its unset roles inferred from `columns`. Raise LoadError if one is ambiguous or missing."""

    def build_error(message: str) -> LoadError:
        return LoadError(f"{file_name}: {message}\nIts columns are: {', '.join(columns)}")

    specs_by_role = {role: getattr(options, role) for role in COLUMN_NAMES_BY_ROLE}
    mapping: dict[str, Any] = {
        role: find_column(spec, columns) or spec for role, spec in specs_by_role.items() if spec is not None
    }
    if "user" not in mapping and find_column("Lineitem quantity", columns):  # Its Device ID is not a user.
        raise build_error("this is a Shopify order export. Load it with --preset shopify, or name the --user.")
    for role, tiers in COLUMN_NAMES_BY_ROLE.items():
        if role in mapping or (role == "event" and options.event_type is not None):
            continue
        unassigned_columns = [column for column in columns if column not in mapping.values()]
        matches_by_tier = (
            [column for column in unassigned_columns if normalize_column_name(column) in tier.split()] for tier in tiers
        )
        matches = next(filter(None, matches_by_tier), [])
        if role == "time" and not matches:
            matches = _find_zoned_time_columns(unassigned_columns)
        if role == "value" and not matches:
            matches = find_amount_columns(unassigned_columns)
        if len(matches) > 1:
            raise build_error(f"the {role} could be {' or '.join(matches)}. Name it with --{role}.")
        if matches:
            mapping[role] = matches[0]

    missing_roles = [role for role in ("user", "time") if role not in mapping]
    if missing_roles:
        flags = " and ".join(f"--{role}" for role in missing_roles)
        raise build_error(
            f"cannot tell which column is the {' or the '.join(missing_roles)}. Name it with {flags}.{NO_HEADER_HINT}"
        )
    detail_specs = [options.event_id or "", *(spec for _, spec in options.properties + options.measures)]
    detail_columns = {find_column(spec, columns) for spec in detail_specs}
    if "item" not in mapping and set(columns) - set(mapping.values()) - detail_columns:
        raise build_error("cannot tell which column is the item. Name it with --item, or say --item NULL.")
    if "event" not in mapping and options.event_type is None:
        mapping["event_type"] = DEFAULT_EVENT_TYPE
    return replace(options, **mapping)


def format_column_mapping(options: LoadOptions) -> str:
    descriptions = {
        "user": options.user,
        "time": options.time,
        "item": options.item or f"always {NO_ITEM}",
        "event type": options.event or f"always {options.event_type!r}",
        "count": options.count or "1 a row",
        "value": options.value or "none",
        **({"event id": options.event_id} if options.event_id else {}),
        **dict(options.properties + options.measures),
    }
    return "Columns: " + ", ".join(f"{role} = {description}" for role, description in descriptions.items()) + "."
