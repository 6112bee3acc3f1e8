"""Keeps the published scores up to date. The model libraries are imported only if some scores are stale."""

from tbstore.db.connection import Connection, acquire_write_lock
from tbstore.db.queries.targeting.campaigns import read_outdated_inputs
from tbstore.db.queries.targeting.scores import delete_slots, read_score_freshness, vacuum_scores
from tbstore.targeting.formatting import format_outdated_model
from tbstore.utils.progress import log


def publish_stale_scores(connection: Connection) -> int:
    """Score the campaigns whose scores are stale, and return how many were scored.

    Inside a transaction of the caller, such as a refresh, the scores commit with it.
    """
    with acquire_write_lock(connection) as transaction:
        is_fresh_by_campaign = read_score_freshness(transaction)
        for campaign, columns in read_outdated_inputs(transaction).items():
            log.warning("%s", format_outdated_model(campaign, columns))
            delete_slots(transaction, [campaign])
            is_fresh_by_campaign.pop(campaign, None)
        if all(is_fresh_by_campaign.values()):
            return 0
        from tbstore.targeting.models.scoring import publish_scores

        return publish_scores(transaction, is_fresh_by_campaign)


def update_scores(connection: Connection) -> int:
    """Commit `publish_stale_scores`, then vacuum the replaced rows. Return how many campaigns were scored."""
    campaign_count = publish_stale_scores(connection)
    if campaign_count:
        vacuum_scores(connection)
    return campaign_count
