"""Event sources: their schedule, the inputs of their watermarks, and the files that they have seen."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from datetime import date
from pathlib import Path
from typing import Literal, NamedTuple

from tbstore.db.connection import Connection, fetch_scalar
from tbstore.db.queries.events.keys import read_salt

# This is not the watermark, which advances while a table that is filled late has no rows yet. Superseded days count,
# because otherwise each run on an emptied table would remove further days.
_LAST_LOADED_DAY = """
SELECT least(
    max(s.day),
    max(l.loaded_on) - 1,
    (SELECT min(last_day) FROM tb_private.outlier_cutoffs WHERE source = %(source)s AND event_type IS NULL)
)
FROM tb_private.segments AS s JOIN tb_private.loads AS l USING (load_id)
WHERE l.source = %(source)s HAVING count(*) > 0
"""


class FileVersion(NamedTuple):
    byte_count: int
    modified_ns: int


def read_source_names(connection: Connection) -> list[str]:
    return [name for (name,) in connection.execute("SELECT source FROM tb_private.sources ORDER BY 1")]


def insert_source(connection: Connection, source: str) -> None:
    """Insert `source` unless it exists."""
    connection.execute("INSERT INTO tb_private.sources VALUES (%s) ON CONFLICT DO NOTHING", [source])


def upsert_scheduled_source(connection: Connection, source: str) -> None:
    connection.execute(
        "INSERT INTO tb_private.sources VALUES (%s, true) ON CONFLICT (source) DO UPDATE SET scheduled = true", [source]
    )


def _update_sources(connection: Connection, source: str | None, assignment: str, value: object) -> bool:
    query = f"UPDATE tb_private.sources SET {assignment} WHERE source = coalesce(%s, source)"
    return connection.execute(query, [value, source]).rowcount > 0


def update_declared_complete(connection: Connection, source: str | None, day: date) -> bool:
    """Declare `source`, or every source if it is None, complete through `day`. Return whether a source matched."""
    return _update_sources(connection, source, "declared_complete = %s", day)


def update_scheduled(connection: Connection, source: str, scheduled: bool) -> bool:
    """Return whether `source` exists."""
    return _update_sources(connection, source, "scheduled = %s", scheduled)


def advance_source_day(
    connection: Connection, source: str, column: Literal["read_through", "empty_through"], day: date
) -> bool:
    """Set `column` to `day` unless it is already later. Return whether `source` exists."""
    return _update_sources(connection, source, f"{column} = greatest({column}, %s)", day)


def read_first_open_day(connection: Connection, source: str) -> date | None:
    """Return the first day of `source` that was loaded before it ended, and is still incomplete."""
    return fetch_scalar(connection, "SELECT min(day) FROM tb_private.open_days WHERE source = %s", [source])


def read_last_loaded_day(connection: Connection, source: str) -> date | None:
    """Return the last day with events of `source` that had ended when it was loaded, excluding date outliers."""
    return fetch_scalar(connection, _LAST_LOADED_DAY, {"source": source})


def _hash_path(path: str | Path, salt: bytes) -> str:
    """Paths are only compared, and can contain an id, as in user_id=17/part-0.csv. So only their hashes are stored."""
    return hashlib.sha256(salt + os.fsencode(path)).hexdigest()


def insert_empty_file(connection: Connection, source: str, name: str, modified_on: date) -> bool:
    """Record a file that has no events, and return whether it is new."""
    query = "INSERT INTO tb_private.empty_files VALUES (%s, %s, %s) ON CONFLICT DO NOTHING"
    return connection.execute(query, [source, _hash_path(name, read_salt(connection)), modified_on]).rowcount > 0


def has_seen_files(connection: Connection, source: str) -> bool:
    return fetch_scalar(connection, "SELECT EXISTS (SELECT FROM tb_private.seen_files WHERE source = %s)", [source])


def read_seen_files(connection: Connection, source: str, paths: Iterable[Path]) -> dict[Path, FileVersion]:
    """Return the version that `source` last read of each of `paths` that it has seen."""
    salt = read_salt(connection)
    paths_by_hash = {_hash_path(path, salt): path for path in paths}
    rows = connection.execute("SELECT path, bytes, modified_ns FROM tb_private.seen_files WHERE source = %s", [source])
    return {
        paths_by_hash[path_hash]: FileVersion(*version) for path_hash, *version in rows if path_hash in paths_by_hash
    }


def upsert_seen_files(connection: Connection, source: str, files: Mapping[Path, FileVersion]) -> None:
    salt = read_salt(connection)
    connection.cursor().executemany(
        "INSERT INTO tb_private.seen_files VALUES (%s, %s, %s, %s) "
        "ON CONFLICT (source, path) DO UPDATE SET bytes = excluded.bytes, modified_ns = excluded.modified_ns",
        [(source, _hash_path(path, salt), *version) for path, version in files.items()],
    )
