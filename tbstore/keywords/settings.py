"""The event types that carry keywords."""

from dataclasses import dataclass
from typing import Any

from tbstore.db.connection import Connection, acquire_write_lock, fetch_scalar
from tbstore.db.queries.keywords import refresh_statistics, upsert_event_types, vacuum_statistics
from tbstore.db.queries.settings import read_settings
from tbstore.errors import TbstoreError
from tbstore.utils.ids import normalize_event_type
from tbstore.utils.progress import track_progress


@dataclass(frozen=True)
class EventTypes:
    """The store's event type for each role in keyword profiles.

    Attributes:
        search: The event type of searches. Their items are the keywords.
        click: The event type of ad clicks. It can equal `search`.
        impression: The event type of ad impressions, or None.
        conversion: The event type of conversions, from which tb.keyword_lift is computed, or None.
    """

    search: str
    click: str
    impression: str | None = None
    conversion: str | None = None

    @property
    def by_kind(self) -> list[str | None]:
        """The search, impression and click types, in that order."""
        return [self.search, self.impression, self.click]


def _find_event_types(connection: Connection) -> EventTypes | None:
    query = "SELECT search_event, click_event, impression_event, conversion_event FROM tb.keyword_settings"
    row = connection.execute(query).fetchone()
    return None if row is None else EventTypes(*row)


def require_event_types(connection: Connection) -> EventTypes:
    """Return the stored event types, or raise an error if none are set."""
    event_types = _find_event_types(connection)
    if event_types is None:
        raise TbstoreError(
            "No keyword event types are set. Run `tbstore keywords train --search-event TYPE --click-event TYPE`."
        )
    return event_types


def update_event_types(
    connection: Connection, *, search: str | None, click: str | None, impression: str | None, conversion: str | None
) -> EventTypes:
    """Store the event types and publish their statistics. None leaves a type unchanged, and "" unsets it."""
    requested = {"search": search, "click": click, "impression": impression, "conversion": conversion}
    changes = {role: normalize_event_type(name) or None for role, name in requested.items() if name is not None}
    with acquire_write_lock(connection) as transaction:
        old_types = _find_event_types(transaction)
        types_by_role: dict[str, Any] = (vars(old_types) if old_types else {}) | changes
        _check_types_exist(transaction, types_by_role, changes)
        new_types = EventTypes(**types_by_role)
        published_day = read_settings(transaction).published_day
        if new_types == old_types and published_day:
            return new_types
        upsert_event_types(transaction, **vars(new_types))
        _check_types_have_items(transaction, new_types)
        with track_progress("Publishing keyword statistics"):
            if published_day:
                refresh_statistics(transaction, published_day)
            else:
                transaction.execute("CALL tb.refresh()")
    if old_types:
        vacuum_statistics(connection)
    return new_types


def _check_types_exist(
    connection: Connection, types_by_role: dict[str, str | None], changes: dict[str, str | None]
) -> None:
    query = "SELECT DISTINCT event_type FROM tb.daily_volume ORDER BY 1"
    loaded_types = [name for (name,) in connection.execute(query)]
    if not loaded_types:
        raise TbstoreError("The store holds no events. Load some first: tbstore load FILE")
    hint = f"The store's event types are: {', '.join(loaded_types)}"
    if not (types_by_role.get("search") and types_by_role.get("click")):
        raise TbstoreError(f"--search-event and --click-event are both required, and can be equal. {hint}")
    for role, name in changes.items():
        if name and name not in loaded_types:
            raise TbstoreError(f"--{role}-event is {name!r}, but no such events are loaded. {hint}")


def _check_types_have_items(connection: Connection, event_types: EventTypes) -> None:
    for role, name in (("search", event_types.search), ("click", event_types.click)):
        if not fetch_scalar(connection, f"SELECT EXISTS (SELECT 1 FROM tb.keyword_pairs WHERE is_{role})"):
            raise TbstoreError(
                f"--{role}-event is {name!r}, but none of those events has an item to use as its keyword. "
                "Load them with the keyword column as --item."
            )
