"""Restores the format 1 store, and runs the queries and scenarios whose results are recorded with it.

fixtures/format_1/make_fixture.py runs these functions on the released code, and test_upgrade.py on the current code.
So they use only the documented interface, and name every column that they read.
"""

import json
import lzma
import os
import shutil
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import pandas as pd
import psycopg

from tbstore.keywords.client import Event

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures" / "format_1"
INPUT_DIRECTORY = FIXTURE_DIRECTORY / "inputs"
ANALYST_ROLE = "format_1_analyst"
READER_ROLE = "format_1_reader"
ERASED_USER = "u007"
CAMPAIGNS = ["auto", "blend", "pooled", "logistic", "paper", "paper-frequency", "recency-frequency"]
AUDIENCE_OPTIONS = {"top": 30, "holdout": 0.3}
COOKIE_KEY = "a key that only the format 1 fixture uses"
COOKIE_TIME = datetime(2024, 4, 2, 15, tzinfo=UTC)
SEARCH_OPTIONS = {"source": "search", "item": "keyword"}

FEATURE_COLUMNS = (
    "frequency, intensity, recency, abs_long, abs_short, rel_long_pos, rel_long_neg, rel_short_pos, rel_short_neg"
)
PAIR_COLUMNS = f"user_id, event_type, item, {FEATURE_COLUMNS}"
USER_COLUMNS = "first_day, days_since_first, days_since_last, active_days, events, value, interests"

# Each query lists its key columns first, because fetch_rows sorts on the row's text.
QUERIES = {
    "settings": "SELECT timezone, decay, period_days, history_days, published_day FROM tb.settings",
    "daily_counts": "SELECT user_id, event_type, item, day, events, value FROM tb.daily_counts",
    "loaded_counts": "SELECT load_id, user_id, event_type, item, day, events, value, last_event_at "
    "FROM tb.loaded_counts",
    "daily_volume": "SELECT source, day, event_type, events FROM tb.daily_volume",
    "loads": "SELECT load_id, source, loaded_at, files, first_day, last_day, events, refreshed FROM tb.loads",
    "sources": "SELECT source, scheduled, complete_through, open_day FROM tb.sources",
    "runs": "SELECT run_id, started_at, finished_at, outcome, published_day, events, steps, errors FROM tb.runs",
    "backlog": "SELECT pushed_events, unfinished_erasures FROM tb.backlog",
    "users": "SELECT user_id, first_day, last_day FROM tb.users",
    "features": f"SELECT {PAIR_COLUMNS} FROM tb.features",
    "past_features": f"SELECT {PAIR_COLUMNS} FROM tb.features_at('2024-03-11')",
    "past_features_with_parameters": f"SELECT {PAIR_COLUMNS} "
    "FROM tb.features_at('2024-02-15', decay => 1.3, period_days => 7, history_days => 21)",
    "user_stats": f"SELECT user_id, as_of, {USER_COLUMNS} FROM tb.user_stats",
    "item_stats": f"SELECT event_type, item, as_of, reach, {FEATURE_COLUMNS} FROM tb.item_stats",
    "items": "SELECT item, name, category FROM tb.items",
    "category_features": f"SELECT user_id, event_type, category, {FEATURE_COLUMNS} FROM tb.category_features",
    "past_category_features": f"SELECT user_id, event_type, category, {FEATURE_COLUMNS} "
    "FROM tb.category_features_at('2024-02-01')",
    "campaigns": "SELECT campaign, event_type, items, category, window_days, model_version, recipe, auc "
    "FROM tb.campaigns",
    "models": "SELECT kind, name, version, trained_at FROM tb.models",
    "scores": "SELECT user_id, campaign, as_of, model_version, score FROM tb.scores",
    "audiences": "SELECT audience_id, campaign, as_of, model_version, users, holdout_users FROM tb.audiences",
    "audience_members": "SELECT audience_id, user_id, rank, holdout, score, expected_value FROM tb.audience_members",
    "keyword_stats": "SELECT keyword, as_of, users, searches, impressions, clicks FROM tb.keyword_stats",
    "user_keywords": "SELECT user_id, keyword, as_of, recency, searches, impressions, clicks FROM tb.user_keywords",
    "keyword_graph": "SELECT context, keyword FROM tb.keyword_graph",
    "keyword_ads": "SELECT ad, keyword, increment FROM tb.keyword_ads",
    "keyword_profiles": "SELECT user_id, rank, keyword, as_of, gain FROM tb.keyword_profiles",
}
ANALYST_VIEW_COLUMNS = {
    "purchase_features": "user_id, item, frequency, intensity",
    "fast_decay_features": "user_id, event_type, item, intensity",
    "february_counts": "user_id, event_type, item, events",
    "load_history": "load_id, source, files, first_day, last_day, events",
    "source_totals": "source, scheduled, complete_through, events",
    "march_snapshot": "user_id, event_type, item, frequency, recency",
}
FEAST_FEATURES = {
    "user_item": [*FEATURE_COLUMNS.split(", "), "as_of"],
    "user_interests": ["event_type", "item", "intensity"],
    "user_stats": USER_COLUMNS.split(", "),
    "user_category": ["frequency", "intensity"],
    "user_categories": ["event_type", "category", "intensity"],
    "campaign_score": ["score", "model_version"],
    "keyword_stats": ["users", "searches", "clicks"],
    "keyword_user_stats": ["searches", "clicks", "click_rate"],
    "user_keywords": ["recency", "searches"],
    "keyword_profiles": ["keyword", "gain"],
}


