"""The offline joins of the feature views that call private table functions.

Each joins the request `r` to a relation `v` as of `r.day`. `known_at` is an SQL expression of type timestamptz.
ORDER BY makes the planner compute one user at a time, instead of all users for each day. Citus refuses OFFSET 0.
"""

from tbstore.db.sql_files import CallFormatter


def _join_user_rows(rows: str) -> str:
    """Join each requested user's rows of the FROM item `rows`."""
    return f"""
        JOIN tb.stored_users AS u ON u.user_id = r.user_id
        CROSS JOIN LATERAL (SELECT * FROM {rows} AS p WHERE p.user_key = u.user_key ORDER BY p.user_key) AS v
    """


def build_packed_users_joins(format_call: CallFormatter, known_at: str) -> str:
    """Join the item arrays of each requested user who has an active day."""
    return _join_user_rows(format_call("tb_private.pack_users", "r.day", known_at)) + "WHERE v.active_days > 0"


def build_user_stats_joins(format_call: CallFormatter, known_at: str) -> str:
    """Join the totals of each requested user who has an event before the day, whether active or lapsed."""
    return _join_user_rows(format_call("tb_private.compute_user_stats", "r.day", known_at))


def build_packed_categories_joins(format_call: CallFormatter, known_at: str) -> str:
    """Join the category arrays of each requested user."""
    return _join_user_rows(format_call("tb_private.pack_categories", "r.day", known_at))


def build_pair_features_joins(format_call: CallFormatter, known_at: str) -> str:
    """Join the nine features of each requested (user_id, event_type, item)."""
    settings = ("tb_private.decay()", "tb_private.period_days()", "tb_private.history_days()")
    pair_features = format_call("tb_private.compute_pair_features", "r.day", *settings, known_at)
    return f"""
        JOIN tb.stored_users AS u ON u.user_id = r.user_id
        CROSS JOIN LATERAL (
            SELECT r.day AS as_of, * FROM {pair_features} AS f
            WHERE (f.user_key, f.event_type, f.item) = (u.user_key, r.event_type, r.item) ORDER BY f.user_key
        ) AS v
    """
