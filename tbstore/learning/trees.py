"""Imports XGBoost, and serializes its trees in the JSON model format, which later XGBoost versions can read."""

from __future__ import annotations

import json
from types import ModuleType
from typing import TYPE_CHECKING

from tbstore.db.queries.models import Json
from tbstore.errors import TrainingError
from tbstore.learning.forest import Forest

if TYPE_CHECKING:
    from xgboost import Booster


def import_xgboost() -> ModuleType:
    try:
        import xgboost
    except (ImportError, OSError, ValueError) as error:  # XGBoostError is a ValueError.
        raise TrainingError(
            f"XGBoost cannot be loaded, and tree models need it: {str(error).strip().splitlines()[0]}\n"
            "On macOS it needs the OpenMP runtime: brew install libomp"
        ) from error
    return xgboost


def serialize_trees(booster: Booster) -> Json:
    return json.loads(booster.save_raw("json"))


def deserialize_trees(model: Json) -> Booster | Forest:
    """Without XGBoost, return the slower NumPy evaluator, so that a stored model still scores."""
    try:
        xgboost = import_xgboost()
    except TrainingError:
        return Forest(model)
    return xgboost.Booster(model_file=bytearray(json.dumps(model), "utf-8"))
