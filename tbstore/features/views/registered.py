"""A view as a client has recorded it, such as in Feast's registry. The store's definition may have changed since."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from tbstore.db.compiler.objects import format_key_marker, format_online_name
from tbstore.db.compiler.terms import quote_literal
from tbstore.db.queries.features.user_attributes import AttributeType
from tbstore.db.sql_files import CallFormatter
from tbstore.errors import StaleDefinitionError
from tbstore.features.views.attributes import ATTRIBUTE_VIEW_NAME, build_typed_attribute_view
from tbstore.features.views.declared import FIELD_TYPES
from tbstore.features.views.definition import FieldType, OfflineSource, OnlineSource, View

SQL_TYPES: dict[FieldType, str] = {field_type: sql_type for sql_type, field_type in FIELD_TYPES.items()}
_ATTRIBUTE_TYPES: dict[FieldType, AttributeType] = {str: "text", float: "float8", bool: "boolean"}


def build_registered_view(
    name: str, keys: tuple[str, ...], fields: Mapping[str, FieldType], *, is_realtime: bool
) -> View:
    """Return a view for online reads, with no query. Such a read detects whether its fields are still current."""

    def build_type_check(requested_fields: Iterable[str]) -> str:
        # The parser rejects a missing column or another type, and the planner then removes the whole condition.
        conditions = ["true", f"v.{format_key_marker(keys)}"]
        for field in requested_fields:
            sql_type = SQL_TYPES[fields[field]]
            conditions.append(f"v.{field} = null::{sql_type}")  # Tells an array from its element.
            conditions.append(f"ARRAY[v.{field}] = ARRAY[null::{sql_type}]")  # Arrays have no implicit casts.
        return " OR ".join(conditions)

    def build_attribute_check(requested_fields: Iterable[str]) -> str:
        # An attribute is stored as JSON, so only the list of attributes has its type. A date is served as text.
        entries = ", ".join(quote_literal(f"{field} {SQL_TYPES[fields[field]]}") for field in requested_fields)
        return f"""
            ARRAY[{entries}]::text[]
            <@ ARRAY(SELECT name || ' ' || replace(data_type, 'date', 'text') FROM tb.user_attribute_types)
        """

    def refuse_offline_read(format_call: CallFormatter, known_at: str) -> str:
        raise AssertionError(f"An offline read needs the store's current definition of {name}.")

    if name == ATTRIBUTE_VIEW_NAME:
        types = {field: _ATTRIBUTE_TYPES[field_type] for field, field_type in fields.items() if field != "as_of"}
        view = build_typed_attribute_view(types)
        return replace(view, online=replace(view.online, build_schema_check=build_attribute_check))
    online = OnlineSource(format_online_name(name), build_schema_check=build_type_check)
    offline = OfflineSource(refuse_offline_read)
    return View(name, "", keys, dict(fields), online, offline, follows_refresh=not is_realtime, is_realtime=is_realtime)


def resolve_current_view(registered: View, fields: Iterable[str], current_views: Mapping[str, View]) -> View:
    """Return the current version of `registered`, if it has the same keys, and `fields` with the same types."""
    name = registered.name
    current = current_views.get(name)
    if current is None:
        raise StaleDefinitionError(f"The store no longer has the view {name}")
    if current.is_realtime != registered.is_realtime:
        raise StaleDefinitionError(f"The view {name} is {'now' if current.is_realtime else 'no longer'} real-time")
    if current.keys != registered.keys:
        raise StaleDefinitionError(f"The view {name} now has the keys {', '.join(current.keys)}")
    for field in fields:
        if field not in current.fields:
            raise StaleDefinitionError(f"The view {name} no longer has the column {field}")
        if current.fields[field] != registered.fields[field]:
            raise StaleDefinitionError(
                f"The column {field} of the view {name} now has the type {SQL_TYPES[current.fields[field]]}"
            )
    return current
