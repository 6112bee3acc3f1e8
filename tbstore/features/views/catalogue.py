"""All feature views of a store."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tbstore.db.connection import Connection
from tbstore.db.queries.features.definitions import read_current_views
from tbstore.features.views.attributes import build_attribute_view
from tbstore.features.views.builtin import VIEWS
from tbstore.features.views.declared import build_declared_view
from tbstore.features.views.definition import View

if TYPE_CHECKING:
    from tbstore.db.snapshot import Snapshot


def read_declared_views(source: Connection | Snapshot) -> dict[str, View]:
    """Return the views whose columns depend on the store, by name: the declared ones and the user attributes."""
    views = [*map(build_declared_view, read_current_views(source)), build_attribute_view(source)]
    return {view.name: view for view in views if view}


def read_views(source: Connection | Snapshot) -> dict[str, View]:
    return VIEWS | read_declared_views(source)
