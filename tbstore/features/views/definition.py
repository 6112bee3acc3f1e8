"""The definition of a feature view, from which its online and offline SQL is generated.

Every query has two aliases. `r` is the request: the view's keys and, offline, the columns `day` and `known_at`.
`v` is the result of the view's joins, with one column for each field and at most one row for each row of `r`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from types import GenericAlias
from typing import Any, Literal

from tbstore.db.sql_files import CallFormatter
from tbstore.errors import TbstoreError
from tbstore.features.names import FEATURES
from tbstore.utils.ids import normalize_event_type, normalize_id, normalize_item

FieldType = type | GenericAlias  # int, float, bool, str, or a list of one of them, such as list[int].
ArraySubject = Literal["item", "category"]

ROW_NUMBER = "request_row"  # The column of `r` that numbers its rows from 1.
NO_KNOWN_AT = "null"
DATE_FIELDS = ("as_of", "first_day")
DATE_FIELD_SQL = "to_char(v.{0}::timestamp, 'YYYY-MM-DD') AS {0}"
TIME_FIELD_SQL = """to_char(v.{0} AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"+00:00"') AS {0}"""
_NORMALIZERS_BY_KEY: dict[str, Callable[[Any], str]] = {"event_type": normalize_event_type, "item": normalize_item}


@dataclass(frozen=True)
class OnlineSource:
    """Where the values of the published day are stored.

    Attributes:
        relation: The relation that contains every published key. If it has `user_id`, it must have `user_key` too.
        array_keys: The keys that `relation` stores as parallel arrays. It has a scalar column for each other key.
        array_joins: With `array_keys`, the joins that extract `v` from `relation`, whose alias is then `u`.
        active_relation: The rows of `relation` without those of lapsed users, if reading only those is faster.
        build_schema_check: If the view's fields can be out of date, returns a condition on the given ones. It is
            false or invalid if the store no longer has them with the same types.
    """

    relation: str
    array_keys: tuple[str, ...] = ()
    array_joins: str = ""
    active_relation: str | None = None
    build_schema_check: Callable[[Iterable[str]], str] | None = None


@dataclass(frozen=True)
class OfflineSource:
    """How the values of any day are computed.

    Attributes:
        build_joins: Returns the joins from `r` to `v`, given the SQL expression for known_at or NO_KNOWN_AT.
        key_function: A table function of a day that returns the active keys of that day, if the view has one.
        array_subject: Set if the view is all of a user's items or categories, which NumPy computes faster than SQL.
        needs_history_window: Whether a day is readable only if retention has kept the history_days before it.
        needs_complete_days: Whether a day after the published one is read as the published day.
    """

    build_joins: Callable[[CallFormatter, str], str]
    key_function: str | None = None
    array_subject: ArraySubject | None = None
    needs_history_window: bool = True
    needs_complete_days: bool = True


@dataclass(frozen=True)
class View:
    name: str
    description: str
    keys: tuple[str, ...]  # user_id comes first, where it is a key.
    fields: dict[str, FieldType]
    online: OnlineSource
    offline: OfflineSource
    follows_refresh: bool = True  # Whether as_of is always the published day.
    # The request then has the column `time` instead of `day`. The online relation is a function of it and the keys.
    is_realtime: bool = False
    is_computed_at_read: bool = False  # Whether no row is stored, so that reading all of them is slow.
    version: int | None = None  # Of a declared view.
    fingerprints: Mapping[str, str] = field(default_factory=dict)  # Of each field, if its definition can change.

    @property
    def key_list(self) -> str:
        """The keys as an SQL column list. A property's name can be a keyword."""
        return ", ".join(f'"{key}"' for key in self.keys)

    def check_fields(self, fields: Iterable[str]) -> None:
        for name in fields:
            if name not in self.fields:
                raise TbstoreError(f"{self.name} has no feature {name!r}. Its features are: {', '.join(self.fields)}")

    def normalize_keys(self, columns: Sequence[Sequence[Any]]) -> list[list[str]]:
        """Normalize `columns`, one for each key, as a load does. An invalid value becomes "", which matches no id."""
        normalized_columns = []
        for key, column in zip(self.keys, columns, strict=True):
            normalize = _NORMALIZERS_BY_KEY.get(key, normalize_id)
            texts = []
            for value in column:
                text = "" if value is None else normalize(value)
                texts.append("" if "\0" in text else text)  # Postgres rejects NUL.
            normalized_columns.append(texts)
        return normalized_columns

    def build_select_list(self, fields: Sequence[str]) -> str:
        self.check_fields(fields)
        template = TIME_FIELD_SQL if self.is_realtime else DATE_FIELD_SQL
        return ", ".join(template.format(name) if name in DATE_FIELDS else f"v.{name}" for name in fields)

    def build_online_joins(self, user_key: str | None = None, *, is_active_only: bool = False) -> str:
        """Return the joins from `r` to `v` for the published day. See `build_key_join` for `user_key`."""
        source = self.online
        if self.is_realtime:
            # In a transaction, statement_timestamp() would be later than the snapshot, and differ between views.
            return build_lookup_join(source.relation, "transaction_timestamp()", self.keys)
        if is_active_only and source.active_relation:
            return build_key_join(source.active_relation, "v", self.keys, user_key)
        if not source.array_keys:
            return build_key_join(source.relation, "v", self.keys, user_key)
        scalar_keys = [key for key in self.keys if key not in source.array_keys]
        return f"{build_key_join(source.relation, 'u', scalar_keys, user_key)} {source.array_joins}"

    def build_offline_joins(self, format_call: CallFormatter, *, uses_known_at: bool = False) -> str:
        """Return the joins from `r` to `v` as of `r.day`. With `uses_known_at`, ignore loads after `r.known_at`."""
        return self.offline.build_joins(format_call, "r.known_at" if uses_known_at else NO_KNOWN_AT)

    def build_published_keys_query(self) -> str:
        """Return a query for a superset of the keys that have values on the published day, or now if real-time."""
        if self.is_realtime:  # Citus cannot combine a SQL function with sharded tables, so this reads the view.
            return f"SELECT {self.key_list} FROM tb_features.{self.name}"
        columns = [f"unnest({key}) AS {key}" if key in self.online.array_keys else f'"{key}"' for key in self.keys]
        return f"SELECT {', '.join(columns)} FROM {self.online.relation}"

    def build_day_keys_query(self, day: date) -> str:
        """Return a query for a superset of the keys that are active as of `day`."""
        if self.offline.key_function:
            return f"SELECT DISTINCT {self.key_list} FROM {self.offline.key_function}('{day}')"
        if self.keys == ("user_id",):
            return f"SELECT user_id FROM tb.users WHERE first_day < '{day}'"
        return self.build_published_keys_query()


def build_key_join(relation: str, alias: str, keys: Iterable[str], user_key: str | None = None) -> str:
    """Return a join of `relation` to `r` on `keys`.

    `user_key` is an SQL expression for the requested user keys, by which Citus routes the query to their shards.
    """
    conditions = []
    for key in keys:
        conditions.append(f"{alias}.{key} = r.{key}")
        if key == "user_id" and user_key:
            conditions.append(f"{alias}.user_key = {user_key}")
    return f"JOIN {relation} AS {alias} ON {' AND '.join(conditions)}"


def build_lookup_join(function: str, time: str, keys: Iterable[str]) -> str:
    """Return the join from `r` to `v` of a real-time view."""
    return f"CROSS JOIN LATERAL {function}({time}, {', '.join(f'r.{key}' for key in keys)}) AS v"


def build_unversioned_source(relation: str, keys: tuple[str, ...]) -> OfflineSource:
    """Return the offline source of a `relation` that has no history: requests from before its last write get no row."""

    def build_joins(format_call: CallFormatter, known_at: str) -> str:
        return f"""
            {build_key_join(relation, "v", keys)}
            WHERE v.as_of <= r.day AND ((SELECT s.refreshed_at FROM tb.settings AS s) > {known_at}) IS NOT true
        """

    return OfflineSource(build_joins)


def build_array_fields(subject: ArraySubject) -> dict[str, FieldType]:
    """Return the fields of a view that has all of a user's items or categories as parallel arrays."""
    element_types = {"event_type": str, subject: str, **FEATURES}
    fields: dict[str, FieldType] = {name: GenericAlias(list, element) for name, element in element_types.items()}
    return fields | {"as_of": str}
