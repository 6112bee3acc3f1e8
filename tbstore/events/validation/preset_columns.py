"""Derives the `preset:` columns of each export format. A field that an export lacks is null."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

from tbstore.errors import LoadError
from tbstore.events.duckdb_utils import quote_literal
from tbstore.events.options import PRESET_PREFIX, LoadOptions
from tbstore.events.readers.files import EventFile
from tbstore.events.readers.layouts import PATH_COLUMN
from tbstore.events.readers.text import MAX_LINE_BYTES
from tbstore.events.validation.relation import Relation, build_json_field_sql, build_list_sql, split_path
from tbstore.utils.ids import NULL_MARKERS, PLACEHOLDER_USER_ID_PATTERN

NO_TEXT = "NULL::VARCHAR"
SNOWPLOW_FIELD_COUNT = 131
# The 1-based positions in an enriched TSV file of the fields that the preset or a typical --where reads.
SNOWPLOW_FIELDS_BY_POSITION = {
    1: "app_id", 2: "platform", 3: "etl_tstamp", 4: "collector_tstamp", 5: "dvce_created_tstamp", 6: "event",
    7: "event_id", 13: "user_id", 16: "domain_userid", 18: "network_userid", 19: "geo_country", 30: "page_url",
    31: "page_title", 36: "page_urlpath", 48: "mkt_medium", 49: "mkt_source", 52: "mkt_campaign", 53: "contexts",
    54: "se_category", 55: "se_action", 56: "se_label", 57: "se_property", 58: "se_value", 59: "unstruct_event",
    60: "tr_orderid", 62: "tr_total", 68: "ti_orderid", 69: "ti_sku", 70: "ti_name", 71: "ti_category",
    72: "ti_price", 73: "ti_quantity", 78: "useragent", 109: "tr_currency", 110: "tr_total_base", 113: "ti_currency",
    114: "ti_price_base", 115: "base_currency", 123: "derived_contexts", 124: "domain_sessionid",
    125: "derived_tstamp", 126: "event_vendor", 127: "event_name", 131: "true_tstamp",
}  # fmt: skip


def _build_membership_sql(text_sql: str, values: Collection[str]) -> str:
    return f"list_contains([{', '.join(map(quote_literal, sorted(values)))}], lower(trim({text_sql})))"


@dataclass(frozen=True)
class _Export:
    """Builds SQL over `relation`. Methods that take several paths give the first that has a value in the row."""

    relation: Relation
    options: LoadOptions
    file_name: str

    def list_fields(self, *paths: str) -> list[str]:
        return [field.sql for path in paths for field in self.relation.list_fields(split_path(path))[:1]]

    def read_text(self, *paths: str) -> str:
        texts = [f"nullif({field}::VARCHAR, '')" for field in self.list_fields(*paths)]
        return f"coalesce({', '.join([*texts, NO_TEXT])})"

    def read_id(self, *paths: str, null_patterns: Collection[str] = ()) -> str:
        pattern = quote_literal("|".join([*map(re.escape, sorted(NULL_MARKERS)), *null_patterns]))
        texts = [self.read_text(path) for path in paths]
        ids = [f"CASE WHEN NOT regexp_full_match(lower(trim({text})), {pattern}) THEN {text} END" for text in texts]
        return f"coalesce({', '.join(ids)})"

    def read_user_id(self, *paths: str) -> str:
        listed_patterns = map(re.escape, sorted(self.options.placeholder_id_set))
        return self.read_id(*paths, null_patterns=[PLACEHOLDER_USER_ID_PATTERN.pattern, *listed_patterns])

    def read_json(self, *paths: str) -> str:
        """Return SQL for JSON text, whether a field is JSON or has a nested type."""
        fields = [field for path in paths for field in self.relation.list_fields(split_path(path))[:1]]
        texts = [field.sql if field.type.id == "varchar" else f"to_json({field.sql})" for field in fields]
        return f"coalesce({', '.join([*(f'try(json({text}))::VARCHAR' for text in texts), NO_TEXT])})"

    def require_column(self, *names: str) -> None:
        if not self.list_fields(*names):
            raise LoadError(
                f"{self.file_name} has no column {' or '.join(names)}, which --preset {self.options.preset} needs.\n"
                f"Its columns are: {', '.join(self.relation.column_names)}"
            )

    def add_columns(self, **sql_by_name: str) -> None:
        self.relation.add_columns({PRESET_PREFIX + name: sql for name, sql in sql_by_name.items()})

    def get_column(self, name: str) -> str:
        return self.relation.columns[PRESET_PREFIX + name].sql

    def add_user_columns(self, login_paths: list[str], anonymous_id_paths: list[str]) -> None:
        self.add_columns(login=self.read_user_id(*login_paths), anonymous_id=self.read_user_id(*anonymous_id_paths))
        self.add_columns(user=f"coalesce({self.get_column('login')}, {self.get_column('anonymous_id')})")

    def unnest_products(self, products_json: str) -> None:
        """Make a row for each product, in the column preset:product. After --unnest, `products_json` can be one."""
        self.add_columns(products=products_json)
        products = self.relation.columns[PRESET_PREFIX + "products"]
        prices = f"coalesce(nullif({products.sql} ->> '$[*].price', []), [{products.sql} ->> '$.price'])"
        self.add_columns(
            product_count=f"greatest(try(json_array_length({products.sql})), 1)",
            has_prices=f"coalesce(len(list_filter(try({prices}), lambda p: p <> '')) > 0, false)",
        )
        self.relation.unnest_list(PRESET_PREFIX + "product", build_list_sql(products))

    def build_line_sql(self, order_total: str) -> tuple[str, str]:
        """Return a product's price and quantity. If no product has a price, they share `order_total` equally."""
        has_prices = self.get_column("has_prices")
        quantity = f"coalesce({self.read_text('preset:product.quantity')}, '1')"
        return (
            f"if({has_prices}, {self.read_text('preset:product.price')}, {order_total})",
            f"if({has_prices}, {quantity}, (1 / {self.get_column('product_count')})::VARCHAR)",
        )


