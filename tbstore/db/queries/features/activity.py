"""Bulk reads of users and their activity bitmaps, and calls of the SQL feature formulas."""

from collections.abc import Sequence
from datetime import date, datetime

import numpy as np
import pyarrow as pa
from psycopg import sql

from tbstore.db.snapshot import Snapshot, format_array_literal, format_sql_literals
from tbstore.utils.days import EPOCH

_USERS = """
SELECT user_key, user_id, first_day - {epoch} AS first_day,
    bit_count(substring(days FROM last_day - {before} + 2)) AS active_days
FROM tb.users WHERE first_day < {before}
"""
_USERS_KNOWN_AT = """
SELECT user_key, user_id, first_day - {epoch} AS first_day, 0::bigint AS active_days
FROM {known_users} AS u WHERE first_day < {before}
"""

_BITMAPS = """
SELECT user_key, string_agg(header, '') AS headers, string_agg(days, '') AS days
FROM tb.packed_activity WHERE last_day >= {first_day}::date - {history_days} AND {user_predicate}
GROUP BY user_key
"""
# A superseded row has no bit in the stored bitmaps, so these are built from the counts.
_BITMAPS_KNOWN_AT = """
SELECT user_key, string_agg(tb_private.encode_header(pair_key, {last_day}, days), '') AS headers,
    string_agg(varbit_send(days), '') AS days
FROM (
    SELECT user_key, pair_key, bit_or(tb_private.encode_window(day, {last_day}, {day_count}))::varbit AS days
    FROM {known_counts} AS c
    WHERE day >= {last_day} - {day_count} AND day < {last_day} GROUP BY user_key, pair_key
) AS bitmaps WHERE {user_predicate}
GROUP BY user_key
"""

_CHECK_PARAMETERS = """
SELECT tb_private.check_parameters({decay}, {period_days}, {history_days})
    AND tb_private.check_retention({first_day}::date - {history_days}, kept_from)
FROM tb.settings
"""
_SINGLE_DAY_BITMAPS = """(
    SELECT age, B'1' AS days, {as_of} - age AS last_day, {as_of} - age AS user_first_day
    FROM generate_series(1, {history_days}) AS age
) AS a"""
_COUNT_FEATURES = """
SELECT {features} FROM unnest({arrays}) WITH ORDINALITY AS s (tenure_days, frequency, n1, n2, ordinal),
tb_private.compute_rates(frequency, n1, n2, tenure_days, {period_days}, {history_days}) AS r,
tb_private.compute_interest_change(frequency, n1, n2, r.r1, r.r2, r.rh) AS change ORDER BY ordinal
"""


def has_at_most_users(snapshot: Snapshot, max_count: float) -> bool:
    """Return whether the store has at most `max_count` users, without counting them all."""
    return not len(snapshot.fetch_table(f"SELECT 1 FROM tb.users OFFSET {int(max_count)} LIMIT 1"))


def fetch_users(
    snapshot: Snapshot,
    *,
    before: date = date.max,
    user_ids: Sequence[str] | None = None,
    known_at: datetime | None = None,
) -> pa.Table:
    """Return user_key, user_id, first_day (a day number) and active_days of the users first active before `before`.

    With `user_ids`, only those users are returned. With `known_at`, active_days is 0.
    """
    template = _USERS_KNOWN_AT if known_at else _USERS
    known_users = snapshot.format_call("tb_private.read_users", sql.quote(EPOCH), "1", sql.quote(known_at))
    query = format_sql_literals(template, epoch=EPOCH, before=before, known_users=sql.SQL(known_users))
    if user_ids is not None:
        valid_ids = [user_id for user_id in user_ids if "\0" not in user_id]  # Postgres rejects NUL in text.
        query += format_sql_literals(" AND user_id = ANY({user_ids}::text[])", user_ids=valid_ids)
    return snapshot.fetch_table(query)


def build_bitmap_query(
    snapshot: Snapshot,
    user_keys: np.ndarray,
    first_day: date,
    last_day: date,
    history_days: int,
    known_at: datetime | None,
    *,
    scan_key_range: bool,
) -> str:
    """Return a query for the bitmaps that cover the history windows of the as-of days `first_day` to `last_day`.

    It has one row per user: user_key, and `headers` and `days`, which concatenate those columns of
    tb.packed_activity. `user_keys` is sorted. With `scan_key_range`, the users between those keys are included.
    """
    if scan_key_range:
        user_predicate = f"user_key BETWEEN '{user_keys[0]}' AND '{user_keys[-1]}'"
    else:
        user_predicate = f"user_key = ANY({format_array_literal(np.unique(user_keys), 'bigint')})"
    return format_sql_literals(
        _BITMAPS_KNOWN_AT if known_at else _BITMAPS,
        first_day=first_day,
        last_day=last_day,
        history_days=history_days,
        day_count=(last_day - first_day).days + history_days,
        known_counts=sql.SQL(snapshot.format_call("tb_private.read_counts", sql.quote(known_at))),
        user_predicate=sql.SQL(user_predicate),
    )


def check_feature_parameters(
    snapshot: Snapshot, first_day: date | None, *, decay: float, period_days: int, history_days: int
) -> None:
    """Raise if a parameter is out of range, or if the history window of `first_day` has been pruned."""
    query = format_sql_literals(
        _CHECK_PARAMETERS, first_day=first_day, decay=decay, period_days=period_days, history_days=history_days
    )
    snapshot.fetch_table(query)


def fetch_single_day_features(snapshot: Snapshot, *, decay: float, period_days: int, history_days: int) -> pa.Table:
    """Return n1, n2, intensity and recency of a window with one active day, for each age from 1 to `history_days`."""
    from tbstore.db.compiler.builtin_sql import compile_nine_features

    as_of = "date '2000-01-01'"  # The formulas read no table, so it is arbitrary.
    settings = [sql.quote(setting) for setting in (decay, period_days, history_days)]
    nine = compile_nine_features(_SINGLE_DAY_BITMAPS.format(as_of=as_of, history_days=settings[2]), as_of, *settings)
    return snapshot.fetch_table(f"""
        SELECT frequency + abs_long AS n1, frequency + abs_long - abs_short AS n2, intensity, recency
        FROM (SELECT a.age, {nine.select_list} FROM {nine.source}) AS nine ORDER BY age
    """)


def fetch_count_features(
    snapshot: Snapshot,
    features: Sequence[str],
    counts: Sequence[np.ndarray],
    *,
    period_days: int,
    history_days: int,
) -> pa.Table:
    """Return `features` for each window in `counts`, which is four parallel arrays: tenure_days, n, n1 and n2."""
    query = format_sql_literals(
        _COUNT_FEATURES,
        features=sql.SQL(", ").join(map(sql.Identifier, features)),
        arrays=sql.SQL(", ".join(format_array_literal(array, "integer") for array in counts)),
        period_days=period_days,
        history_days=history_days,
    )
    return snapshot.fetch_table(query)
