"""Compares a view's new definition with its stored one, and checks what depends on the difference."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from tbstore.errors import DefinitionError

if TYPE_CHECKING:
    from tbstore.db.queries.features.definitions import Consumer, StoredView


@dataclass(frozen=True)
class ViewChange:
    """What an apply does to one declared view.

    Attributes:
        name: The view's name.
        action: "create", "change", "drop" or "keep".
        version: Its version afterwards, or the dropped one.
        added: The new columns.
        changed: The columns whose definition changes.
        removed: The columns that it no longer has.
    """

    name: str
    action: Literal["create", "change", "drop", "keep"]
    version: int
    added: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        heading = f"{self.action} {self.name}, version {self.version}"
        groups = {"added": self.added, "changed": self.changed, "removed": self.removed}
        return "\n".join([heading, *(f"  {label}: {', '.join(names)}" for label, names in groups.items() if names)])


def _get_fingerprints(view: StoredView | None) -> dict[str, str]:
    return {column["name"]: column["fingerprint"] for column in view.columns} if view else {}


def compare_views(old: StoredView | None, new: StoredView | None) -> ViewChange:
    """One of `old` and `new` can be None."""
    old_columns = _get_fingerprints(old)
    new_columns = _get_fingerprints(new)
    latest = new or old
    assert latest is not None
    return ViewChange(
        latest.name,
        "create" if old is None else "drop" if new is None else "change",
        latest.version,
        added=[name for name in new_columns if name not in old_columns],
        changed=[name for name in new_columns if old_columns.get(name, new_columns[name]) != new_columns[name]],
        removed=[name for name in old_columns if name not in new_columns],
    )


def check_consumers(
    change: ViewChange, new: StoredView | None, consumers: list[Consumer], *, is_replaceable: bool, force: bool
) -> None:
    """Refuse a change to what `consumers` read. `is_replaceable` says that every old column keeps its name and type."""
    sql_objects = list(dict.fromkeys(consumer.name for consumer in consumers if consumer.kind == "sql"))
    if sql_objects and not is_replaceable:
        loss = "be dropped" if change.action == "drop" else "lose a column or change a column's type"
        raise DefinitionError(
            f"views.{change.name}: the view cannot {loss} while these SQL objects depend on it: "
            f"{', '.join(sql_objects)}. Drop them first, or keep the view's columns. Nothing was changed."
        )
    new_fingerprints = _get_fingerprints(new)
    columns_by_consumer: dict[str, dict[str, None]] = {}
    for consumer in consumers:
        label = f"the model of {consumer.name}" if consumer.kind == "model" else consumer.name
        for column in change.changed + change.removed:
            restores_trained_column = (column, consumer.fingerprint) in new_fingerprints.items()
            if consumer.column_name in (None, column) and not restores_trained_column:
                columns_by_consumer.setdefault(label, {})[column] = None
    if columns_by_consumer and not force:
        uses = [f"{label} reads {', '.join(columns)}" for label, columns in columns_by_consumer.items()]
        alternative = "Keep the view" if new is None else "Declare a new definition under another name"
        raise DefinitionError(
            f"views.{change.name}: this changes or removes features that are in use: {'; '.join(uses[:10])}. "
            f"Nothing was changed. {alternative}, or confirm with --force. A model must then be retrained."
        )
