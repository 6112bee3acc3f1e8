"""tbstore's feature views. Put your own definitions in other files of this folder."""

from datetime import timedelta
from pathlib import Path

from feast import Entity, FeatureView, ValueType

from tbstore.serving.pushes import pushed_events_view
from tbstore.serving.source import VIEWS, TbstoreSource

user = Entity(name="user", join_keys=["user_id"], value_type=ValueType.STRING)
event_type = Entity(name="event_type", join_keys=["event_type"], value_type=ValueType.STRING)
item = Entity(name="item", join_keys=["item"], value_type=ValueType.STRING)
category = Entity(name="category", join_keys=["category"], value_type=ValueType.STRING)
campaign = Entity(name="campaign", join_keys=["campaign"], value_type=ValueType.STRING)
keyword = Entity(name="keyword", join_keys=["keyword"], value_type=ValueType.STRING)
ENTITIES = {entity.join_key: entity for entity in (user, event_type, item, category, campaign, keyword)}


def tbstore_view(name: str) -> FeatureView:
    source = TbstoreSource(name)
    return FeatureView(
        name=name,
        entities=[ENTITIES[key] for key in VIEWS[name].keys],
        source=source,
        schema=source.fields(),
        ttl=timedelta(0),  # No expiry: a refresh replaces every row, and drops those that have lapsed.
        description=VIEWS[name].description,
    )


# Feast finds views among a module's variables. Import any of them by name: from features import user_item.
globals().update({name: tbstore_view(name) for name in VIEWS})
pushed_events = pushed_events_view(user, Path(__file__).with_name("feature_store.yaml"))
