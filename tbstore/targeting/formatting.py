"""The short repr of the objects that Store methods return."""

from datetime import date


def format_repr(instance: object, *attribute_names: str) -> str:
    """Return `ClassName(name=value, ...)` for those of `attribute_names` that are neither None nor an empty tuple."""
    values = {name: getattr(instance, name) for name in attribute_names}
    parts = [f"{name}={_format_value(value)}" for name, value in values.items() if not _is_empty(value)]
    return f"{type(instance).__name__}({', '.join(parts)})"


def _format_value(value: object, max_elements: int = 3) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, date):
        return repr(value.isoformat())
    if isinstance(value, tuple) and len(value) > max_elements:
        return f"({', '.join(map(repr, value[:max_elements]))}, ... {len(value) - max_elements:,} more)"
    return repr(value)


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, tuple) and not value)


def format_outdated_model(campaign: str, columns: list[str]) -> str:
    return (
        f"The campaign {campaign!r} cannot be scored: its model reads features that were changed or dropped "
        f"({', '.join(columns[:10])}). Run `tbstore train`."
    )
