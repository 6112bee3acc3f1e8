"""Each preset reads its format's events, ids and revenue, and counts a repeated event once."""

import json
from datetime import date

import pyarrow as pa
import pytest
from support import fetch_counts, fetch_rows

from tbstore.errors import LoadError
from tbstore.events.validation import presets
from tbstore.events.validation.preset_columns import SNOWPLOW_FIELDS_BY_POSITION

MARCH_1 = 1_709_305_200_000_000  # 15:00 UTC, in microseconds.


def format_json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def fetch_totals(store):
    return sorted(
        (user, event_type, item, events, value) for user, event_type, item, _, events, value in fetch_counts(store)
    )


def fetch_order_ids(store):
    query = "SELECT DISTINCT attributes ->> 'order_id' FROM tb.events WHERE attributes ? 'order_id' ORDER BY 1"
    return [order_id for (order_id,) in fetch_rows(store, query)]


def build_ga4_event(name, seconds, items=(), transaction_id=None, user="1.1", **parameters):
    return {
        "event_timestamp": str(MARCH_1 + seconds * 10**6),
        "event_name": name,
        "user_pseudo_id": user,
        "event_params": [{"key": key, "value": {"string_value": value}} for key, value in parameters.items()],
        "ecommerce": {"transaction_id": transaction_id},
        "items": [{"item_id": item, "item_revenue": revenue} for item, revenue in items],
    }


def test_ga4_counts_intraday_table_and_repeated_transaction_once(store, file):
    lines = [("a", 20.0), ("a", 5.0), ("b", 1.0)]
    intraday = [build_ga4_event("purchase", 0, lines, "t1"), build_ga4_event("click", 1, link="y")]
    daily = [
        *intraday,
        build_ga4_event("click", 1, link="x"),  # The events of a batch share their timestamp.
        build_ga4_event("purchase", 60, lines[::-1], "t1"),
        *(build_ga4_event("purchase", seconds, [("c", 2.0)], "(not set)") for seconds in (70, 80)),
    ]
    store.load([file(format_json_lines(intraday), "intraday.json"), file(format_json_lines(daily))], preset="ga4")
    next_day = [build_ga4_event("purchase", 86_400, lines, "t1"), build_ga4_event("view_item", 2, [("a", None)])]
    store.load(pa.Table.from_pylist(next_day), preset="ga4", replace=True)
    assert fetch_totals(store) == [
        ("1.1", "click", "(none)", 2, 0),
        ("1.1", "purchase", "a", 2, 25),
        ("1.1", "purchase", "b", 1, 1),
        ("1.1", "purchase", "c", 2, 4),
        ("1.1", "view_item", "a", 1, 0),
    ]
    assert fetch_order_ids(store) == ["t1"]
    mixed = [build_ga4_event("purchase", 0, lines, code, currency=code) for code in ("EUR", "USD")]
    with pytest.raises(LoadError, match="EUR, USD"):
        store.load(file(format_json_lines(mixed)), preset="ga4")


def test_ga4_purchase_without_items_has_its_revenue(store, file):
    events = [build_ga4_event("purchase", 0, [], "t1"), build_ga4_event("purchase", 1, [("a", 5.0), ("b", 0.0)], "t2")]
    for event in events:
        event["ecommerce"]["purchase_revenue"] = 20.0
    for source in (file(format_json_lines(events)), pa.Table.from_pylist(events)):
        counts = store.load(source, preset="ga4", dry_run=True).first_counts
        assert [(row["item"], row["value"]) for row in counts] == [("(none)", 20), ("a", 5), ("b", 0)]


