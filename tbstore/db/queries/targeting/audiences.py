"""Saved audiences, and the temporary table of candidates from which one is selected."""

from collections.abc import Iterable, Sequence
from datetime import date
from typing import Any, Literal, NamedTuple

from psycopg.types.json import Jsonb

from tbstore.db.connection import Connection, Transaction, fetch_scalar
from tbstore.db.queries.targeting.campaigns import EventFilter

RankColumn = Literal["score", "expected_value"]

# A user's conversion value is the mean over their converting days, smoothed with one day at the overall mean.
# The holdout is a hash of the campaign's name and the user's key, so it does not change between days.
CREATE_CANDIDATES = """
CREATE TEMPORARY TABLE candidates ON COMMIT DROP AS
WITH conversions AS (
    SELECT user_key, count(DISTINCT day) FILTER (WHERE day < %s) AS days,
        sum(value) FILTER (WHERE day < %s) AS value, max(day) AS last_day
    FROM tb.loaded_counts WHERE {condition} GROUP BY user_key
), overall_mean AS (SELECT coalesce(sum(value) / nullif(sum(days), 0), 0) AS value FROM conversions)
SELECT s.user_key, s.user_id, s.score, c.last_day,
    s.score * (coalesce(c.value, 0) + overall_mean.value) / (coalesce(c.days, 0) + 1) AS expected_value,
    (tb_private.compute_user_key(%s, int8send(s.user_key)) & 4294967295) / 4294967296.0 < %s AS holdout
FROM tb.scores AS s LEFT JOIN conversions AS c USING (user_key), overall_mean
WHERE s.campaign = %s
"""


class AudienceTotals(NamedTuple):
    model_version: int
    auc: float | None
    holdout_users: int
    expected_conversions: float
    expected_value: float


class ConversionCounts(NamedTuple):
    converted_count: int
    user_count: int

    @property
    def rate(self) -> float:
        return self.converted_count / self.user_count


def create_candidates(
    transaction: Transaction, campaign: str, conversions: EventFilter, as_of: date, holdout_share: float
) -> None:
    """Create the table of candidates, with each user who has a score for `campaign`."""
    condition, parameters = conversions.build_pair_condition()
    query = CREATE_CANDIDATES.format(condition=condition)
    transaction.execute(query, [as_of, as_of, *parameters, campaign, holdout_share, campaign])


def count_candidates(transaction: Transaction) -> int:
    return fetch_scalar(transaction, "SELECT count(*) FROM pg_temp.candidates")


def has_expected_values(transaction: Transaction) -> bool:
    return bool(fetch_scalar(transaction, "SELECT bool_or(expected_value <> 0) FROM pg_temp.candidates"))


def read_last_conversion_day(transaction: Transaction) -> date | None:
    return fetch_scalar(transaction, "SELECT max(last_day) FROM pg_temp.candidates")


def delete_converted_candidates(transaction: Transaction, conversions: EventFilter, since: date) -> None:
    """Delete the candidates with a loaded or a pending pushed conversion on or after `since`."""
    transaction.execute("DELETE FROM pg_temp.candidates WHERE last_day >= %s", [since])
    condition, parameters = conversions.build_item_condition()
    user_keys = fetch_scalar(
        transaction,
        f"SELECT array(SELECT DISTINCT user_key FROM tb_private.pushed_events WHERE day >= %s AND {condition})",
        [since, *parameters],
    )
    transaction.execute("DELETE FROM pg_temp.candidates WHERE user_key IN (SELECT unnest(%s::bigint[]))", [user_keys])


def filter_candidates(transaction: Transaction, user_ids: Iterable[str]) -> None:
    """Delete the candidates who are not in `user_ids`."""
    transaction.execute(
        "DELETE FROM pg_temp.candidates AS c "
        "WHERE NOT EXISTS (SELECT FROM unnest(%s::text[]) AS p (user_id) WHERE p.user_id = c.user_id)",
        [list(user_ids)],
    )


