"""The status of a store: its published day, watermarks, backlog and settings."""

from typing import Any

from tbstore.db.connection import Connection, fetch_records
from tbstore.utils.days import get_today

_STATUS = """
WITH sources AS MATERIALIZED (SELECT * FROM tb.sources)
SELECT
    s.published_day, s.refreshed_at, tb.complete_through() AS complete_through,
    (SELECT min(open_day) FROM sources) AS open_day,
    (
        SELECT source FROM sources
        WHERE complete_through < (SELECT max(complete_through) FROM sources) OR scheduled AND complete_through IS NULL
        ORDER BY scheduled DESC, complete_through NULLS FIRST, source LIMIT 1
    ) AS lagging_source,
    array(SELECT load_id FROM tb.loads WHERE NOT refreshed ORDER BY 1) AS loads_waiting,
    s.refresh_due, backlog.*, (SELECT outcome FROM tb.runs ORDER BY run_id DESC LIMIT 1) AS last_run,
    totals.*, (SELECT count(*) FROM tb.users) AS users,
    s.timezone, s.decay, s.period_days, s.history_days, s.keep_days, s.kept_from
FROM tb.settings AS s, tb.backlog, (
    SELECT min(first_day) AS first_day, max(last_day) AS last_day, coalesce(sum(events), 0)::bigint AS events
    FROM tb.loads
) AS totals
"""


def read_status(connection: Connection) -> dict[str, Any]:
    """Return the fields of `tbstore status`, in display order."""
    [status] = fetch_records(connection, _STATUS)
    published_day = status["published_day"]
    age_days = None if published_day is None else (get_today(status["timezone"]) - published_day).days
    return {"published_day": published_day, "age_days": age_days} | status
