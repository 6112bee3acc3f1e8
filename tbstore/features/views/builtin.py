"""The built-in feature views, by name."""

from tbstore.features.views.definition import View
from tbstore.features.views.keywords import KEYWORD_VIEWS
from tbstore.features.views.targeting import TARGETING_VIEWS
from tbstore.features.views.users import USER_VIEWS

VIEWS: dict[str, View] = {view.name: view for view in (*USER_VIEWS, *TARGETING_VIEWS, *KEYWORD_VIEWS)}
RESERVED_VIEW_NAMES = frozenset({*VIEWS, "user_attributes", "pushed_events", "events"})
