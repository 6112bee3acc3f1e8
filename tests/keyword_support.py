"""Builders of keyword clients that need no database, and of stores with keyword events."""

import csv
from datetime import UTC, datetime

import numpy as np

from tbstore.keywords.client import Event, ProfileClient
from tbstore.keywords.cookie.encryption import KeyRing
from tbstore.keywords.inventory.ads import AdIndex
from tbstore.keywords.inventory.graph import KeywordGraph
from tbstore.keywords.inventory.vocabulary import Vocabulary
from tbstore.keywords.models.learners import build_fixed_rule
from tbstore.keywords.models.utility import UtilityModel
from tbstore.keywords.selection.profiler import Profiler
from tbstore.keywords.settings import EventTypes
from tbstore.keywords.statistics.keyword_statistics import STATISTIC_COLUMNS, KeywordStatistics

KEY = "a key that only these tests use 1"
OTHER_KEY = "a key that only these tests use 2"
NOW = datetime(2024, 3, 1, 12, tzinfo=UTC)
EVENT_TYPES = EventTypes("search", "click", "impression")


def make_statistics(vocabulary, edges=(), bids=()):
    """Return uniform statistics, with (context, keyword) `edges` and (ad, keyword, increment) `bids`."""
    get_index = vocabulary.names.index
    edge_indices = np.array([[get_index(context), get_index(keyword)] for context, keyword in edges], int)
    graph = KeywordGraph(len(vocabulary), *edge_indices.reshape(-1, 2).T)
    ads = None
    if bids:
        ad, keyword, increment = zip(*bids, strict=True)
        ad_names, ad_indices = np.unique(ad, return_inverse=True)
        keyword_indices = np.array(list(map(get_index, keyword)))
        ads = AdIndex(graph, ad_names.tolist(), ad_indices, keyword_indices, np.array(increment, float))
    return KeywordStatistics(np.zeros((len(vocabulary), len(STATISTIC_COLUMNS)), np.float32), graph, ads)


def make_client(keywords, edges=(), bids=(), keys=KEY, event_types=EVENT_TYPES, fitted=None, size=20, cache_size=None):
    vocabulary = Vocabulary(keywords)
    model = UtilityModel({"fitted": fitted or build_fixed_rule(), "calibration": (1, 0), "spill": 0.5})
    profiler = Profiler(model, make_statistics(vocabulary, edges, bids))
    return ProfileClient(KeyRing(keys), vocabulary, profiler, event_types, UTC, size, cache_size)


def record_searches(client, *keywords, cookie=None, time=NOW):
    """Return `cookie` after one search for each of `keywords`."""
    for keyword in keywords:
        cookie = client.update(cookie, Event("search", keyword), time).cookie
    return cookie


def list_cookie_keywords(client, cookie, time=NOW):
    return [row.keyword for row in client.contents(cookie, time).keywords]


def load_rows(store, directory, rows, **load_options):
    """Load (user, event type, item, time) `rows` through a CSV file in `directory`."""
    path = directory / "events.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("user_id", "event_type", "item", "time"), *rows])
    store.load(path, **load_options)