def filter_candidates_by_attributes(transaction: Transaction, condition: str) -> None:
    """Delete the candidates who do not meet `condition`, which is SQL over the current `a.attributes`."""
    # Citus cannot join a temporary table to its own. A user with no attributes is tested with nulls.
    transaction.execute(
        "CREATE TEMPORARY TABLE matches ON COMMIT DROP AS "
        f"SELECT user_key, {condition} IS true AS is_match FROM tb.current_user_attributes AS a"
    )
    is_null_match = fetch_scalar(
        transaction, f"SELECT {condition} IS true FROM (SELECT jsonb '{{}}' AS attributes) AS a"
    )
    transaction.execute(
        f"DELETE FROM pg_temp.candidates AS c WHERE {'' if is_null_match else 'NOT'} EXISTS "
        "(SELECT FROM pg_temp.matches AS m WHERE m.user_key = c.user_key AND m.is_match <> %s)",
        [is_null_match],
    )


def insert_audience(
    transaction: Transaction,
    campaign: str,
    model_id: int,
    as_of: date,
    options: dict[str, Any],
    definition: dict[str, Any],
) -> int:
    """Insert an audience with no members, and return its id."""
    return fetch_scalar(
        transaction,
        "INSERT INTO tb_private.audiences (campaign, model_id, as_of, options, definition) "
        "VALUES (%s, %s, %s, %s, %s) RETURNING audience_id",
        [campaign, model_id, as_of, Jsonb(options), Jsonb(definition)],
    )


def insert_members(
    transaction: Transaction, audience_id: int, rank_column: RankColumn, threshold: float | None, limit: int | None
) -> None:
    """Insert the `limit` candidates with the highest `rank_column`, of those at or above `threshold`."""
    order = f'ORDER BY {rank_column} DESC, user_id COLLATE "C"'
    transaction.execute(
        "INSERT INTO tb_private.audience_members (audience_id, user_key, score, expected_value, holdout, rank) "
        f"SELECT %s, user_key, score, expected_value, holdout, row_number() OVER ({order}) "
        f"FROM pg_temp.candidates WHERE {rank_column} >= coalesce(%s::float8, '-infinity') {order} LIMIT %s",
        [audience_id, threshold, limit],
    )


def read_targeted_members(connection: Connection, audience_id: int, columns: Sequence[str]) -> list[tuple[Any, ...]]:
    """Return `columns` of tb.audience_members for the members who are not in the holdout, by rank."""
    query = f"SELECT {', '.join(columns)} FROM tb.audience_members WHERE audience_id = %s AND NOT holdout ORDER BY rank"
    return connection.execute(query, [audience_id]).fetchall()


def read_audience_totals(connection: Connection, audience_id: int) -> AudienceTotals:
    [row] = connection.execute(
        "SELECT a.model_version, c.auc, holdout_users, expected_conversions, expected_value "
        "FROM tb.audiences AS a JOIN tb.campaigns AS c USING (campaign) WHERE audience_id = %s",
        [audience_id],
    )
    return AudienceTotals(*row)


def find_audience(connection: Connection, audience_id: int) -> tuple[date, dict[str, Any]] | None:
    """Return the audience's day, and its campaign's definition on that day."""
    query = "SELECT as_of, definition FROM tb_private.audiences WHERE audience_id = %s"
    return connection.execute(query, [audience_id]).fetchone()


def count_member_conversions(
    connection: Connection, audience_id: int, conversions: EventFilter, first_day: date, last_day: date
) -> list[ConversionCounts]:
    """Return the counts of the targeted members, then those of the holdout. An empty group is omitted."""
    condition, parameters = conversions.build_pair_condition()
    rows = connection.execute(
        "SELECT holdout, count(c.user_key), count(*) FROM tb_private.audience_members LEFT JOIN ("
        f"SELECT DISTINCT user_key FROM tb.loaded_counts WHERE day BETWEEN %s AND %s AND {condition}"
        ") AS c USING (user_key) WHERE audience_id = %s GROUP BY holdout ORDER BY holdout",
        [first_day, last_day, *parameters, audience_id],
    )
    return [ConversionCounts(converted_count, user_count) for _, converted_count, user_count in rows]


def delete_audience(transaction: Transaction, audience_id: int) -> bool:
    """Delete the audience and its members. Return whether it existed."""
    transaction.execute("DELETE FROM tb_private.audience_members WHERE audience_id = %s", [audience_id])
    return transaction.execute("DELETE FROM tb_private.audiences WHERE audience_id = %s", [audience_id]).rowcount > 0
