"""Feast's push source for events."""

import inspect
from collections.abc import Iterable
from datetime import timedelta
from pathlib import Path

import yaml
from feast import Entity, FeatureView, Field, PushSource, RepoConfig
from feast.types import Float64, String

from tbstore.serving.declared_views import ModuleExports
from tbstore.serving.source import TIMESTAMP_FIELD, TbstoreSource

PUSH_VIEW_NAME = "pushed_events"
EVENT_FIELDS = {"user_id": String, "event_type": String, "item": String, "value": Float64}
# write_to_online_store to an external store would bypass tbstore, so its events would be lost and an erased user could
# reappear. Requiring a field that no event has makes it fail, with a message from Feast that quotes this name.
OFFLINE_ONLY_FIELD = "push_with_to_offline"


class PushedEventsSource(TbstoreSource):
    def __init__(self) -> None:
        # Skip TbstoreSource's constructor, which only accepts the name of a readable view.
        super(TbstoreSource, self).__init__(name=PUSH_VIEW_NAME, timestamp_field=TIMESTAMP_FIELD)

    @staticmethod
    def from_proto(data_source: object) -> "PushedEventsSource":
        return PushedEventsSource()

    def fields(self) -> list[Field]:
        return [Field(name=name, dtype=dtype) for name, dtype in EVENT_FIELDS.items()]

    def get_table_column_names_and_types(self, config: RepoConfig) -> Iterable[tuple[str, str]]:
        return [*super().get_table_column_names_and_types(config), (self.timestamp_field, "UNIX_TIMESTAMP")]


def is_push_view(feature_view: object) -> bool:
    return isinstance(getattr(feature_view, "batch_source", None), PushedEventsSource)


def pushed_events_view(user: Entity, repo_settings: Path) -> FeatureView:
    """Return the write-only view of the push source `events`. Users' features.py files call this function.

    It is their only call that identifies the repo's store, so it also makes the declared views importable from there.

    Args:
        user: The entity whose join key is user_id.
        repo_settings: The path of the repo's feature_store.yaml.
    """
    frame = inspect.currentframe()
    if frame and frame.f_back:
        ModuleExports(frame.f_back.f_globals, repo_settings).install_accessors()
    source = PushedEventsSource()
    schema = source.fields()
    online_store_settings = yaml.safe_load(repo_settings.read_text("utf-8")).get("online_store")
    if "TbstoreOnlineStore" not in str(online_store_settings):
        schema.append(Field(name=OFFLINE_ONLY_FIELD, dtype=String))
    return FeatureView(
        name=PUSH_VIEW_NAME,
        entities=[user],
        source=PushSource(name="events", batch_source=source),
        schema=schema,
        ttl=timedelta(0),
        online=False,
        description="Events that wait for a refresh. Push to it; it cannot be read.",
    )
