"""What scoring and training publish, so that tb.campaign_inputs_at gives the inputs that the models get."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import date, datetime
from typing import TYPE_CHECKING, NamedTuple

from tbstore.db.connection import Transaction

if TYPE_CHECKING:
    import numpy as np

_COPY_STATISTICS = """
COPY tb_private.campaign_statistics (
    campaign, first_day, known_from, item_statistics, pair_keys,
    loosely_related_weights, closely_related_weights, predictive_weights
) FROM STDIN (FORMAT binary)
"""
_UPDATE_LAST_DAYS = """
UPDATE tb_private.campaign_statistics AS s SET last_day = ranges.last_day
FROM (
    SELECT campaign, first_day,
        coalesce(lead(first_day) OVER (PARTITION BY campaign ORDER BY first_day) - 1, 'infinity') AS last_day
    FROM tb_private.campaign_statistics WHERE campaign = ANY(%s)
) AS ranges
WHERE (s.campaign, s.first_day) = (ranges.campaign, ranges.first_day) AND s.last_day <> ranges.last_day
"""


class CampaignScope(NamedTuple):
    campaign: str
    conversion_type: str
    items: list[str]
    category: str | None
    parent_category: str | None
    is_exposed: bool
    event_types: list[str]


class StatisticsRow(NamedTuple):
    campaign: str
    day: date
    known_from: datetime
    values: np.ndarray  # (n_statistics,)
    pair_keys: np.ndarray  # (n_related,)
    relation_weights: np.ndarray  # (n_related, n_relations)


def _delete_scopes(transaction: Transaction, campaigns: list[str]) -> None:
    transaction.execute("DELETE FROM tb_private.campaign_scopes WHERE campaign = ANY(%s)", [campaigns])
    transaction.execute("DELETE FROM tb_private.campaign_event_types WHERE campaign = ANY(%s)", [campaigns])


def delete_campaign_inputs(transaction: Transaction, campaigns: list[str]) -> None:
    _delete_scopes(transaction, campaigns)
    transaction.execute("DELETE FROM tb_private.campaign_statistics WHERE campaign = ANY(%s)", [campaigns])


def replace_scopes(transaction: Transaction, scopes: Sequence[CampaignScope]) -> None:
    _delete_scopes(transaction, [scope.campaign for scope in scopes])
    with transaction.cursor().copy("COPY tb_private.campaign_scopes FROM STDIN") as copy:
        for scope in scopes:
            copy.write_row(scope[:-1])
    with transaction.cursor().copy("COPY tb_private.campaign_event_types FROM STDIN") as copy:
        for scope in scopes:
            for event_type in scope.event_types:
                copy.write_row((scope.campaign, event_type))


def replace_statistics(
    transaction: Transaction, rows: Sequence[StatisticsRow], first_day: date, last_day: date
) -> None:
    """Replace what the campaigns of `rows` have from `first_day` through `last_day`, and delete their pruned days."""
    from tbstore.db.copy import encode_binary_array

    campaigns = list({row.campaign for row in rows})
    transaction.execute(
        "DELETE FROM tb_private.campaign_statistics "
        "WHERE campaign = ANY(%s) AND (first_day BETWEEN %s AND %s OR last_day < tb_private.kept_from())",
        [campaigns, first_day, last_day],
    )
    with transaction.cursor().copy(_COPY_STATISTICS) as copy:
        copy.set_types(["text", "date", "timestamptz", *["bytea"] * 5])  # bytea passes the encoded arrays through.
        for row in rows:
            order = row.pair_keys.argsort()
            arrays = [row.values, row.pair_keys[order], *row.relation_weights[order].T]
            copy.write_row((row.campaign, row.day, row.known_from, *map(encode_binary_array, arrays)))
    transaction.execute(_UPDATE_LAST_DAYS, [campaigns])
