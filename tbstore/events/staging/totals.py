"""Finds the total rows that have a time. Their label is in the user column, where it can also be a real user's id."""

from collections.abc import Iterable

from tbstore.errors import LoadError
from tbstore.events.duckdb_utils import DuckDBConnection, quote_literal
from tbstore.events.readers.report_rows import TOTAL_LABEL
from tbstore.events.staging.arrays import Columns, to_table
from tbstore.utils.ids import NO_ITEM

MAX_ROUNDING_ERROR = 0.011  # A total can be rounded to cents, or be the sum of unrounded values.

# `subject` is the user of a subtotal such as "ann Total" or "Total for ann", and '' for a total of all users.
_CREATE_LABELS = f"""
CREATE OR REPLACE TABLE total_labels AS
SELECT * FROM (
    SELECT number, user_id, trim(regexp_replace(
        user_id, {quote_literal(rf"(?i)^(?:{TOTAL_LABEL})(?: for |[ :]+|$)(?:[(].*[)]$)?| (?:{TOTAL_LABEL}):?$")}, ''
    )) AS subject
    FROM users
) WHERE subject <> user_id AND (subject = '' OR subject IN (SELECT user_id FROM users))
"""
_CLASSIFY_LABELS = f"""
WITH user_events AS (
    SELECT e.*, user_id, nullif(item, {quote_literal(NO_ITEM)}) AS item
    FROM total_events AS e JOIN users ON users.number = e.user JOIN pairs ON pairs.number = e.pair
    WHERE e.user NOT IN (SELECT number FROM total_labels)
),
sums AS (
    SELECT file, day, coalesce(user_id, '') AS subject, sum(value) AS value, sum(events) AS events,
        count(*) > 1 OR count(item) > 0 AS is_distinctive
    FROM user_events GROUP BY GROUPING SETS ((file), (file, day), (file, user_id))
),
label_rows AS (
    SELECT l.number, l.user_id, nullif(p.item, {quote_literal(NO_ITEM)}) AS item, EXISTS (
        FROM sums AS s
        WHERE s.file = e.file AND s.subject = l.subject AND coalesce(s.day, e.day) = e.day AND is_distinctive AND if(
            e.value = 0, e.events > 1 AND e.events = s.events, abs(e.value - s.value) < {MAX_ROUNDING_ERROR}
        )
    ) AS is_sum
    FROM total_events AS e JOIN total_labels AS l ON l.number = e.user JOIN pairs AS p ON p.number = e.pair
)
SELECT number, user_id, bool_and(is_sum) AND count(item) = 0 AS is_total, NOT bool_and(is_sum) AND if(
    user_id = lower(user_id),
    count(item) > 0 OR (SELECT count(item) = 0 FROM user_events),
    bool_or(item IN (SELECT item FROM user_events))
) AS is_user
FROM label_rows GROUP BY number, user_id ORDER BY user_id
"""


def find_total_numbers(database: DuckDBConnection, chunks: Iterable[Columns]) -> list[int]:
    """Return the numbers of the user ids that label totals. `chunks` are the events, and are read only if needed.

    A total has no item, and the sum of the other rows of its file, day or user. A user's rows resemble the others.
    Raise LoadError for a label that is neither.
    """
    [(label_count,)] = database.execute(_CREATE_LABELS).fetchall()
    if not label_count:
        return []
    database.execute(
        "CREATE OR REPLACE TABLE total_events (file INT, user INT, pair INT, day INT, events INT, value DOUBLE)"
    )
    column_names = database.table("total_events").columns
    for events in chunks:
        database.from_arrow(to_table(**{name: events[name] for name in column_names})).insert_into("total_events")
    labels = database.execute(_CLASSIFY_LABELS).fetchall()
    database.execute("DROP TABLE total_events")
    if ambiguous_ids := [user_id for _, user_id, is_total, is_user in labels if not (is_total or is_user)]:
        raise LoadError(
            f"The user id {ambiguous_ids[0]!r} could be the label of a total row. If it is, list it in "
            "--placeholder-ids. If it is a user, say --placeholder-ids none."
        )
    return [number for number, _, is_total, _ in labels if is_total]