def test_ga4_does_not_double_loads_without_event_ids(store, file, monkeypatch):
    events = [build_ga4_event("page_view", seconds, user=f"2.{seconds}") for seconds in range(20)]
    events += [build_ga4_event("purchase", seconds, [("a", 20.0)], "t1") for seconds in (5, 9)]
    intraday_path = file(format_json_lines(events), "intraday.json")
    with monkeypatch.context() as patch:
        patch.delitem(presets.PRESETS["ga4"], "event_id")
        store.load(intraday_path, preset="ga4")
    totals = fetch_totals(store)
    assert store.load(intraday_path, preset="ga4").skipped_files
    daily_path = file(format_json_lines([build_ga4_event("scroll", 99, user="3.1"), *events]))
    store.load(daily_path, preset="ga4", add=True)
    assert fetch_totals(store) == [*totals, ("3.1", "scroll", "(none)", 1, 0)]


def test_segment_reads_messages_and_warehouse_tables(store, file):
    products = [{"product_id": "a", "price": 10, "quantity": 2}, {"sku": "b", "price": "30.00"}]
    messages = [
        {"type": "identify", "userId": "u1", "traits": {}},
        {"type": "page", "userId": None, "anonymousId": "v1", "properties": {"path": "/"}},
        {"event": "Product Viewed", "userId": "", "anonymousId": "v1", "properties": products[0]},
        {"event": "Checkout Started", "userId": "u1", "properties": {"revenue": 50, "products": products[:1]}},
        {"event": "Order Completed", "userId": "u1", "properties": {"order_id": "o1", "products": products}},
        {"event": "Order Completed", "userId": "u2", "properties": {"order_id": "o2", "total": 7}},
        {"event": "Subscribed", "userId": "u2", "properties": {"revenue": 3}},
    ]
    rows = [
        {"type": "track", "messageId": f"m{index}", "timestamp": "2024-03-01T10:00:00Z"} | message
        for index, message in enumerate(messages)
    ]
    store.load(file(format_json_lines(rows + rows[4:5])), preset="segment")
    table = {"id": ["m4", "m9"], "user_id": ["u1", "u3"], "timestamp": ["2024-03-01 10:00:00"] * 2}
    table |= {"event": ["order_completed"] * 2, "event_text": ["Order Completed"] * 2, "revenue": [50, 9]}
    table["products"] = [json.dumps(products), '[{"product_id": "a"}, {"product_id": "b"}]']
    store.load(pa.table(table), preset="segment")
    assert fetch_totals(store) == [
        ("u1", "checkout started", "a", 1, 0),
        ("u1", "order completed", "a", 1, 20),
        ("u1", "order completed", "b", 1, 30),
        ("u2", "order completed", "(none)", 1, 7),
        ("u2", "subscribed", "(none)", 1, 3),
        ("u3", "order completed", "a", 1, 4.5),
        ("u3", "order completed", "b", 1, 4.5),
        ("v1", "page", "(none)", 1, 0),
        ("v1", "product viewed", "a", 1, 0),
    ]
    assert fetch_order_ids(store) == ["o1", "o2"]


SHOPIFY_CSV = """\
Name,Email,Financial Status,Currency,Created at,Lineitem quantity,Lineitem name,Lineitem price,Lineitem sku,\
Lineitem discount,Device ID
#1,c1@example.com,paid,USD,2024-03-01 20:00:00 -0500,2,Cup,4.00,CUP,1.00,4
#1,c1@example.com,,,2024-03-01 20:00:00 -0500,1,Cup,4.00,CUP,0.00,
#1,,,,2024-03-01 20:00:00 -0500,1,Gift wrap,2.00,,,
#2,c2@example.com,voided,USD,2024-03-02 11:00:00 -0500,1,Cup,4.00,CUP,0.00,4
#2,c2@example.com,,,2024-03-02 11:00:00 -0500,1,Lid,1.00,LID,0.00,
"""