def _fill_ga4_revenue(export: _Export, suffix: str) -> None:
    """Give a purchase without items its own revenue. The field keeps its name, by which loaded files are recognized."""
    label = f"items.item_revenue{suffix}"
    relation = export.relation
    order_revenues = export.list_fields(f"ecommerce.purchase_revenue{suffix}")
    item_revenues = relation.list_fields(split_path(label))
    if export.options.unnest == "items" and order_revenues and item_revenues:
        item_revenue = item_revenues[0]
        has_no_items = f"{relation.list_fields(['items'])[0].sql} IS NULL"
        order_revenue = f"try_cast({order_revenues[0]} AS {item_revenue.type})"
        is_purchase = f"{export.read_text('event_name')} = 'purchase'"
        revenue = f"if({has_no_items} AND {is_purchase}, {order_revenue}, {item_revenue.sql})"
        relation.add_columns({label: revenue}, item_revenue.list_depth)


def _add_ga4_columns(export: _Export) -> None:
    """GA4 has no event id. A purchase is identified by its transaction, and another event by its time."""
    transaction_id = export.read_id("ecommerce.transaction_id")
    event_name = export.read_text("event_name")
    export.add_columns(
        login=export.read_user_id("user_id"),
        anonymous_id=export.read_text("user_pseudo_id"),
        order_id=transaction_id,
        transaction=f"CASE WHEN {event_name} = 'purchase' THEN 'transaction ' || {transaction_id} END",
    )
    transaction = export.get_column("transaction")
    anonymous_id = export.get_column("anonymous_id")
    event_key = f"{export.read_text('event_timestamp')} || concat(' ', {event_name}, ' ', {anonymous_id})"
    parameters = f"json_extract({export.read_json('event_params')}, '$[*]')::JSON[]"
    currency = f"list_filter({parameters}, lambda p: (p ->> 'key') = 'currency')[1] ->> '$.value.string_value'"
    export.add_columns(
        event_id=f"coalesce({transaction}, {event_key})",
        currency=f"CASE WHEN {event_name} = 'purchase' THEN try({currency}) END",
    )
    for suffix in ("", "_in_usd"):
        _fill_ga4_revenue(export, suffix)
    # The events of one batch have one timestamp, and differ in these fields.
    batch_fields = export.list_fields("event_params", "batch_event_index", "batch_ordering_id")
    if batch_fields:
        export.relation.line_keys.append(f"CASE WHEN {transaction} IS NULL THEN hash({', '.join(batch_fields)}) END")


