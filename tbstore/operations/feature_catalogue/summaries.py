"""Combines the definitions, users and distributions of features."""

from dataclasses import replace
from itertools import groupby

from tbstore.db.connection import Connection
from tbstore.operations.feature_catalogue.consumers import read_uses
from tbstore.operations.feature_catalogue.definitions import read_features, select_features
from tbstore.operations.feature_catalogue.distributions import add_distributions
from tbstore.operations.feature_catalogue.entries import FeatureSummary


def summarize_features(connection: Connection, name: str | None = None) -> list[FeatureSummary]:
    """Return all features, or those that `name` selects."""
    features = read_features(connection)
    if name is not None:
        features = select_features(features, name)
    uses = read_uses(connection)
    summaries = []
    for view_name, view_features in groupby(features, key=lambda feature: feature.view):
        view_uses = [use for use in uses if use.view == view_name]
        for feature in add_distributions(connection, list(view_features)):
            users = {use.user for use in view_uses if use.column in (None, feature.column)}
            summaries.append(replace(feature, users=sorted(users)))
    return summaries
