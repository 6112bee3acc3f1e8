"""A SQL feature store for behavioural targeting."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from tbstore.db.compiler.definitions import FeatureDefinition, ViewDefinition
from tbstore.errors import TbstoreError
from tbstore.version import __version__

if TYPE_CHECKING:
    from tbstore.store import Store

__all__ = ["FeatureDefinition", "Store", "TbstoreError", "ViewDefinition", "__version__", "connect"]


def connect(db: str | os.PathLike[str] | None = None) -> Store:
    """Open a store, and create it on first use.

    Args:
        db: A postgresql:// URL, or the directory of an embedded server. Default: TBSTORE_DB, or else ./.tbstore.
    """
    from tbstore.store import Store

    return Store(db)


if not TYPE_CHECKING:  # A type checker would accept any attribute of a module that has __getattr__.

    def __getattr__(name: str) -> Any:
        """Import `Store` on first use, so that `tbstore --help` does not load the database driver."""
        if name != "Store":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from tbstore.store import Store

        return Store

    def __dir__() -> list[str]:
        return __all__