def execute_as_superuser(url, statement):
    with psycopg.connect(f"{url}&user=postgres", autocommit=True) as connection:
        connection.execute(statement)


def create_roles(url):
    """Create the roles that the dump's GRANT statements name. The store's owner is a member of neither."""
    execute_as_superuser(url, f"CREATE ROLE {ANALYST_ROLE}; CREATE ROLE {READER_ROLE}")


def build_role_url(url, role):
    """An embedded server rejects logins of other roles, so a superuser session sets `role` instead."""
    return f"{url}&user=postgres&options=-crole%3D{role}"


def restore_dump(url):
    """Restore the dump as the database's owner, then return the schema `analytics` and its views to the analyst."""
    with psycopg.connect(url) as connection:
        connection.execute(lzma.decompress((FIXTURE_DIRECTORY / "store.sql.xz").read_bytes()))
    objects = ["SCHEMA analytics", *(f"TABLE analytics.{view}" for view in ANALYST_VIEW_COLUMNS)]
    execute_as_superuser(url, "; ".join(f"ALTER {name} OWNER TO {ANALYST_ROLE}" for name in objects))


def encode_json_value(value):
    if isinstance(value, datetime):
        return value.astimezone(UTC).isoformat()
    if isinstance(value, date):
        return value.isoformat()
    return float(value) if isinstance(value, Decimal) else value.tolist()


def convert_to_json_types(value):
    return json.loads(json.dumps(value, default=encode_json_value))


def execute_query(url, query):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(query)
        return cursor.fetchall() if cursor.description else []


def fetch_rows(store, query):
    return sorted(convert_to_json_types(execute_query(store.url, query)), key=json.dumps)


def run_queries(store, *names):
    return {name: fetch_rows(store, QUERIES[name]) for name in names}


def read_analyst_view(url, view, role=ANALYST_ROLE):
    with psycopg.connect(build_role_url(url, role)) as connection:
        rows = connection.execute(f"SELECT {ANALYST_VIEW_COLUMNS[view]} FROM analytics.{view}").fetchall()
    return sorted(convert_to_json_types(rows), key=json.dumps)


def predict_scores(store, as_of=None):
    frame = store.predict(CAMPAIGNS, as_of).sort_index()
    return {campaign: frame[campaign].to_dict() for campaign in CAMPAIGNS}


def update_cookie(store, cookie):
    """Return the contents of `cookie` before and after one search, with that update's profile and increments."""
    client = store.keyword_client(COOKIE_KEY, size=4)

    def read_contents(value):
        contents = client.contents(value, COOKIE_TIME)
        fields = ["keyword", "in_profile", "pinned", "days_ago", "searches", "impressions", "clicks"]
        keywords = [{field: getattr(entry, field) for field in fields} for entry in contents.keywords]
        return {"keywords": keywords, "removed": contents.removed, "totals": contents.totals}

    new_cookie, profile, increments = client.update(cookie, Event("search", "cheap lamp"), COOKIE_TIME)
    return convert_to_json_types(
        {
            "before": read_contents(cookie),
            "after": read_contents(new_cookie),
            "profile": profile,
            "increments": increments,
        }
    )


