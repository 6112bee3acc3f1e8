"""How the catalogue describes a built-in view."""

from collections.abc import Mapping
from typing import NamedTuple

from tbstore.db.compiler.definitions import FeatureDefinition


class ViewDocumentation(NamedTuple):
    relation: str  # Its published rows, in the schema tb.
    features: Mapping[str, FeatureDefinition]
    packed_view: str | None = None  # A view that has the same features as arrays.
