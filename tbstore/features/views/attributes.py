"""The view of user attributes, whose fields depend on what has been loaded."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from typing import TYPE_CHECKING

from tbstore.db.compiler.terms import extract_json_field, quote_identifier
from tbstore.db.connection import Connection
from tbstore.db.queries.features.user_attributes import AttributeType, read_attribute_types
from tbstore.db.sql_files import CallFormatter
from tbstore.features.views.definition import NO_KNOWN_AT, FieldType, OfflineSource, OnlineSource, View, build_key_join

if TYPE_CHECKING:
    from tbstore.db.snapshot import Snapshot

ATTRIBUTE_VIEW_NAME = "user_attributes"
FIELD_TYPES: dict[AttributeType, FieldType] = {"text": str, "float8": float, "boolean": bool, "date": str}


@dataclass(frozen=True)
class AttributeView(View):
    """It extracts its fields from JSON, and has users who have no event."""

    def build_online_joins(self, user_key: str | None = None, *, is_active_only: bool = False) -> str:
        return f"{build_key_join(self.online.relation, 'u', self.keys, user_key)} {self.online.array_joins}"

    def build_day_keys_query(self, day: date) -> str:
        return (
            "SELECT user_id FROM tb.user_attribute_history "
            f"WHERE known_until IS NULL AND '{day}' BETWEEN first_day AND last_day"
        )


def _build_field_join(types: Mapping[str, AttributeType], as_of: str) -> str:
    """Return the join that extracts `v` from `u.attributes`. A date is stored as YYYY-MM-DD, and served as that."""
    fields = [f"{as_of} AS as_of"]
    for name, data_type in types.items():
        term = extract_json_field("u.attributes", name, "text" if data_type == "date" else data_type)
        fields.append(f"{term.sql} AS {quote_identifier(name)}")
    return f"CROSS JOIN LATERAL (SELECT {', '.join(fields)}) AS v"


def build_attribute_view(source: "Connection | Snapshot") -> View | None:
    """Return the view, or None if there is no attribute. Online it has the current values, whatever is published."""
    types = read_attribute_types(source)
    if not types:
        return None
    return build_typed_attribute_view(types)


def build_typed_attribute_view(types: Mapping[str, AttributeType]) -> View:
    def build_offline_joins(format_call: CallFormatter, known_at: str) -> str:
        is_known = "u.known_until IS NULL"
        if known_at != NO_KNOWN_AT:
            is_known = f"u.known_from <= {known_at} AND (u.known_until > {known_at}) IS NOT false"
        return f"""
            JOIN tb.user_attribute_history AS u
                ON u.user_id = r.user_id AND r.day BETWEEN u.first_day AND u.last_day AND {is_known}
            {_build_field_join(types, "r.day")}
        """

    return AttributeView(
        name=ATTRIBUTE_VIEW_NAME,
        description="A user's attributes, such as country, tier and consent",
        keys=("user_id",),
        fields={name: FIELD_TYPES[data_type] for name, data_type in types.items()} | {"as_of": str},
        online=OnlineSource("tb.current_user_attributes", array_joins=_build_field_join(types, "u.as_of")),
        offline=OfflineSource(build_offline_joins, needs_history_window=False, needs_complete_days=False),
        follows_refresh=False,
        fingerprints=types,
    )
