"""Campaign definitions, the models that they reference, and the events that they match."""

from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any, NamedTuple

from tbstore.db.connection import Connection, Transaction, begin_transaction, fetch_records, fetch_scalar
from tbstore.db.queries.targeting.inputs import delete_campaign_inputs

DEFINITION_COLUMNS = "name, event_type, items, category, window_days, exposure_type, exposure_items"


class EventFilter(NamedTuple):
    """The events of one type: on the items of `category`, or else on `items`, or with neither on any item."""

    event_type: str
    items: Sequence[str]
    category: str | None

    def build_item_condition(self) -> tuple[str, list[Any]]:
        """Return a SQL condition on the columns event_type and item, and its parameters."""
        if self.category is not None:
            condition = "event_type = %s AND item IN (SELECT item FROM tb.item_categories WHERE category = %s)"
            return condition, [self.event_type, self.category]
        if self.items:
            return "event_type = %s AND item = ANY(%s)", [self.event_type, list(self.items)]
        return "event_type = %s", [self.event_type]

    def build_pair_condition(self) -> tuple[str, list[Any]]:
        """Return a SQL condition on the column pair_key, and its parameters."""
        condition, parameters = self.build_item_condition()
        return f"pair_key IN (SELECT pair_key FROM tb.pairs WHERE {condition})", parameters


def read_definitions(connection: Connection) -> list[dict[str, Any]]:
    query = f'SELECT {DEFINITION_COLUMNS} FROM tb_private.campaigns ORDER BY name COLLATE "C"'
    return fetch_records(connection, query)


def find_definition(connection: Connection, name: str) -> dict[str, Any] | None:
    query = f"SELECT {DEFINITION_COLUMNS} FROM tb_private.campaigns WHERE name = %s"
    return next(iter(fetch_records(connection, query, [name])), None)


def insert_campaign(connection: Connection, definition: Mapping[str, Any]) -> None:
    """Insert a campaign with no model. `definition` has a value for each of DEFINITION_COLUMNS."""
    values = [definition[column] for column in DEFINITION_COLUMNS.split(", ")]
    connection.execute(
        f"INSERT INTO tb_private.campaigns ({DEFINITION_COLUMNS}) VALUES (%s, %s, %s, %s, %s, %s, %s)",
        [list(value) if isinstance(value, tuple) else value for value in values],
    )


def delete_campaigns(connection: Connection, names: Sequence[str]) -> None:
    """Delete the campaigns with their score slots and published inputs. Their models and audiences are kept."""
    with begin_transaction(connection) as transaction:
        if transaction.execute("DELETE FROM tb_private.campaigns WHERE name = ANY(%s)", [list(names)]).rowcount:
            delete_campaign_inputs(transaction, list(names))


def set_active_models(transaction: Transaction, model_ids: Sequence[int]) -> None:
    """Make each of `model_ids` the active model of the campaign with its name."""
    transaction.execute(
        "UPDATE tb_private.campaigns AS c SET model_id = m.model_id FROM tb_private.models AS m "
        "WHERE m.model_id = ANY(%s) AND m.name = c.name",
        [list(model_ids)],
    )


def read_active_model_summaries(connection: Connection) -> list[dict[str, Any]]:
    """Return the name, version, settings and metrics of each active model, by descending conversion count."""
    return fetch_records(
        connection,
        "SELECT m.name, m.version, m.settings, m.figures AS metrics "
        "FROM tb_private.campaigns JOIN tb_private.models AS m USING (model_id) "
        "ORDER BY (m.figures ->> 'conversions')::bigint DESC, m.name",
    )


def read_outdated_inputs(connection: Connection) -> dict[str, list[str]]:
    """Return, by campaign, the columns that its model reads and that have been changed or dropped, as VIEW:COLUMN."""
    rows = connection.execute(
        "SELECT campaign, array_agg(view_name || ':' || column_name ORDER BY view_name, column_name) "
        "FROM tb_private.outdated_model_inputs GROUP BY campaign ORDER BY campaign"
    )
    return dict(rows.fetchall())


def read_untrained_names(connection: Connection) -> list[str]:
    rows = connection.execute("SELECT campaign FROM tb.campaigns WHERE model_version IS NULL ORDER BY 1")
    return [name for (name,) in rows]


def read_top_items(connection: Connection, events: EventFilter, limit: int | None) -> list[str]:
    """Return the items that match `events`, by descending user count."""
    condition, parameters = events.build_pair_condition()
    rows = connection.execute(
        f"SELECT item FROM tb.activity WHERE {condition} AND item <> '(none)' GROUP BY item "
        'ORDER BY count(*) DESC, item COLLATE "C" LIMIT %s',
        [*parameters, limit],
    )
    return [item for (item,) in rows]


def count_converting_days(connection: Connection, conversions: EventFilter, start: date, end: date, limit: int) -> int:
    """Count up to `limit` (user, day) pairs with a conversion in [start, end), except on the user's first day."""
    condition, parameters = conversions.build_pair_condition()
    return fetch_scalar(
        connection,
        "SELECT count(*) FROM (SELECT DISTINCT user_key, day FROM tb.loaded_counts JOIN tb.users USING (user_key) "
        f"WHERE day >= %s AND day < %s AND day > first_day AND {condition} LIMIT %s) AS converting",
        [start, end, *parameters, limit],
    )
