"""Predefined load options for common export formats. preset_columns.py derives the `preset:` columns."""

from dataclasses import replace
from typing import Any

from tbstore.errors import LoadError
from tbstore.events.options import PRESET_EVENT_ID, PRESET_ORDER_PROPERTY, LoadOptions

# GA4 sets user_id only after a sign-in, so using it as well would give one person two ids.
_GA4_OPTIONS = {
    "user": "user_pseudo_id",
    "time": "event_timestamp",
    "event": "event_name",
    "unnest": "items",
    "value": "items.item_revenue",
    "event_id": PRESET_EVENT_ID,
}
_DERIVED_OPTIONS = {
    "user": "preset:user",
    "time": "preset:time",
    "item": "preset:item",
    "event": "preset:event",
    "value": '"preset:price" * "preset:quantity"',
    "event_id": PRESET_EVENT_ID,
}
_TRACKER_OPTIONS = _DERIVED_OPTIONS | {"source_timezone": "UTC"}
PRESETS = {
    "ga4": _GA4_OPTIONS | {"item": "items.item_id"},
    "ga4-names": _GA4_OPTIONS | {"item": "items.item_name"},
    "segment": _TRACKER_OPTIONS,
    "shopify": _DERIVED_OPTIONS | {"value": '"preset:price" * "preset:quantity" - "preset:discount"'},
    "snowplow": _TRACKER_OPTIONS,
}


def apply_preset(options: LoadOptions) -> LoadOptions:
    """Return `options` with defaults from `options.preset`. Explicit options take precedence."""
    if options.preset is None:
        return options
    if options.preset not in PRESETS:
        raise LoadError(f"There is no preset {options.preset!r}. The presets are: {', '.join(PRESETS)}")
    defaults: dict[str, Any] = {
        option: value for option, value in PRESETS[options.preset].items() if getattr(options, option) is None
    }
    if options.event_type:
        defaults.pop("event", None)
    if PRESET_ORDER_PROPERTY[0] not in dict(options.properties + options.measures):
        defaults["properties"] = tuple(sorted([*options.properties, PRESET_ORDER_PROPERTY]))
    return replace(options, **defaults)
