"""Saves and loads campaign models. Campaigns that share a pooled model reference a single stored copy of it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from uuid import UUID

import numpy as np

from tbstore.db.connection import Connection, Transaction, begin_transaction
from tbstore.db.queries.models import Json, StoredModel, add_model_versions, load_campaign_models, load_model
from tbstore.db.queries.targeting.campaigns import read_outdated_inputs, set_active_models
from tbstore.errors import TrainingError
from tbstore.features.formulas import Parameters
from tbstore.learning.calibration import Calibration
from tbstore.targeting.campaigns.definition import Campaign, build_campaign
from tbstore.targeting.campaigns.repository import read_campaigns
from tbstore.targeting.datasets.batches import FeatureBatch
from tbstore.targeting.formatting import format_outdated_model
from tbstore.targeting.models.blend import BlendModel
from tbstore.targeting.models.logistic import LogisticModel
from tbstore.targeting.models.paper import PaperModel
from tbstore.targeting.models.pooled import PooledModel
from tbstore.targeting.models.protocols import Model

# Format 1 referenced inputs by label. Migration 0007 converts it.
FORMAT_VERSION = 2
FORMS_BY_CLASS: dict[type, str] = {
    PaperModel: "svm",
    LogisticModel: "logistic",
    PooledModel: "trees",
    BlendModel: "blend",
}


def list_model_inputs(model: Model) -> list[str]:
    """Return the ids of the dense inputs of `model`. The paper's recipe has none."""
    if isinstance(model, BlendModel):
        return model.pooled.input_ids  # They include the regression's.
    return model.input_ids if isinstance(model, PooledModel | LogisticModel) else []


@dataclass(frozen=True)
class CampaignModel:
    campaign: Campaign
    model: Model
    calibration: Calibration
    event_types: tuple[str, ...]
    feature_parameters: Parameters
    settings: Json
    metrics: Json
    model_id: int = 0  # 0 unless it was loaded from the store.

    def predict_probabilities(self, batch: FeatureBatch) -> np.ndarray:
        return self.calibration.predict_probability(self.model.predict_margins(batch))


def save_models(connection: Connection, models: Sequence[CampaignModel]) -> dict[str, int]:
    """Store and activate `models` in one transaction, and return the new version of each campaign."""
    pooled_references: dict[UUID, Json] = {}
    records = {}
    with begin_transaction(connection) as transaction:
        stored_campaigns = set(read_campaigns(transaction))
        for trained in models:
            if trained.campaign not in stored_campaigns:
                raise TrainingError(f"The campaign {trained.campaign.name!r} changed during training. Train again.")
            parameters = {
                "format": FORMAT_VERSION,
                "form": FORMS_BY_CLASS[type(trained.model)],
                "model": None if isinstance(trained.model, PooledModel) else trained.model.to_json(),
                "pooled": _save_pooled_model(transaction, trained, pooled_references),
                "calibration": trained.calibration._asdict(),
                "event_types": trained.event_types,
            }
            definition = {"campaign": asdict(trained.campaign), "features": asdict(trained.feature_parameters)}
            records[trained.campaign.name] = (trained.settings | definition, trained.metrics, parameters)
        versions = add_model_versions(transaction, "campaign", records)
        set_active_models(transaction, [model_id for model_id, _, _ in versions])
    return {name: version for _, name, version in versions}


def _save_pooled_model(transaction: Transaction, trained: CampaignModel, references: dict[UUID, Json]) -> Json | None:
    """Return the name and version of the pooled model in `trained`, if any. Store it unless it is in `references`."""
    pooled = trained.model.pooled if isinstance(trained.model, BlendModel) else trained.model
    if not isinstance(pooled, PooledModel):
        return None
    if pooled.uuid not in references:
        name = f"{trained.campaign.event_type} within {trained.campaign.window_days} days"
        settings = {"known_at": trained.settings["known_at"]}
        [(_, _, version)] = add_model_versions(transaction, "pooled", {name: (settings, {}, pooled.to_json())})
        references[pooled.uuid] = {"name": name, "version": version}
    return references[pooled.uuid]


def load_models(connection: Connection, names: Sequence[str]) -> list[CampaignModel]:
    """Return the active model of each campaign in `names`."""
    stored_by_name = {stored.name: stored for stored in load_campaign_models(connection, names)}
    pooled_cache: dict[tuple[str, int], PooledModel] = {}
    outdated_inputs = read_outdated_inputs(connection)
    models = []
    for name in names:
        stored = stored_by_name.get(name)
        if stored is None:
            raise TrainingError(f"The campaign {name!r} has no model yet. Run `tbstore train`.")
        if name in outdated_inputs:
            raise TrainingError(format_outdated_model(name, outdated_inputs[name]))
        models.append(_build_campaign_model(connection, stored, pooled_cache))
    return models


def load_model_version(connection: Connection, name: str, version: int) -> CampaignModel:
    stored = load_model(connection, "campaign", name, version)
    if stored is None:
        raise TrainingError(f"The campaign {name!r} has no model of version {version}.")
    return _build_campaign_model(connection, stored, {})


def _build_campaign_model(
    connection: Connection, stored: StoredModel, pooled_cache: dict[tuple[str, int], PooledModel]
) -> CampaignModel:
    parameters = stored.parameters
    if parameters["format"] > FORMAT_VERSION:
        raise TrainingError(
            f"The model of {stored.name!r} has format {parameters['format']}, from a newer tbstore. "
            "Upgrade tbstore, or train it again."
        )
    return CampaignModel(
        campaign=build_campaign(**stored.settings["campaign"]),
        model=_deserialize_model(connection, parameters, pooled_cache),
        calibration=Calibration(**parameters["calibration"]),
        event_types=tuple(parameters["event_types"]),
        feature_parameters=Parameters(**stored.settings["features"]),
        settings=stored.settings,
        metrics=stored.metrics,
        model_id=stored.model_id,
    )


def _deserialize_model(
    connection: Connection, parameters: Json, pooled_cache: dict[tuple[str, int], PooledModel]
) -> Model:
    form = parameters["form"]
    if form == "svm":
        return PaperModel.from_json(parameters["model"])
    if form == "logistic":
        return LogisticModel.from_json(parameters["model"])
    key = (parameters["pooled"]["name"], parameters["pooled"]["version"])
    if key not in pooled_cache:
        stored = load_model(connection, "pooled", *key)
        assert stored is not None
        pooled_cache[key] = PooledModel.from_json(stored.parameters)
    return BlendModel.from_json(parameters["model"], pooled_cache[key]) if form == "blend" else pooled_cache[key]
