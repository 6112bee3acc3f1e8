"""Derives a keyword graph from the keywords' words and from co-occurring searches.

Each edge runs from a keyword to a broader one. Arrays of edges hold packed (context, keyword) pairs.
"""

import numpy as np
import pandas as pd

from tbstore.db.connection import Connection
from tbstore.keywords.arrays import GroupIndex, pack_pairs, select_top_per_group, sort_unique, unpack_pairs
from tbstore.keywords.inventory.loading import replace_graph
from tbstore.keywords.inventory.matching import KeywordMatcher
from tbstore.keywords.inventory.vocabulary import read_known_keywords
from tbstore.keywords.settings import require_event_types
from tbstore.keywords.statistics.events import KeywordEvents
from tbstore.keywords.statistics.history import SEARCH
from tbstore.keywords.statistics.source import KeywordSource, open_keyword_source
from tbstore.utils.arrays import mark_run_starts
from tbstore.utils.days import Day, from_day_number, parse_day, to_day_number

MAX_EDGES_PER_CONTEXT = 5  # From words, and as many again from searches.
MAX_SESSION_KEYWORDS = 30  # A larger session is weak evidence about any two of its keywords.
MIN_EDGE_USERS = 5  # Also keeps one user's co-occurring searches out of the graph.
MIN_CONFIDENCE = 0.1
MIN_LIFT = 5


def build_word_graph(connection: Connection) -> int:
    """Replace the stored graph with the edges from the keywords' words, and return the edge count."""
    keywords = read_known_keywords(connection)
    return replace_graph(connection, _decode_edges(keywords, _derive_word_edges(keywords)), is_built=True)


def build_full_graph(connection: Connection, as_of: Day | None) -> int:
    """Replace the stored graph with the edges from words and from searches before `as_of`. Return the edge count."""
    require_event_types(connection)
    with open_keyword_source(connection) as source:
        end_day = to_day_number(parse_day(as_of)) if as_of else source.end_day
        edges = _decode_edges(source.vocabulary.names, derive_edges(source, end_day))
    return replace_graph(connection, edges, is_built=True, searches_before=from_day_number(end_day))


def derive_edges(source: KeywordSource, end_day: int) -> np.ndarray:
    """Return the edges from the keywords' words, and from the searches in the history window before `end_day`."""
    events = source.sample_events(end_day - source.history_days, end_day)
    return np.union1d(_derive_word_edges(source.vocabulary.names), _derive_search_edges(events))


def _derive_word_edges(keywords: list[str]) -> np.ndarray:
    """Link each keyword to the longest keywords that it contains, as `cheap garden lamps` contains `garden lamp`."""
    matcher = KeywordMatcher(keywords)
    edges = []
    for context, words in enumerate(matcher.words_by_keyword):
        contained = set(matcher.iter_contained_keywords(words)) - {context}
        ranked = sorted(contained, key=lambda keyword: (-len(matcher.words_by_keyword[keyword]), keyword))
        edges += [(context, keyword) for keyword in ranked[:MAX_EDGES_PER_CONTEXT]]
    return pack_pairs(*np.array(edges, np.int64).reshape(-1, 2).T)


def _derive_search_edges(events: KeywordEvents) -> np.ndarray:
    """Link each keyword to more frequent ones by association rules. A session is one user's searches on one day."""
    searches = events.select_rows(np.flatnonzero(events.counts[:, SEARCH]))
    sessions, session = np.unique(pack_pairs(searches.user, searches.day), return_inverse=True)

    # A row for each distinct (session, keyword).
    session, keyword = unpack_pairs(sort_unique(pack_pairs(session, searches.keyword)))
    is_small_session = np.bincount(session)[session] <= MAX_SESSION_KEYWORDS
    session = session[is_small_session]
    keyword = keyword[is_small_session]
    user = unpack_pairs(sessions)[0][session]
    session_count = mark_run_starts(session).sum()
    support = np.bincount(keyword)  # The number of sessions with each keyword.

    # Join the rows with themselves on the session.
    target_rows, context_rows = GroupIndex.from_labels(session, len(sessions)).gather_rows(session)
    is_broader = support[keyword[target_rows]] > support[keyword[context_rows]]
    occurrence_edge = pack_pairs(keyword[context_rows], keyword[target_rows])[is_broader]
    occurrence_user = user[context_rows][is_broader]

    order = np.lexsort((occurrence_user, occurrence_edge))
    edges, edge_indices, joint_support = np.unique(occurrence_edge[order], return_inverse=True, return_counts=True)
    is_new_user = mark_run_starts(edge_indices, occurrence_user[order])
    user_counts = np.bincount(edge_indices[is_new_user], minlength=len(edges))  # (n_edges,)
    context, target = unpack_pairs(edges)
    confidence = joint_support / support[context]
    lift = confidence * session_count / support[target]
    accepted = np.flatnonzero((user_counts >= MIN_EDGE_USERS) & (confidence >= MIN_CONFIDENCE) & (lift >= MIN_LIFT))
    return edges[accepted[select_top_per_group(context[accepted], confidence[accepted], MAX_EDGES_PER_CONTEXT)]]


def _decode_edges(keywords: list[str], edges: np.ndarray) -> pd.DataFrame:
    names = np.array(keywords, object)
    context, keyword = unpack_pairs(edges)
    return pd.DataFrame({"context": names[context], "keyword": names[keyword]})
