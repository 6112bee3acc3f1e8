"""The keyword steps of `tbstore demo`."""

from tbstore.db.database import Database
from tbstore.keywords import api
from tbstore.simulate.searches import EVENT_TYPES, build_keyword_graph

DEMO_CUTOFFS = 2


def run_keyword_demo(database: Database) -> None:
    """Train, build and evaluate on a store of simulated events, at sizes that take a few seconds."""
    search, impression, click, conversion = EVENT_TYPES
    api.load_keyword_graph(database, build_keyword_graph().to_pandas())
    api.train_keywords(database, search, click, impression, conversion, cutoffs=DEMO_CUTOFFS)
    api.build_keyword_profiles(database)
    api.evaluate_keywords(database, sizes=(10, 20), caches=(0, 20, 50), users=100, periods=3, cutoffs=DEMO_CUTOFFS)
