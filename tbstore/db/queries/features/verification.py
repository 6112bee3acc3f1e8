"""Features recomputed from the daily counts, independently of the stored activity bitmaps."""

from datetime import date
from typing import Any

from tbstore.db.connection import Connection, fetch_records

# Only a first day that has been pruned is taken from the stored user.
_WITH_RECENT_COUNTS = """
WITH counts AS (SELECT * FROM tb.daily_counts WHERE user_id = ANY(%(user_ids)s) AND day < %(day)s),
first_days AS (
    SELECT user_id, CASE WHEN u.first_day < s.kept_from THEN u.first_day ELSE min(c.day) END AS first_day
    FROM counts AS c JOIN tb.users AS u USING (user_id), tb.settings AS s GROUP BY user_id, u.first_day, s.kept_from
),
recent AS (SELECT * FROM counts, tb.settings WHERE day >= %(day)s - history_days)
"""


def rebuild_pair_features(connection: Connection, user_ids: list[str], day: date) -> list[dict[str, Any]]:
    """Return user_id, event_type, item and the nine features as of `day`, for each active pair of `user_ids`."""
    from tbstore.db.compiler.builtin_sql import compile_nine_features
    from tbstore.db.compiler.series import STORE_SETTINGS

    bitmaps = """(
        SELECT user_id, event_type, item, first_day AS user_first_day, %(day)s AS last_day,
            B'0' || bit_or(tb_private.align_days(B'1', %(day)s - day - 1, history_days)) AS days
        FROM recent JOIN first_days USING (user_id) GROUP BY 1, 2, 3, 4
    ) AS a"""
    nine = compile_nine_features(bitmaps, "%(day)s", *STORE_SETTINGS)
    query = f"{_WITH_RECENT_COUNTS} SELECT user_id, event_type, item, {nine.select_list} FROM {nine.source}"
    return fetch_records(connection, query, {"user_ids": user_ids, "day": day})


def rebuild_user_stats(connection: Connection, user_ids: list[str], day: date) -> list[dict[str, Any]]:
    """Return user_id and the numeric columns of tb.user_stats as of `day`, for each known user of `user_ids`."""
    # A user whose counts have all been pruned has only the days that are stored with the user.
    query = f"""{_WITH_RECENT_COUNTS},
        lifetimes AS (
            SELECT user_id, first_day, max(day) AS last_day
            FROM counts JOIN first_days USING (user_id) GROUP BY user_id, first_day
            UNION ALL
            SELECT u.user_id, u.first_day, %(day)s - tb_private.compute_recency(u.days, u.last_day, %(day)s)
            FROM tb.users AS u
            WHERE u.user_id = ANY(%(user_ids)s) AND u.first_day < tb_private.kept_from()
                AND u.user_id NOT IN (SELECT user_id FROM counts)
        )
        SELECT user_id, %(day)s - first_day AS days_since_first, %(day)s - last_day AS days_since_last,
            count(DISTINCT day) AS active_days, coalesce(sum(events), 0)::bigint AS events,
            coalesce(sum(value), 0) AS value,
            count(DISTINCT (event_type, item)) FILTER (WHERE day IS NOT NULL) AS interests
        FROM lifetimes LEFT JOIN recent USING (user_id) GROUP BY user_id, first_day, last_day
    """
    return fetch_records(connection, query, {"user_ids": user_ids, "day": day})
