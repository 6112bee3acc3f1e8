"""The campaign type, and the normalization and validation of its fields."""

from collections.abc import Iterable
from dataclasses import dataclass

from tbstore.db.queries.targeting.campaigns import EventFilter
from tbstore.errors import TbstoreError
from tbstore.targeting.formatting import format_repr
from tbstore.utils.ids import normalize_event_type, normalize_id, normalize_item

DEFAULT_WINDOW_DAYS = 7
MAX_WINDOW_DAYS = 365
MAX_NAME_LENGTH = 200

ItemIds = str | int | Iterable[str | int] | None


@dataclass(frozen=True, repr=False)
class Campaign:
    """A conversion to predict. With no `items` and no `category`, an event on any item converts.

    Attributes:
        name: The campaign's unique name.
        event_type: The event type that is a conversion.
        items: The items that convert, sorted.
        category: The path of the category whose items convert, such as "Home > Lighting", or None.
        window_days: The length of the prediction window.
        exposure_type: The event type that shows a user the campaign, or None. With one, only exposed users are
            training examples.
        exposure_items: The items of that event, sorted. With none, any item counts.
    """

    name: str
    event_type: str
    items: tuple[str, ...] = ()
    category: str | None = None
    window_days: int = DEFAULT_WINDOW_DAYS
    exposure_type: str | None = None
    exposure_items: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return format_repr(self, *vars(self))

    @property
    def event_types(self) -> list[str]:
        """The event types on which the labels depend."""
        return [self.event_type, self.exposure_type] if self.exposure_type else [self.event_type]

    @property
    def conversion_filter(self) -> EventFilter:
        return EventFilter(self.event_type, self.items, self.category)


def build_campaign(
    name: str,
    event_type: str | None,
    *,
    items: ItemIds = (),
    category: str | None = None,
    window_days: int = DEFAULT_WINDOW_DAYS,
    exposure_type: str | None = None,
    exposure_items: ItemIds = (),
) -> Campaign:
    """Return a validated campaign, with its ids normalized as a load normalizes them."""
    if category is not None:
        category = " > ".join(level.strip() for level in category.split(">"))
    campaign = Campaign(
        name=normalize_id(name),
        event_type=normalize_event_type(event_type or ""),
        items=_normalize_items(items),
        category=category,
        window_days=window_days,
        exposure_type=exposure_type and normalize_event_type(exposure_type),
        exposure_items=_normalize_items(exposure_items),
    )
    _validate_campaign(campaign)
    return campaign


def _normalize_items(items: ItemIds) -> tuple[str, ...]:
    if items is None or (isinstance(items, str) and not items):
        return ()
    if isinstance(items, str) or not isinstance(items, Iterable):
        items = [items]
    return tuple(sorted(set(map(normalize_item, items))))


def _validate_campaign(campaign: Campaign) -> None:
    if not 0 < len(campaign.name) <= MAX_NAME_LENGTH:
        raise TbstoreError(f"A campaign needs a name of 1 to {MAX_NAME_LENGTH} characters; got {len(campaign.name)}.")
    subject = f"The campaign {campaign.name!r}"
    if any("\0" in text for text in [campaign.name, *campaign.items]):
        raise TbstoreError(f"{subject} has a NUL character in its name or items. Remove it.")
    if not campaign.event_type:
        raise TbstoreError(f"{subject} needs --event-type.")
    if campaign.items and campaign.category:
        raise TbstoreError(f"{subject} takes items or a category, not both; got items and {campaign.category!r}.")
    if campaign.exposure_items and not campaign.exposure_type:
        raise TbstoreError(f"{subject} has --exposure-item, which requires --exposure.")
    if not 1 <= campaign.window_days <= MAX_WINDOW_DAYS:
        raise TbstoreError(f"{subject} needs a --window of 1 to {MAX_WINDOW_DAYS} days; got {campaign.window_days}.")