def test_shopify_fills_continuation_rows(store, file):
    with pytest.raises(LoadError, match="--preset shopify"):
        store.load(file(SHOPIFY_CSV), item="Lineitem sku")
    store.load(file(SHOPIFY_CSV), preset="shopify", where=""""Financial Status" = 'paid'""")
    assert fetch_counts(store) == [
        ("c1@example.com", "purchase", "CUP", date(2024, 3, 2), 2, 11),
        ("c1@example.com", "purchase", "Gift wrap", date(2024, 3, 2), 1, 2),
    ]
    summary = store.load(file(SHOPIFY_CSV, "later.csv"), preset="shopify")
    assert (summary.events, summary.duplicate_events) == (2, 3)
    assert fetch_order_ids(store) == ["#1", "#2"]
    with pytest.raises(LoadError, match="line 6, column preset:price: 'free'"):
        store.load(file(SHOPIFY_CSV.replace("Lid,1.00", "Lid,free")), preset="shopify")


def build_snowplow_entity(name, **fields):
    return {"schema": f"iglu:com.snowplowanalytics.snowplow.ecommerce/{name}/jsonschema/1-0-0", "data": fields}


def build_snowplow_rows():
    action = build_snowplow_entity("snowplow_ecommerce_action", type="transaction")
    entities = [
        build_snowplow_entity("product", id="b", price=2.5, quantity=2, currency="USD"),
        build_snowplow_entity("transaction", transaction_id="o2", revenue=5, currency="USD"),
    ]
    events = [
        {"event": "page_view", "event_name": "page_view"},
        {"event": "struct", "event_name": "event", "se_action": "play", "se_label": "v"},
        {"event": "transaction", "user_id": "u1", "tr_orderid": "o1", "tr_total": "22"},
        {"event": "transaction_item", "user_id": "u1", "ti_orderid": "o1", "ti_sku": "a", "ti_price": "10"}
        | {"ti_quantity": "2"},
        {
            "event": "unstruct",
            "unstruct_event": json.dumps({"data": action}),
            "contexts": json.dumps({"data": entities}),
        },
    ]
    common_fields = {"domain_userid": "v1", "derived_tstamp": "2024-03-02 02:00:00.000"}
    rows = [common_fields | {"event_id": f"e{index}"} | event for index, event in enumerate(events)]
    return rows + rows[3:]


SNOWPLOW_TOTALS = [
    ("u1", "transaction", "(none)", 1, 0),
    ("u1", "transaction_item", "a", 1, 20),
    ("v1", "page_view", "(none)", 1, 0),
    ("v1", "play", "v", 1, 0),
    ("v1", "transaction", "b", 1, 5),
]


def test_snowplow_reads_classic_and_ecommerce_events(store, file):
    store.init(timezone="America/New_York")
    summary = store.load(file(format_json_lines(build_snowplow_rows())), preset="snowplow")
    assert (summary.last_day, fetch_totals(store)) == (date(2024, 3, 1), SNOWPLOW_TOTALS)
    assert fetch_order_ids(store) == ["o1", "o2"]
    warehouse_row = {
        "collector_tstamp": "2024-03-03 12:00:00",
        "domain_userid": "v2",
        "unstruct_event_com_snowplowanalytics_snowplow_ecommerce_snowplow_ecommerce_action_1": {"type": "transaction"},
        "contexts_com_snowplowanalytics_snowplow_ecommerce_product_1": [{"id": "c", "price": 3.0}],
    }
    store.load(pa.Table.from_pylist([warehouse_row]), preset="snowplow")
    assert fetch_totals(store)[-1] == ("v2", "transaction", "c", 1, 3)


def test_snowplow_reads_enriched_tsv(store, file):
    names = [SNOWPLOW_FIELDS_BY_POSITION.get(position) for position in range(1, 132)]
    rows = [row | {"page_title": '"Big" 12" cups'} for row in build_snowplow_rows()]
    lines = ["\t".join(row.get(name, "") for name in names) + "\n" for row in rows]
    store.load(file("".join(lines), "enriched.tsv"), preset="snowplow")
    assert fetch_totals(store) == SNOWPLOW_TOTALS
