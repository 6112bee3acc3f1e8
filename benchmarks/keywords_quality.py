"""Measures keyword profiles on one log, in a temporary store.

python -m benchmarks.keywords_quality retail|simulator|shop|travel [PERIODS]

The public logs are read from TBSTORE_DATA. None has ad clicks, so other events are used as clicks.
"""

import os
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pandas as pd

import tbstore
from tbstore.cli.keywords import EVALUATION_TABLE_COLUMNS
from tbstore.cli.output import print_rows
from tbstore.keywords.client import Event
from tbstore.keywords.cookie.encryption import generate_key
from tbstore.simulate.output import write_simulation
from tbstore.simulate.shop import Simulation
from tbstore.store import Store

DATA_DIRECTORY = Path(os.environ.get("TBSTORE_DATA", "../shared/data"))


def load_retail(store: Store, directory: Path) -> dict:
    columns = {"user": "CustomerID", "time": "InvoiceDate", "item": "Description"}
    files = sorted((DATA_DIRECTORY / "online_retail" / "by-day").glob("*.csv"))
    store.load(files, event_type="purchase", where="Quantity > 0", **columns)
    store.set_keyword_events("purchase", "purchase")
    return {}


def load_simulated_searches(store: Store, directory: Path) -> dict:
    write_simulation(directory / "events.parquet", Simulation(), graph=directory / "graph.csv")
    store.load(directory / "events.parquet")
    store.load_keyword_graph(directory / "graph.csv")
    store.set_keyword_events("search", "click", "impression")
    return {}


def load_simulated_shop(store: Store, directory: Path) -> dict:
    """Load the simulated shop, with views as searches and purchases as clicks."""
    write_simulation(directory / "events.parquet", Simulation(keywords=False))
    store.load(directory / "events.parquet")
    store.set_keyword_events("view", "purchase")
    return {}


def load_travel(store: Store, directory: Path) -> dict:
    """Load each question, answer and comment as a search and a click for the tag that its title matches."""
    source = DATA_DIRECTORY / "stackexchange_travel"
    store.load_keywords(source / "Tags.csv.gz", keyword="TagName")
    posts, comments, links = (pd.read_csv(source / f"{name}.csv.gz") for name in ("Posts", "Comments", "PostLinks"))
    titles = posts.set_index("Id")["Title"].dropna()
    tags = pd.Series(store.match_keywords(titles), titles.index)
    linked = pd.DataFrame({column: links[column].map(tags) for column in ("PostId", "RelatedPostId")}).dropna()
    post_tags = linked["PostId"]
    related_tags = linked["RelatedPostId"]
    random_match_rate = (post_tags.value_counts(normalize=True) * related_tags.value_counts(normalize=True)).sum()
    print(
        f"{tags.notna().mean():.1%} of {len(tags):,} titles get a tag. "
        f"{(post_tags == related_tags).mean():.1%} of linked questions share theirs, "
        f"against {random_match_rate:.1%} by chance."
    )
    posts["item"] = posts["ParentId"].fillna(posts["Id"]).map(tags)
    comments["item"] = comments["PostId"].map(posts.set_index("Id")["item"])
    events = pd.concat([posts.rename(columns={"OwnerUserId": "UserId"}), comments])[["UserId", "CreationDate", "item"]]
    events.dropna().query("UserId > 0").to_csv(directory / "events.csv", index=False)
    store.load(directory / "events.csv", user="UserId", time="CreationDate", event_type="post")
    store.set_keyword_events("post", "post")
    return {"days": 28}


# Each loads a log into the store, and returns further arguments for `Store.evaluate_keywords`.
LOADERS = {
    "retail": load_retail,
    "simulator": load_simulated_searches,
    "shop": load_simulated_shop,
    "travel": load_travel,
}


def evaluate_real_cookies(store: Store, first_day: datetime) -> None:
    """Print the matched share with `ProfileClient.update`, as a check on the vectorized replay.

    Unlike the replay, this sends a basket one line at a time, and uses the statistics of `first_day` throughout.
    """
    store.refresh(first_day)
    store.train_keywords()
    client = store.keyword_client(generate_key(), cache_size=50)
    rows = store.sql(
        "SELECT user_id, keyword, last_event_at, clicks, day >= %(day)s AS held_out FROM tb.keyword_counts "
        "WHERE user_id IN (SELECT user_id FROM tb.keyword_counts WHERE day >= %(day)s) "
        "ORDER BY user_id, last_event_at, md5(keyword)",
        {"day": first_day.date()},
    )
    matched = 0
    for _, events in rows.groupby("user_id"):
        cookie = None
        past = events[~events["held_out"]]
        for row in past.iloc[np.arange(len(past)).repeat(past["clicks"])].itertuples():
            cookie = client.update(cookie, Event("click", row.keyword), row.last_event_at).cookie
        profile = client.update(cookie, Event("search", ()), first_day).profile
        matched += events["clicks"][events["held_out"] & events["keyword"].isin(profile)].sum()
    print(f"Real cookies with a cache of 50 match {matched / rows['clicks'][rows['held_out']].sum():.2%}.")


def main(log_name: str, periods: str = "1") -> None:
    with tempfile.TemporaryDirectory() as directory:
        store = tbstore.connect(Path(directory, "store"))
        try:
            options = LOADERS[log_name](store, Path(directory))
            rows = store.evaluate_keywords(periods=int(periods), sizes=[20], caches=[50], **options)
            print("{clicks:,} clicks by {users:,} users, {first_day} to {last_day}".format(**rows[0]))
            table = [[row[column] for column in EVALUATION_TABLE_COLUMNS] for row in rows]
            print_rows(EVALUATION_TABLE_COLUMNS, table, "table")
            if (log_name, periods) == ("retail", "1"):
                evaluate_real_cookies(store, datetime.fromordinal(rows[0]["first_day"].toordinal()).replace(tzinfo=UTC))
        finally:
            store.stop()


if __name__ == "__main__":
    main(*sys.argv[1:])
