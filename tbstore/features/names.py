"""The names and types of the nine features."""

from tbstore.db.compiler.builtin_features import NINE_FEATURES

FEATURES: dict[str, type] = {
    name: float if feature.half_life or name.startswith("rel_") else int for name, feature in NINE_FEATURES.items()
}
