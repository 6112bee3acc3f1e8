"""Finds what reads each feature: models, SQL objects, declared views, and the objects in Feast's registry."""

from collections.abc import Iterator
from typing import NamedTuple

from tbstore.db.connection import Connection
from tbstore.db.queries.features import usage
from tbstore.db.queries.features.definitions import read_current_views
from tbstore.features.views.attributes import ATTRIBUTE_VIEW_NAME
from tbstore.operations.feature_catalogue.definitions import BUILTIN_VIEWS, OWNERS_BY_PACKED_VIEW
from tbstore.utils.progress import log

_ATTRIBUTE_OBJECTS = ("user_attributes", "user_attributes_at")


class FeatureUse(NamedTuple):
    view: str
    column: str | None  # None if the user can read any.
    user: str  # Such as "model hearts".


def read_uses(connection: Connection) -> list[FeatureUse]:
    uses = [FeatureUse(view, column, f"{kind} {name}") for view, column, kind, name in usage.read_consumers(connection)]
    for view in read_current_views(connection):
        attributes = [item["name"] for item in view.inputs.values() if item["kind"] == "attribute"]
        uses += [FeatureUse(ATTRIBUTE_VIEW_NAME, name, f"view {view.name}") for name in attributes]
    return [*uses, *_iter_model_uses(connection), *_iter_sql_uses(connection), *_iter_feast_uses(connection)]


def _iter_model_uses(connection: Connection) -> Iterator[FeatureUse]:
    """Yield the models that read built-in features."""
    for campaign, techniques in usage.read_paper_techniques(connection):
        from tbstore.targeting.models.paper import FEATURES_BY_TECHNIQUE

        columns = [column for technique in techniques for column in FEATURES_BY_TECHNIQUE[technique]]
        for view in ("user_item", "user_category"):
            yield from (FeatureUse(view, column, f"model {campaign}") for column in columns)
    for name in usage.list_keyword_models(connection):
        from tbstore.keywords.statistics.keyword_statistics import STATISTIC_COLUMNS

        yield from (FeatureUse("keyword_stats", column, f"keyword model {name}") for column in STATISTIC_COLUMNS)


def _iter_sql_uses(connection: Connection) -> Iterator[FeatureUse]:
    views_by_object = dict.fromkeys(_ATTRIBUTE_OBJECTS, ATTRIBUTE_VIEW_NAME)
    for name, view in BUILTIN_VIEWS.items():
        views_by_object |= dict.fromkeys(
            [view.relation, f"{view.relation}_at", view.packed_view or view.relation], name
        )
    for object_name, column, dependent in usage.read_sql_dependents(connection, list(views_by_object)):
        yield FeatureUse(views_by_object[object_name], column, f"sql {dependent}")


def _iter_feast_uses(connection: Connection) -> Iterator[FeatureUse]:
    messages = usage.read_registry_messages(connection)
    if messages is None:
        log.info("This role cannot read Feast's registry, so feature services are not among the users.")
    if not messages:
        return
    from tbstore.serving.registry_usage import iter_registry_uses  # Feast is slow to import.

    for view, column, user in iter_registry_uses(messages):
        yield FeatureUse(OWNERS_BY_PACKED_VIEW.get(view, view), column, user)
