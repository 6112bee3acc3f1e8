"""The utility model: the probability that a user clicks on a keyword's ads within the horizon."""

from datetime import date

import numpy as np

from tbstore.db.connection import Connection
from tbstore.db.queries.models import Json, load_model
from tbstore.errors import TrainingError
from tbstore.keywords.models.inputs import INPUT_NAMES, build_inputs
from tbstore.keywords.models.learners import build_scorer
from tbstore.keywords.settings import require_event_types
from tbstore.keywords.statistics.history import Histories
from tbstore.learning.calibration import Calibration

MODEL_KIND = "keywords"
MODEL_NAME = "utility"


class UtilityModel:
    def __init__(self, parameters: Json, trained_through: date | None = None) -> None:
        self.trained_through = trained_through
        self._scorer = build_scorer(parameters["fitted"])
        self._calibration = Calibration(*parameters["calibration"])
        # The factor from a keyword's click probability to that of its contexts that the user has not had.
        self.unseen_context_rate: float = parameters["spill"]

    def predict_probabilities(self, histories: Histories, log_statistics: np.ndarray) -> np.ndarray:
        """Return the click probability of each row of `histories`, of shape (n_rows,)."""
        margins = self._scorer(build_inputs(histories, log_statistics))
        return self._calibration.predict_probability(margins)


def load_utility_model(connection: Connection) -> UtilityModel:
    """Return the latest version, or raise an error if it is missing or incompatible with the store's settings."""
    event_types = require_event_types(connection)
    stored_model = load_model(connection, MODEL_KIND, MODEL_NAME)
    if stored_model is None:
        raise TrainingError("There is no keyword model yet. Run `tbstore keywords train`.")
    settings = stored_model.settings
    if settings["event_types"] != event_types.by_kind:
        raise TrainingError(
            f"The keyword model is for other event types: its search, impression and click types are "
            f"{settings['event_types']}, and the store's are {event_types.by_kind}. Run `tbstore keywords train`."
        )
    if settings["inputs"] != list(INPUT_NAMES):
        raise TrainingError("The keyword model has other inputs than this version uses. Run `tbstore keywords train`.")
    return UtilityModel(stored_model.parameters, date.fromisoformat(settings["trained_through"]))