def _add_segment_columns(export: _Export) -> None:
    """Read raw messages, or a warehouse table, which has snake_case names and a column for each property."""

    def list_property_paths(*names: str) -> list[str]:
        return [path for name in names for path in (f"properties.{name}", name)]

    time_paths = ["timestamp", "originalTimestamp", "original_timestamp", "receivedAt", "received_at"]
    export.require_column("userId", "user_id", "anonymousId", "anonymous_id")
    export.add_user_columns(["userId", "user_id"], ["anonymousId", "anonymous_id"])
    export.add_columns(
        time=export.read_text(*time_paths),
        event=export.read_text("event_text", "event", "type"),
        event_id=export.read_text("messageId", "message_id", "id"),
        order_id=export.read_id(*list_property_paths("order_id", "orderId")),
        currency=export.read_text(*list_property_paths("currency")),
    )
    export.unnest_products(export.read_json(*list_property_paths("products")))
    event = f"replace({export.get_column('event')}, '_', ' ')"
    is_order = _build_membership_sql(event, ["order completed", "completed order"])
    # These events repeat the revenue of an order.
    is_order_step = f"regexp_matches({event}, '(?i)order|checkout|cart|payment info')"
    price, quantity = export.build_line_sql(export.read_text(*list_property_paths("revenue", "total", "value")))
    revenue = export.read_text(*list_property_paths("revenue"))
    product_keys = ("product_id", "productId", "sku", "id")
    export.add_columns(
        item=export.read_text(
            *(f"preset:product.{key}" for key in (*product_keys, "name")), *list_property_paths(*product_keys[:3])
        ),
        price=f"CASE WHEN {is_order} THEN {price} WHEN NOT {is_order_step} THEN {revenue} END",
        quantity=f"if({is_order}, {quantity}, (1 / {export.get_column('product_count')})::VARCHAR)",
    )
    is_profile_call = _build_membership_sql(export.read_text("type"), ["identify", "group", "alias"])
    export.relation.filter_sql = f"{is_profile_call} IS NOT true"


def _add_shopify_columns(export: _Export) -> None:
    """An order has a row for each line item, and most of its own fields are only on the first."""
    for name in ("Name", "Created at", "Lineitem quantity"):
        export.require_column(name)
    relation = export.relation
    order_window = f"PARTITION BY {PATH_COLUMN}, {export.read_text('Name')}"
    filled_columns = {}
    for name in relation.column_names:
        if not name.lower().startswith(("lineitem", "vendor")):
            column = relation.columns[name]
            value = f"nullif({column.sql}, '')" if column.type.id == "varchar" else column.sql
            filled_columns[name] = f"coalesce({value}, any_value({value}) OVER ({order_window}))"
    line_fields = export.list_fields("Lineitem name", "Lineitem price", "Lineitem quantity")
    export.add_columns(line=f"row_number() OVER ({order_window} ORDER BY {', '.join(line_fields)})")
    relation.line_keys.append(export.get_column("line"))
    relation.add_columns(filled_columns)
    export.add_columns(
        login=export.read_text("Email"),
        anonymous_id=NO_TEXT,  # Device ID identifies a point-of-sale terminal.
        user=export.read_text("Email"),
        time=export.read_text("Created at"),
        event="'purchase'",
        item=export.read_text("Lineitem sku", "Lineitem name"),
        price=export.read_text("Lineitem price"),
        quantity=export.read_text("Lineitem quantity"),
        discount=f"coalesce({export.read_text('Lineitem discount')}, '0')",
        event_id=export.read_text("Name"),
        order_id=export.read_text("Name"),
    )


def _read_snowplow_entities(export: _Export, name: str) -> str:
    """Return SQL for the JSON array of ecommerce entities, from `contexts` or from their own warehouse column."""
    prefix = f"contexts_com_snowplowanalytics_snowplow_ecommerce_{name}_"
    entity_columns = [column for column in export.relation.column_names if column.lower().startswith(prefix)]
    if entity_columns:
        arrays = [f"nullif({export.read_json(column)}, '[]')" for column in entity_columns]
        return f"coalesce({', '.join(arrays)})"
    schema = quote_literal(f"iglu:com.snowplowanalytics.snowplow.ecommerce/{name}/")
    contexts = export.read_text("contexts")
    entities = (
        f"list_filter(json_extract({contexts}, '$.data[*]')::JSON[], lambda e: starts_with(e ->> 'schema', {schema}))"
    )
    entity_data = f"list_transform({entities}, lambda e: json_extract(e, 'data'))"
    return f"CASE WHEN contains({contexts}, 'ecommerce') THEN to_json({entity_data})::VARCHAR END"


