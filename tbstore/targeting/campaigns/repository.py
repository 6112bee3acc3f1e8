"""Reads, saves and removes the store's campaigns."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict

from tbstore.db.connection import Connection, begin_transaction, fetch_scalar
from tbstore.db.queries.targeting import campaigns as campaign_queries
from tbstore.errors import TbstoreError
from tbstore.targeting.campaigns.definition import Campaign, build_campaign
from tbstore.utils.ids import normalize_id
from tbstore.utils.progress import log


def _list_names(names: str | Sequence[str]) -> list[str]:
    """Return the normalized names. A Campaign stands for its name."""
    values = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    return [normalize_id(value.name if isinstance(value, Campaign) else value) for value in values]


def read_campaigns(connection: Connection, names: str | Sequence[str] = ()) -> list[Campaign]:
    """Return the campaigns in `names`, in that order, or all campaigns if `names` is an empty sequence."""
    campaigns = {row["name"]: build_campaign(**row) for row in campaign_queries.read_definitions(connection)}
    if not campaigns:
        raise TbstoreError("There is no campaign yet. Add one: tbstore campaign add NAME --event-type TYPE --item ITEM")
    requested_names = dict.fromkeys(_list_names(names))
    for name in requested_names:
        if name not in campaigns:
            raise TbstoreError(f"There is no campaign {name!r}. `tbstore campaign list` shows them.")
    return [campaigns[name] for name in requested_names or campaigns]


def save_campaigns(connection: Connection, campaigns: Sequence[Campaign], *, replace: bool) -> None:
    """Save `campaigns` in one transaction. One that is already stored with the same definition is skipped."""
    with begin_transaction(connection) as transaction:
        for campaign in campaigns:
            check_references(transaction, campaign)
            stored_definition = campaign_queries.find_definition(transaction, campaign.name)
            if stored_definition and build_campaign(**stored_definition) == campaign:
                continue
            if stored_definition and not replace:
                raise TbstoreError(
                    f"The campaign {campaign.name!r} exists with a different definition. Pass --replace to redefine it."
                )
            # Deleting the row detaches the model and the scores of the previous definition.
            campaign_queries.delete_campaigns(transaction, [campaign.name])
            campaign_queries.insert_campaign(transaction, asdict(campaign))


def remove_campaigns(connection: Connection, names: str | Sequence[str]) -> None:
    """Remove the campaigns in `names`. Their models and saved audiences are kept."""
    names = _list_names(names)
    if names:  # read_campaigns would return all campaigns for an empty sequence.
        campaign_queries.delete_campaigns(connection, [campaign.name for campaign in read_campaigns(connection, names)])


def check_references(connection: Connection, campaign: Campaign) -> None:
    """Raise for an unknown category. Only warn about unknown events, which may be loaded later."""
    category_exists = "SELECT EXISTS (SELECT FROM tb.item_categories WHERE category = %s)"
    if campaign.category is not None and not fetch_scalar(connection, category_exists, [campaign.category]):
        raise TbstoreError(f"The catalogue has no category {campaign.category!r}. See tb.item_categories.")
    _warn_about_missing_events(connection, campaign.name, campaign.event_type, campaign.items)
    if campaign.exposure_type is not None:
        _warn_about_missing_events(connection, campaign.name, campaign.exposure_type, campaign.exposure_items)


def _warn_about_missing_events(connection: Connection, name: str, event_type: str, items: Sequence[str]) -> None:
    if not fetch_scalar(connection, "SELECT EXISTS (SELECT FROM tb.pairs WHERE event_type = %s)", [event_type]):
        stored_types = fetch_scalar(connection, "SELECT string_agg(DISTINCT event_type, ', ') FROM tb.pairs")
        log.warning("%s: the store has no %r events. It has: %s", name, event_type, stored_types or "none")
        return
    query = "SELECT item FROM tb.pairs WHERE event_type = %s AND item = ANY(%s)"
    missing_items = set(items) - {item for (item,) in connection.execute(query, [event_type, list(items)])}
    if missing_items:
        log.warning("%s: the store has no %r events for %s.", name, event_type, ", ".join(sorted(missing_items)))
