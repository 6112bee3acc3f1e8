"""The stored runs of `tbstore study`."""

import json
from datetime import date
from typing import Any

from tbstore.db.connection import Connection


def insert_study(connection: Connection, settings: dict[str, Any], findings: list[dict[str, Any]]) -> None:
    connection.execute(
        "INSERT INTO tb_private.studies (settings, findings) VALUES (%s, %s)",
        [json.dumps(settings), json.dumps(findings)],
    )


def read_study_findings(connection: Connection) -> list[list[dict[str, Any]]]:
    """Return the findings of each run, oldest first."""
    rows = connection.execute("SELECT findings FROM tb_private.studies ORDER BY study_id")
    return [findings for (findings,) in rows]


def count_users_by_history_span(connection: Connection, end: date, history_days: int) -> dict[int, int]:
    """Count users by the days from their first to their last event in the `history_days` before `end`.

    Users with no event in that window have the span 0.
    """
    rows = connection.execute(
        "SELECT length(btrim(substring(days, last_day - %s + 2, %s)::text, '0')) AS span, count(*) "
        "FROM tb.users GROUP BY span",
        [end, history_days],
    )
    return dict(rows.fetchall())