def _list_snowplow_event_paths(export: _Export, schema_name: str, key: str) -> list[str]:
    """Return the paths of `key` in the warehouse columns of a self-describing event."""
    prefix = f"unstruct_event_com_snowplowanalytics_snowplow_{schema_name}_"
    return [f"{column}.{key}" for column in export.relation.column_names if column.lower().startswith(prefix)]


def _add_snowplow_columns(export: _Export) -> None:
    """Read the canonical event, with either the classic transaction events or Snowplow Ecommerce."""
    export.require_column("derived_tstamp", "collector_tstamp")
    export.add_user_columns(["user_id"], ["domain_userid", "network_userid"])
    read_text = export.read_text
    action_paths = _list_snowplow_event_paths(export, "ecommerce_snowplow_ecommerce_action", "type")
    schema = read_text("unstruct_event.data.schema")
    export.add_columns(
        time=read_text("derived_tstamp", "collector_tstamp"),
        event=f"""coalesce(
            CASE
                WHEN {read_text("event")} = 'struct' THEN {read_text("se_action")}
                WHEN contains({schema}, '/snowplow_ecommerce_action/') THEN {read_text("unstruct_event.data.data.type")}
            END,
            {read_text(*action_paths, "event_name")}, nullif(split_part({schema}, '/', 2), ''), {read_text("event")}
        )""",
        event_id=read_text("event_id"),
        transaction=build_json_field_sql(_read_snowplow_entities(export, "transaction"), ["0"]),
    )
    export.unnest_products(_read_snowplow_entities(export, "product"))
    event = export.get_column("event")
    order_totals = ["preset:transaction.revenue"]
    # A classic order is a transaction event and an event for each item, and both have its revenue.
    if not (export.list_fields("tr_total") and export.relation.has_match(f"{read_text('ti_price')} IS NOT NULL")):
        order_totals.append("tr_total")
    price, quantity = export.build_line_sql(read_text(*order_totals))
    cart_paths = [
        path for name in ("add_to_cart", "remove_from_cart") for path in _list_snowplow_event_paths(export, name, "sku")
    ]
    export.add_columns(
        item=read_text("preset:product.id", "ti_sku", "unstruct_event.data.data.sku", *cart_paths, "se_label"),
        price=f"if({event} = 'transaction', {price}, {read_text('ti_price')})",
        quantity=f"if({event} = 'transaction', {quantity}, coalesce({read_text('ti_quantity')}, '1'))",
        order_id=export.read_id("preset:transaction.transaction_id", "tr_orderid", "ti_orderid"),
        currency=read_text("preset:transaction.currency", "preset:product.currency", "ti_currency", "tr_currency"),
    )


_COLUMN_BUILDERS: dict[str, Callable[[_Export], None]] = {
    "ga4": _add_ga4_columns,
    "ga4-names": _add_ga4_columns,
    "segment": _add_segment_columns,
    "shopify": _add_shopify_columns,
    "snowplow": _add_snowplow_columns,
}


def add_preset_columns(relation: Relation, options: LoadOptions, file_name: str) -> None:
    if options.preset:
        _COLUMN_BUILDERS[options.preset](_Export(relation, options, file_name))


def find_preset_column_names(file: EventFile, options: LoadOptions) -> str | None:
    """Return the value of --columns if `file` is a Snowplow enriched TSV file, which has no header."""
    if options.preset != "snowplow" or file.format != "csv":
        return None
    with file.path.open("rb") as stream:
        fields = stream.readline(MAX_LINE_BYTES).split(b"\t")
    if len(fields) != SNOWPLOW_FIELD_COUNT or b"event_id" in fields:
        return None
    positions = range(1, SNOWPLOW_FIELD_COUNT + 1)
    return ",".join(SNOWPLOW_FIELDS_BY_POSITION.get(position, f"column{position}") for position in positions)
