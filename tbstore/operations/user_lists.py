"""Reads the ids of `erase --file`. An erasure cannot be undone, so a file that has several readings is refused."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path

from tbstore.db.connection import Connection, fetch_scalar
from tbstore.db.queries.operations.privacy import find_erased_ids
from tbstore.errors import LoadError
from tbstore.events.columns import COLUMN_NAMES_BY_ROLE, find_column, normalize_column_name
from tbstore.events.options import LoadOptions
from tbstore.events.readers.directories import expand_paths
from tbstore.events.readers.files import EventFile, open_files
from tbstore.events.readers.tables import read_table
from tbstore.events.scratch import create_scratch_directory
from tbstore.utils.ids import normalize_id

SEPARATORS = ",;\t| "  # In order of preference.
MAX_TITLE_LINES = 40
_SEPARATOR_PATTERN = re.compile(f"[{SEPARATORS}]")
# These can name the only column of a list. Among several, "id" or "email" need not be the store's user id.
_SINGLE_HEADER_PATTERN = re.compile(
    r"(hashed|external|primary)?((user|customer|visitor|client|member|account|contact|person|subscriber|subject)s?)?"
    r"((id|identifier|uuid|guid|key|number|login|e?mail|emailaddress|emailaddresse|phone|phonenumber)s?)?"
)
_SPREADSHEET_ID_PATTERN = re.compile(r"-?\d([.,]\d+)?[eE]\+\d+|#(REF!|VALUE!|NAME\?|DIV/0!|NUM!|NULL!)")
_USER_COLUMN_TIERS = [tier.split() for tier in COLUMN_NAMES_BY_ROLE["user"]]


def read_user_list(
    connection: Connection,
    path: str,
    user_column: str | None = None,
    columns: str | None = None,
    encoding: str | None = None,
) -> list[str]:
    """Return the ids in the files at `path`. The other arguments mean what --user, --columns and --encoding do."""
    user_ids = []
    with create_scratch_directory() as scratch_directory:
        for match in expand_paths(path):
            for file in open_files(match, scratch_directory, LoadOptions(encoding=encoding)):
                if file.format == "csv":
                    user_ids += _read_text_list(connection, file, user_column, columns)
                else:
                    table = read_table(file.path)
                    names = list(table.columns)
                    user_ids += table[names[_require_user_column(file, names, user_column)]].fillna("").tolist()
    _check_spreadsheet_ids(connection, path, user_ids)
    return user_ids


def _check_spreadsheet_ids(connection: Connection, path: str, user_ids: list[str]) -> None:
    """Raise LoadError if a spreadsheet replaced an id, because that user would not be erased."""
    suspect_ids = list(filter(_SPREADSHEET_ID_PATTERN.fullmatch, map(normalize_id, user_ids)))
    if unknown_ids := _find_unknown_ids(connection, suspect_ids):
        raise LoadError(
            f"{path}: {unknown_ids[0]!r} is a rounded number or a formula error from a spreadsheet, and no user's id. "
            "Export the ids as text. Nothing was changed."
        )


def _find_user_columns(names: Sequence[str], user_column: str | None) -> list[int]:
    """Return the index of `user_column` in `names`, or by default of each name in the first tier that has a match."""
    if user_column:
        return [index for index, name in enumerate(names) if find_column(user_column, [name])]
    for tier in _USER_COLUMN_TIERS:
        if indices := [index for index, name in enumerate(names) if normalize_column_name(name) in tier]:
            return indices
    return []


def _require_user_column(file: EventFile, names: Sequence[str], user_column: str | None) -> int:
    indices = [0] if len(names) == 1 and not user_column else _find_user_columns(names, user_column)
    if len(indices) != 1:
        raise LoadError(
            f"{file.name}: cannot tell which column has the user ids. Name it with --user. Nothing was changed.\n"
            f"Its columns are: {', '.join(names)}"
        )
    return indices[0]


def _split_line(line: str, separator: str) -> list[str]:
    return next(csv.reader([line.strip(" \r\n")], delimiter=separator, skipinitialspace=True), [])


def _find_header(lines: list[str], user_column: str | None) -> tuple[int, str] | None:
    """Return the index and the separator of the first line that names a user column."""
    for index, line in enumerate(lines[:MAX_TITLE_LINES]):
        # With a space as the separator, a title such as "Erase each customer" would be a header.
        for separator in SEPARATORS.strip(" "):
            if _find_user_columns(_split_line(line, separator), user_column):
                return index, separator
    if _find_user_columns(_split_line(lines[0], " "), user_column):
        return 0, " "
    return None


def _read_text_list(connection: Connection, file: EventFile, user_column: str | None, columns: str | None) -> list[str]:
    lines = _read_lines(file.path)
    if not lines:
        return []
    if columns:
        names = columns.split(",")
        index = _require_user_column(file, names, user_column)
        if len(names) == 1:
            return list(map(_strip_quotes, lines))
        separator = next((s for s in SEPARATORS if len(_split_line(lines[0], s)) == len(names)), ",")
        return _read_column(file, lines, separator, index, len(names))
    if header := _find_header(lines, user_column):
        header_index, separator = header
        names = _split_line(lines[header_index], separator)
        if len(names) > 1:
            index = _require_user_column(file, names, user_column)
            return _read_column(file, lines[header_index + 1 :], separator, index, len(names))
        # An id is no title line, so in a single column only the header itself is left out.
        lines = lines[:header_index] + lines[header_index + 1 :]
    elif user_column:
        raise LoadError(f"{file.name} has no column {user_column!r}. If it has no header, name all with --columns.")
    elif _is_single_header(connection, _strip_quotes(lines[0])):
        lines = lines[1:]
    _check_single_column(connection, file, lines)
    return list(map(_strip_quotes, lines))


def _find_stored_ids(connection: Connection, user_ids: list[str]) -> set[str]:
    query = "SELECT array(SELECT user_id FROM tb.users WHERE user_id = ANY(%s))"
    return set(fetch_scalar(connection, query, [user_ids]))


def _find_unknown_ids(connection: Connection, user_ids: list[str]) -> list[str]:
    """Return those of `user_ids` that are neither stored nor erased."""
    if not user_ids:
        return []
    known_ids = {*_find_stored_ids(connection, user_ids), *find_erased_ids(connection, user_ids)}
    return [user_id for user_id in user_ids if user_id not in known_ids]


def _is_single_header(connection: Connection, cell: str) -> bool:
    """Return whether `cell` is a name such as "id" or "E-mail", and no stored user has it as their id."""
    name = normalize_column_name(cell)
    if not name or re.search(r"[,;\t|@]", cell) or not _SINGLE_HEADER_PATTERN.fullmatch(name):
        return False
    return not _find_stored_ids(connection, [normalize_id(cell)])


def _read_lines(path: Path) -> list[str]:
    try:
        with path.open(encoding="utf-8-sig") as stream:
            return [line for line in stream if line.strip()]
    except UnicodeError as error:
        raise LoadError(f"The list is not UTF-8 text ({error}). Name its encoding with --encoding.") from error


def _is_quoted(line: str) -> bool:
    return re.fullmatch(r'"([^"]|"")*"', line.strip()) is not None


def _strip_quotes(line: str) -> str:
    return line.strip()[1:-1].replace('""', '"') if _is_quoted(line) else line.strip()


def _check_single_column(connection: Connection, file: EventFile, lines: list[str]) -> None:
    """Raise LoadError if a line could be several columns, or is in single quotes, and is not an id of the store."""
    ambiguous_ids = [
        normalize_id(line)
        for line in lines
        if not _is_quoted(line) and (_SEPARATOR_PATTERN.search(line.strip()) or line.lstrip().startswith(tuple("'\"[")))
    ]
    if unknown_ids := _find_unknown_ids(connection, ambiguous_ids):
        raise LoadError(
            f"{file.name}: cannot tell the user id in the line {unknown_ids[0][:80]!r}. Nothing was changed. "
            "Name its column in the header with --user. If the file has no header, name all columns, as in "
            "--columns user,reason. If each whole line is an id, say --columns user."
        )


def _read_column(file: EventFile, lines: list[str], separator: str, index: int, column_count: int) -> list[str]:
    if separator == " ":
        lines = [line.strip() + "\n" for line in lines]
    user_ids = []
    try:
        for row in csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True):
            if not "".join(row).strip():
                continue
            # A further or missing cell could have shifted another value into the column.
            if len(row) <= index or (index > 0 and len(row) != column_count):
                raise csv.Error(f"a row has {len(row)} fields, and the header has {column_count}")
            user_ids.append(row[index])
    except csv.Error as error:
        raise LoadError(f"{file.name} is not well-formed CSV: {error}. Nothing was changed.") from error
    return user_ids
