"""The time zones that a file declares: by an abbreviation after each time, or by its time column's name or type."""

import base64
import re
from datetime import date, datetime
from pathlib import Path
from zoneinfo import ZoneInfo, available_timezones

from tbstore.events.duckdb_utils import quote_literal

# DuckDB lacks the daylight saving names, and takes others for regions: BST for Bangladesh, and PST for PDT in summer.
_ABBREVIATIONS_BY_OFFSET = {
    "-10:00": "HST", "-09:00": "AKST HDT", "-08:00": "PST AKDT", "-07:00": "MST PDT", "-06:00": "MDT",
    "-05:00": "EST CDT COT PET", "-04:00": "EDT", "-03:00": "ADT BRT", "-02:30": "NDT",
    "+00:00": "UTC UCT GMT WET ZULU",
    "+01:00": "CET MET MEZ WAT WEST", "+02:00": "CEST MEST MESZ EET SAST CAT", "+03:00": "EEST MSK EAT TRT IDT",
    "+05:00": "PKT", "+05:45": "NPT", "+07:00": "ICT WIB", "+08:00": "HKT SGT MYT PHT AWST WITA",
    "+09:00": "JST KST WIT", "+09:30": "ACST", "+10:00": "AEST", "+10:30": "ACDT", "+11:00": "AEDT", "+12:00": "NZST",
    "+13:00": "NZDT",
}  # fmt: skip
OFFSETS_BY_ABBREVIATION = {
    abbreviation: offset for offset, names in _ABBREVIATIONS_BY_OFFSET.items() for abbreviation in names.split()
}
AMBIGUOUS_ABBREVIATIONS = ("AST", "BST", "CST", "ECT", "GST", "IST", "NST", "SST")
_ZONES_BY_GENERIC_NAME = {
    "ET": "America/New_York",
    "CT": "America/Chicago",
    "MT": "America/Denver",
    "PT": "America/Los_Angeles",
}
_GENERIC_NAMES_BY_REGION = {"eastern": "ET", "central": "CT", "mountain": "MT", "pacific": "PT"}
_REGION_PATTERN = r"(?i)[(\[_ ](?:US )?(eastern|central|mountain|pacific)(?: standard| daylight)?(?: time)?(?:[)\]]|$)"
# Group 1 is the end of a time of day, group 2 the abbreviation, and group 3 the year that `date` prints after it.
_ABBREVIATION_PATTERN = r"'(?i)(:\d\d(?:[.,]\d+)?(?:\W?[AP]M)?) *\(?([A-Z]{3,5})\)?( \d{4})? *$'"
# Groups 1 and 2 are as above, for an offset after a space, or in JavaScript's "GMT+0100 (Central European Time)".
# Java adds the zone's name, as in "+01:00[Europe/Paris]".
_OFFSET_PATTERN = (
    r"'(:\d\d(?:[.,]\d+)?) *(?:(?:GMT|UTC)([-+]\d\d:?\d\d)|([-+]\d[\d:]*|Z))"
    r"(?: [A-Z]{3,5}| \(.*\)|\[.*\])? *$'"
)


def _build_abbreviation_sql(value_sql: str) -> str:
    return f"upper(regexp_extract({value_sql}, {_ABBREVIATION_PATTERN}, 2))"


def build_abbreviation_predicate(value_sql: str) -> str:
    return f"regexp_matches({value_sql}, {_ABBREVIATION_PATTERN})"


def build_unknown_zone_predicate(value_sql: str) -> str:
    """Return SQL that is true if `value_sql` has an abbreviation that does not determine an offset."""
    known_names = ", ".join(map(quote_literal, ["", *OFFSETS_BY_ABBREVIATION]))
    return f"NOT list_contains([{known_names}], {_build_abbreviation_sql(value_sql)})"