def copy_feast_repo(output_directory):
    shutil.copytree(FIXTURE_DIRECTORY / "feature_repo", output_directory)
    (output_directory / "features.py.txt").rename(output_directory / "features.py")
    return output_directory


def read_feast_features(feast, timestamps=None):
    """Read every view for 14 users: online, or point-in-time at each of `timestamps`."""
    references = [f"{view}:{field}" for view, fields in FEAST_FEATURES.items() for field in fields]
    keys = {"event_type": "view", "item": "sku-0", "category": "Home", "campaign": "blend", "keyword": "lamp"}
    entity_rows = [{"user_id": f"u{index:03}", **keys} for index in range(14)]
    if timestamps is None:
        frame = pd.DataFrame(
            feast.get_online_features(references, entity_rows, full_feature_names=True).to_dict(), dtype=object
        )
        rows = frame.to_dict("records")
    else:
        entities = pd.DataFrame(
            [row | {"event_timestamp": pd.Timestamp(timestamp)} for row in entity_rows for timestamp in timestamps]
        )
        rows = feast.get_historical_features(entities, references, full_feature_names=True).to_arrow().to_pylist()
        rows.sort(key=lambda row: (row["user_id"], row["event_timestamp"]))
    columns = [reference.replace(":", "__") for reference in references]
    return convert_to_json_types({column: [row[column] for row in rows] for column in columns})


def read_historical_features(feast):
    # In the store's time zone the first timestamp is on March 10, and the second is on the published day.
    return read_feast_features(feast, ["2024-03-11T02:00:00Z", "2024-03-25T16:00:00Z"])


def push_pending_events(store):
    store.push(json.loads((INPUT_DIRECTORY / "pending-pushes.json").read_text()))


def refresh_and_query(store):
    store.refresh(score=False)
    return run_queries(store, "daily_counts", "daily_volume", "backlog", "features", "user_stats")


def refresh_and_score(store):
    """Score in a second transaction: in 0.1.0 a refresh's own scores omit the pushed events that it loads."""
    store.refresh(score=False)
    store.score()
    return run_queries(store, "scores", "item_stats", "category_features", "keyword_stats", "user_keywords")


def select_audience(store):
    store.audience("blend", **AUDIENCE_OPTIONS)
    return fetch_rows(
        store,
        "SELECT user_id, holdout, score FROM tb.audience_members "
        "WHERE audience_id = (SELECT max(audience_id) FROM tb.audiences)",
    )


def rebuild_keyword_profiles(store):
    """Use another size than the stored profiles have, so that a build that writes nothing is detected."""
    store.build_keyword_profiles(size=5)
    return run_queries(store, "keyword_profiles")


def load_next_day(store):
    store.load(INPUT_DIRECTORY / "web-next-day.csv", source="web")
    return refresh_and_query(store)


def replace_shared_day(store, **options):
    store.load(INPUT_DIRECTORY / "search-shared-day.csv", replace=True, **options, **SEARCH_OPTIONS)
    return refresh_and_query(store)


def unload_and_refresh(store, load_id):
    return {"removed_event_count": store.unload(load_id), **refresh_and_query(store)}


def refresh_materialized_view(store):
    store.refresh(score=False)
    execute_query(build_role_url(store.url, ANALYST_ROLE), "REFRESH MATERIALIZED VIEW analytics.march_snapshot")
    return read_analyst_view(store.url, "march_snapshot")


def write_run_config(output_directory, file_names):
    """Write a config for `tbstore run` whose source `web` has copies of the input files `file_names`."""
    (output_directory / "exports").mkdir(exist_ok=True)
    for file_name in file_names:
        path = shutil.copy(INPUT_DIRECTORY / file_name, output_directory / "exports")
        os.utime(path, (1_700_000_000, 1_700_000_000))  # A run waits for a recently modified file.
    config_path = output_directory / "tbstore.toml"
    config_path.write_text('retrain_days = 0\n\n[sources.web]\nfiles = "exports/*.csv.gz"\n')
    return config_path
