"""The nine features as a GROUP BY over daily counts. It runs in both Postgres and DuckDB."""

from tbstore.features.names import FEATURES

FEATURE_COLUMNS = ", ".join(FEATURES)


def build_features_query(day: str, counts: str = "daily_counts AS c", keys: str = "c.user_id") -> str:
    """Return the query for the as-of day `day`, a SQL expression.

    `counts` may be a join that supplies `day`, and `keys` then includes the joined table's key.
    """
    return f"""
    SELECT g.*, n AS frequency, n1 - n AS abs_long, n1 - n2 AS abs_short,
        r1 / rh AS rel_long_pos, rh / r1 AS rel_long_neg,
        CASE WHEN t <= 28 THEN 1 ELSE r1 / r2 END AS rel_short_pos,
        CASE WHEN t <= 28 THEN 1 ELSE r2 / r1 END AS rel_short_neg
    FROM (
        SELECT s.*, (n1 + 0.01::float8) / least(28, t) AS r1, (n2 + 0.01::float8) / greatest(t - 28, 1) AS r2,
            (n + 0.01::float8 * t / 28) / t AS rh
        FROM (
            SELECT a.*, least(56, as_of - u.first_day) AS t
            FROM (
                SELECT {keys}, c.event_type, c.item, min({day}) AS as_of, count(*)::integer AS n,
                    (count(*) FILTER (WHERE {day} - c.day <= 28))::integer AS n1,
                    (count(*) FILTER (WHERE {day} - c.day > 28))::integer AS n2,
                    sum(power(1.1::float8, c.day - {day})) AS intensity, min({day} - c.day) AS recency
                FROM {counts} WHERE c.day < {day} AND c.day >= {day} - 56
                GROUP BY {keys}, c.event_type, c.item
            ) AS a JOIN first_days AS u USING (user_id)
        ) AS s
    ) AS g
    """


def build_packed_query(features: str) -> str:
    """Return a query that aggregates the query `features` into one row of parallel arrays per user."""
    arrays = ", ".join(f"array_agg({column}) AS {column}" for column in ["event_type", "item", *FEATURES])
    return f"SELECT user_id, min(as_of)::timestamp AS event_timestamp, {arrays} FROM ({features}) AS f GROUP BY user_id"