def build_offset_sql(value_sql: str) -> str:
    """Return SQL for the offset that the abbreviation in `value_sql` stands for, or NULL if it is unknown."""
    names = ", ".join(map(quote_literal, OFFSETS_BY_ABBREVIATION))
    offsets = ", ".join(map(quote_literal, OFFSETS_BY_ABBREVIATION.values()))
    return f"[{offsets}][list_position([{names}], {_build_abbreviation_sql(value_sql)})]"


def remove_abbreviation(value_sql: str) -> str:
    return rf"regexp_replace({value_sql}, {_ABBREVIATION_PATTERN}, '\1\3')"


def build_zoned_cast_sql(value_sql: str) -> str:
    """Return SQL that casts an ISO date and time, with a zone in any usual notation or none, to a TIMESTAMPTZ."""
    # A cast needs seconds before an offset.
    value_with_seconds = rf"regexp_replace({value_sql}, '^([^:]*:\d\d)([^:\d]|$)', '\1:00\2')"
    return rf"""try_cast(CASE
        WHEN regexp_matches({value_sql}, {_OFFSET_PATTERN})
        THEN regexp_replace({value_with_seconds}, {_OFFSET_PATTERN}, '\1\2\3')
        WHEN {build_abbreviation_predicate(value_sql)}
        THEN {remove_abbreviation(value_with_seconds)} || {build_offset_sql(value_sql)}
        ELSE {value_sql}
    END AS TIMESTAMPTZ)"""


def find_header_zone(column: str) -> str | None:
    """Return the zone in a column's name, such as "UTC", "GMT+2", "PST" or "Europe/Paris"."""
    if offset := re.search(r"(?i)(?<![a-z])(?:UTC|GMT) ?([-+\u2212]) ?(\d\d?)(?::?(\d\d))?(?!\d)", column):
        sign = "+" if offset[1] == "+" else "-"
        return f"GMT{sign}{int(offset[2]):02}:{offset[3] or '00'}"
    for name in re.findall(r"[A-Z][A-Za-z]+(?:/[A-Z][-\w]+)+", column):
        if name in available_timezones():
            return str(name)
    if re.search(r"(?i:(?<![a-z])(utc|gmt)|(utc|gmt)(?![a-z]))|[a-z](Utc|UTC|Gmt|GMT)", column):
        return "UTC"
    if region := re.search(_REGION_PATTERN, column):
        return _ZONES_BY_GENERIC_NAME[_GENERIC_NAMES_BY_REGION[region[1].lower()]]
    # Other abbreviations are also words, as in "Est. time", so they count only at the end of the name.
    last_word = re.search(r"[\W_]([A-Za-z]{2,5})[)\]]?\s*$", column)
    name = last_word[1].upper() if last_word else ""
    if name in OFFSETS_BY_ABBREVIATION or name in AMBIGUOUS_ABBREVIATIONS:
        return name
    return _ZONES_BY_GENERIC_NAME.get(name)


def find_utc_parquet_columns(path: Path) -> set[str]:
    """Return the INT96 columns, in which Spark and Hive store UTC, except those that Arrow wrote from naive times."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    metadata = pq.read_metadata(path)
    columns = {column.path for column in metadata.schema if column.physical_type == "INT96"}
    encoded_schema = (metadata.metadata or {}).get(b"ARROW:schema")
    if columns and encoded_schema:
        schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(encoded_schema)))
        return {field.name for field in schema if field.name in columns and getattr(field.type, "tz", None)}
    return columns


def resolve_header_zone(header_zone: str, default_zone: str) -> str | None:
    """Return DuckDB's name for `header_zone`, or None if it is ambiguous.

    A header has one name for the whole year, so an abbreviation that `default_zone` uses means that zone.
    """
    if header_zone == "UTC" or not header_zone.isalpha():
        return header_zone
    year = date.today().year
    if header_zone in {datetime(year, month, 1, tzinfo=ZoneInfo(default_zone)).tzname() for month in (1, 7)}:
        return default_zone
    offset = OFFSETS_BY_ABBREVIATION.get(header_zone)
    return offset and f"GMT{offset}"
