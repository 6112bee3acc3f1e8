"""Parses Hive-style partitions: directories named KEY=VALUE, which add a column to the files below them."""

import re
from pathlib import PurePath
from urllib.parse import unquote

NULL_VALUES = ("", "__HIVE_DEFAULT_PARTITION__", "NULL")  # DuckDB writes NULL.
DATE_PARTS = ("year", "month", "day")
# These keys usually tell when or by which job a file was exported, so two of their partitions can hold one event.
EXPORT_KEY_PATTERN = re.compile(
    r"year|month|week|day|(.*[-_])?(date|time|datetime|timestamp|d[st]|ts)|(data[-_]?|table[-_]?)?version"
    r"|(.*[-_])?(snapshot|backup|dump|batch|run|load|job|(export|extract|ingest)(ed|ion)?)"
    r"([-_]?(id|no|num|number|at|on|date|time|year|month|week|day|hour|version))?"
)
DATE_VALUE_PATTERN = re.compile(r"(19|20)\d\d-?[01]\d-?[0-3]\d")

Partitions = dict[str, str | None]


def parse_partitions(file_name: str) -> Partitions:
    """Return the decoded values by key. With `year`, `month` and `day`, the result also has their `date`."""
    partitions: Partitions = {}
    for directory in PurePath(file_name).parts[:-1]:
        key, separator, value = map(unquote, directory.partition("="))
        if key and separator and "\0" not in key + value:
            partitions[key.lower()] = None if value in NULL_VALUES else value
    date_parts = [partitions.get(key) or "" for key in DATE_PARTS]
    if all(map(str.isdecimal, date_parts)):
        partitions.setdefault("date", "-".join(part.zfill(2) for part in date_parts))
    return partitions


def infer_partition_type(value: str | None) -> str:
    """Return the DuckDB type for `value`: BIGINT only if the cast preserves its text, unlike for 007."""
    return "BIGINT" if re.fullmatch(r"0|[1-9][0-9]{0,17}", value or "") else "VARCHAR"


def is_dimension(key: str, value: str | None) -> bool:
    """Return whether a partition describes its events, as a country does, and not their export."""
    return not (EXPORT_KEY_PATTERN.fullmatch(key) or DATE_VALUE_PATTERN.match(value or ""))


def get_dimensions(digest: str) -> dict[str, str]:
    """Return the /KEY=HASH pairs in the suffix of a file's `digest`."""
    return dict(re.findall(r"/([^/=]+)=([0-9a-f]+)", digest))


def find_conflicting_partitions(first_name: str, second_name: str) -> Partitions:
    """Return the partitions of the file `first_name` whose key has another value for `second_name`."""
    second_partitions = parse_partitions(second_name)
    return {
        key: value for key, value in parse_partitions(first_name).items() if second_partitions.get(key, value) != value
    }
