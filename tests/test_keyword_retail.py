"""The paper's metrics on Online Retail, with descriptions as keywords and purchases as clicks."""

from tbstore.keywords.cookie.state import MAX_COOKIE_KEYWORDS


def test_learned_profiles_outperform_baselines(store, data_set):
    files = sorted((data_set("online_retail") / "by-day").glob("*.csv"))
    columns = {"user": "CustomerID", "time": "InvoiceDate", "item": "Description"}
    store.load(files, event_type="purchase", where="Quantity > 0", **columns)
    store.set_keyword_events("purchase", "purchase")
    rows = store.evaluate_keywords(sizes=[20], caches=[50], learners=["logistic"])
    rows_by_variant = {(row["method"], row["cache_size"]): row for row in rows}

    assert rows_by_variant["client side", MAX_COOKIE_KEYWORDS - 20]["of_server_side"] >= 0.99
    assert rows_by_variant["client side", 50]["of_server_side"] >= 0.97
    recency_share = rows_by_variant["cache as profile", None]["matched_share"]
    assert rows_by_variant["client side", 50]["matched_share"] >= 1.25 * recency_share
    baselines = [row for row in rows if row["learner"] is None and "oracle" not in row["method"]]
    assert max(row["of_server_side"] for row in baselines) < 0.92
    assert max(row["p_value"] for row in baselines) < 0.001
