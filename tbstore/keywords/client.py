"""Client-side profiles: pure functions from a cookie to a new cookie. Only `load_client` reads the database."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import chain
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np

from tbstore.db.database import Database
from tbstore.errors import TbstoreError
from tbstore.keywords.cookie.encryption import KeyRing
from tbstore.keywords.cookie.state import (
    MAX_COOKIE_KEYWORDS,
    MAX_REMOVED_KEYWORDS,
    CookieState,
    compute_capacity,
    decode_cookie,
    encode_cookie,
    mark_retained_rows,
)
from tbstore.keywords.defaults import PROFILE_SIZE, check_minimum
from tbstore.keywords.inventory.matching import KeywordMatcher
from tbstore.keywords.inventory.vocabulary import Vocabulary, hash_keyword
from tbstore.keywords.models.utility import load_utility_model
from tbstore.keywords.selection.profiler import Profiler
from tbstore.keywords.settings import EventTypes, require_event_types
from tbstore.keywords.statistics.events import compute_recency_order
from tbstore.keywords.statistics.history import KINDS, Histories
from tbstore.keywords.statistics.source import open_keyword_source
from tbstore.utils.days import parse_zone, to_day_number
from tbstore.utils.ids import normalize_id


class Event(NamedTuple):
    """One event of the user who owns a cookie.

    Attributes:
        kind: "search", "impression" or "click". This is the event's role, and not the store's name for its type.
        keyword: The keyword, or several that occurred at the same time, as in a basket.
    """

    kind: str
    keyword: str | Sequence[str]


class Update(NamedTuple):
    """The result of `ProfileClient.update`.

    Attributes:
        cookie: The new cookie value, which replaces the one in the browser.
        profile: The profile's keywords after the event: pinned ones first, and then by descending gain.
        increments: For a search, each matching ad's bid increment, from the profile before that search. With no ads
            loaded, each searched keyword that the profile matches maps to 1.0. Empty for other kinds of event.
    """

    cookie: str
    profile: list[str]
    increments: dict[str, float]


class CookieKeyword(NamedTuple):
    """One keyword in a cookie. Its counts are sums over seven time bins, each of which saturates at 7.

    Attributes:
        keyword: The keyword's text.
        in_profile: Whether it is in the profile. Otherwise it is only in the cache, and changes no bid.
        pinned: Whether the user added it with `ProfileClient.add`.
        days_ago: Days since its last event, or since it was added, up to 255.
        searches: The number of searches for it.
        impressions: The number of ad impressions on it.
        clicks: The number of ad clicks on it.
    """

    keyword: str
    in_profile: bool
    pinned: bool
    days_ago: int
    searches: int
    impressions: int
    clicks: int


class Contents(NamedTuple):
    """The result of `ProfileClient.contents`: everything that a cookie holds.

    Attributes:
        opted_out: Whether the user has opted out, so that no event is recorded.
        keywords: The keywords of the profile and of the cache, the most recently used first.
        removed: The keywords that the user has removed, and that are never recorded.
        totals: The user's event counts over all keywords, under the keys "search", "impression" and "click".
    """

    opted_out: bool
    keywords: list[CookieKeyword]
    removed: list[str]
    totals: dict[str, int]


@dataclass(frozen=True)
class ProfileClient:
    """Reads and updates profile cookies. `Store.keyword_client` creates one.

    It stores nothing and reads no database. It is immutable, so threads can share it; create a new one to use a new
    model or a later refresh. A cookie that is None, damaged, forged or expired is read as an empty one.

    Attributes:
        keys: The secret keys. The first encrypts, and any decrypts.
        vocabulary: The known keywords. Events for any other keyword are ignored.
        profiler: The model, keyword statistics, graph and ads that select the profile.
        event_types: The store's event type for each kind of event.
        zone: The store's time zone, which defines days and applies to a naive `time`.
        size: The maximum number of keywords in a profile.
        cache_size: The maximum number of further keywords in a cookie, or None for as many as fit.
    """

    keys: KeyRing
    vocabulary: Vocabulary
    profiler: Profiler
    event_types: EventTypes
    zone: ZoneInfo
    size: int = PROFILE_SIZE
    cache_size: int | None = None

    def __post_init__(self) -> None:
        check_minimum(1, size=self.size)
        check_minimum(0, cache=self.cache_size)
        keyword_count = self.size + (self.cache_size or 0)
        if keyword_count > MAX_COOKIE_KEYWORDS:
            raise TbstoreError(
                f"A cookie holds {MAX_COOKIE_KEYWORDS} keywords, but --size and --cache sum to {keyword_count}. "
                "Lower --size or --cache."
            )

    @cached_property
    def matcher(self) -> KeywordMatcher:
        """Maps a raw query to a keyword of the vocabulary, or to None, with `matcher.match_query(query)`."""
        return KeywordMatcher(self.vocabulary.names)

    @cached_property
    def _counter_indices_by_kind(self) -> dict[str, list[int]]:
        """The indices in KINDS that an event increments. Kinds with the same event type count as each other."""
        types = self.event_types.by_kind
        return {
            kind: [index for index, other_type in enumerate(types) if kind_type is not None and other_type == kind_type]
            for kind, kind_type in zip(KINDS, types, strict=True)
        }

    def warm_up(self) -> None:
        """Build the lazy indexes now, so that the first requests do not wait for them."""
        self.matcher.match_query("")
        self.update(None, Event("search", self.vocabulary.names[:1]), datetime.now(self.zone))

    def update(self, cookie: str | None, event: Event, time: datetime) -> Update:
        """Record one event, and return the new cookie, the profile and the bid increments.

        Args:
            cookie: The current cookie value, or None for a new user.
            event: The event. A keyword that the user has removed, or that is not in the vocabulary, is ignored.
            time: The time of the event.
        """
        kind, keywords = event
        if kind not in KINDS:
            raise TbstoreError(f"An event's kind must be one of {', '.join(KINDS)}; got {kind!r}.")
        state, timestamp = self._decode_state(cookie, time)
        if state.opted_out:
            return Update(encode_cookie(state, self.keys, timestamp), [], {})
        if isinstance(keywords, str):
            keywords = [keywords]
        contexts = self.vocabulary.find_indices(dict.fromkeys(map(normalize_id, keywords)))
        increments = self._compute_increments(state, contexts) if kind == "search" else {}

        if len(contexts) > 1:  # Order simultaneous keywords as the server's histories do.
            basket = np.array(contexts)
            zeros = np.zeros_like(basket)
            contexts = basket[compute_recency_order(user=zeros, keyword=basket, timestamp=zeros)].tolist()
        counter_indices = self._counter_indices_by_kind[kind]
        if counter_indices:
            keyword_ids = dict.fromkeys(map(self.vocabulary.ids.item, contexts))
            allowed_ids = [keyword_id for keyword_id in keyword_ids if keyword_id not in state.removed_ids]
            state.record_events(allowed_ids, counter_indices)
        profile = self._select_profile(state)
        return Update(encode_cookie(state, self.keys, timestamp), profile, increments)

    def contents(self, cookie: str | None, time: datetime) -> Contents:
        """Return everything that the cookie holds.

        Args:
            cookie: The current cookie value, or None.
            time: The current time, from which ages are counted.
        """
        state, _ = self._decode_state(cookie, time)
        self._drop_unknown_keywords(state)
        columns = (state.in_profile, state.is_pinned, state.age, *state.counts.sum(axis=2).T)
        keywords = map(CookieKeyword, self._resolve_names(state.ids), *(column.tolist() for column in columns))
        removed = self._resolve_names(np.array(sorted(state.removed_ids), np.int64))
        totals = dict(zip(KINDS, state.totals.sum(axis=1).tolist(), strict=True))
        return Contents(state.opted_out, list(keywords), removed, totals)

    def remove(self, cookie: str | None, keyword: str, time: datetime) -> str:
        """Delete a keyword's history, and ignore its events until `allow` or `add`. Return the new cookie.

        Args:
            cookie: The current cookie value, or None.
            keyword: The keyword to remove. A cookie lists at most 400 removed keywords.
            time: The current time.
        """
        state, timestamp = self._decode_state(cookie, time)
        keyword_id = hash_keyword(normalize_id(keyword))
        state.removed_ids.add(keyword_id)
        if len(state.removed_ids) > MAX_REMOVED_KEYWORDS:
            raise TbstoreError(
                f"A cookie can list {MAX_REMOVED_KEYWORDS} removed keywords. Allow one again, or opt out."
            )
        state.retain_rows(np.flatnonzero(state.ids != keyword_id))
        self._select_profile(state)
        return encode_cookie(state, self.keys, timestamp)

    def allow(self, cookie: str | None, keyword: str, time: datetime) -> str:
        """Record a removed keyword's events again. Return the new cookie.

        Args:
            cookie: The current cookie value, or None.
            keyword: A keyword that was passed to `remove`.
            time: The current time.
        """
        state, timestamp = self._decode_state(cookie, time)
        state.removed_ids.discard(hash_keyword(normalize_id(keyword)))
        return encode_cookie(state, self.keys, timestamp)

    def add(self, cookie: str | None, keyword: str, time: datetime) -> str:
        """Pin a keyword to the profile until `remove` or `purge`. Return the new cookie.

        Args:
            cookie: The current cookie value, or None. The user must not have opted out.
            keyword: A keyword of the vocabulary. At most `size` keywords can be pinned.
            time: The current time.
        """
        state, timestamp = self._decode_state(cookie, time)
        keyword = normalize_id(keyword)
        # The profile page shows these messages to end users.
        if state.opted_out:
            raise TbstoreError("You have opted out. Opt in first.")
        if not self.vocabulary.find_indices([keyword]):
            raise TbstoreError("That is not a known keyword. Try other words.")
        keyword_id = hash_keyword(keyword)
        state.removed_ids.discard(keyword_id)
        state.record_events([keyword_id], pin=True)
        self._drop_unknown_keywords(state)
        if state.is_pinned.sum() > self.size:
            raise TbstoreError(f"A profile holds {self.size} keywords. Remove one that you added first.")
        self._select_profile(state)
        return encode_cookie(state, self.keys, timestamp)

    def purge(self, cookie: str | None, time: datetime, *, opt_out: bool | None = None) -> str:
        """Delete all history and pinned keywords, but keep the list of removed keywords. Return the new cookie.

        Args:
            cookie: The current cookie value, or None.
            time: The current time.
            opt_out: True opts the user out, False opts them in, and None leaves that unchanged.
        """
        state, timestamp = self._decode_state(cookie, time)
        opted_out = state.opted_out if opt_out is None else opt_out
        empty_state = CookieState(state.day, removed_ids=state.removed_ids, opted_out=opted_out)
        return encode_cookie(empty_state, self.keys, timestamp)

    def _decode_state(self, cookie: str | None, time: datetime) -> tuple[CookieState, int]:
        """Return the state as of the later of its own day and the day of `time`, and `time` as a Unix time."""
        time = time.astimezone(self.zone) if time.tzinfo else time.replace(tzinfo=self.zone)
        timestamp = int(time.timestamp())
        if not 0 <= timestamp < 2**32:
            raise TbstoreError(f"time must be between the years 1970 and 2105; got {time}.")
        day = to_day_number(time.date())
        state = decode_cookie(cookie, self.keys, timestamp, day)
        if day > state.day:
            state.advance_to_day(day)
        return state, timestamp

    def _drop_unknown_keywords(self, state: CookieState) -> np.ndarray:
        """Drop the keywords that are no longer in the vocabulary, and return the others' vocabulary indices."""
        keyword = self.vocabulary.resolve_ids(state.ids)
        known_rows = (keyword >= 0).nonzero()[0]
        if len(known_rows) == len(keyword):
            return keyword
        state.retain_rows(known_rows)
        return keyword[known_rows]

    def _resolve_names(self, keyword_ids: np.ndarray) -> list[str]:
        indices = self.vocabulary.resolve_ids(keyword_ids).tolist()
        return [self.vocabulary.names[index] for index in indices if index >= 0]

    def _compute_increments(self, state: CookieState, contexts: list[int]) -> dict[str, float]:
        """Return the bid increments that the profile in `state` gives in a search for `contexts`."""
        statistics = self.profiler.statistics
        get_keyword_id = self.vocabulary.ids.item
        profile_ids = set(state.ids[state.in_profile].tolist())
        matches_by_context = {}
        for context in contexts:
            keywords = statistics.graph.get_matching_keywords(context).tolist()
            matches_by_context[context] = [keyword for keyword in keywords if get_keyword_id(keyword) in profile_ids]
        if statistics.ads is None:
            return {self.vocabulary.names[context]: 1.0 for context, matches in matches_by_context.items() if matches}
        matched_keywords = np.fromiter(chain.from_iterable(matches_by_context.values()), np.intp)
        return statistics.ads.compute_increments(matched_keywords)

    def _select_profile(self, state: CookieState) -> list[str]:
        """Mark and return the profile in `state`, and evict the least recently used keywords beyond its capacity."""
        capacity = compute_capacity(len(state.removed_ids))
        if self.cache_size is not None:
            capacity = min(capacity, self.size + self.cache_size)
        keyword = self._drop_unknown_keywords(state)
        user = np.zeros(len(keyword), np.int64)
        history = Histories(state.day, user, keyword, state.age, state.counts, state.totals[None])
        profile_rows = self.profiler.select_single_profile(history, min(self.size, capacity), state.is_pinned)
        state.in_profile = np.zeros(len(keyword), bool)
        state.in_profile[profile_rows] = True
        if len(keyword) > capacity:
            is_retained = mark_retained_rows(user, state.in_profile, np.array([capacity]))
            state.retain_rows(is_retained.nonzero()[0])
        return [self.vocabulary.names[index] for index in keyword[profile_rows].tolist()]


def load_client(
    database: Database,
    keys: str | Sequence[str] | None = None,
    *,
    size: int = PROFILE_SIZE,
    cache_size: int | None = None,
    min_lift: float | None = None,
) -> ProfileClient:
    """Read the latest model, the published statistics, the graph and the ads into a new client."""
    key_ring = KeyRing(keys)
    with database.open_connection() as connection:
        model = load_utility_model(connection)
        event_types = require_event_types(connection)
    with open_keyword_source(database) as source:
        profiler = Profiler(model, source.read_published_statistics(), source.read_eligible_ages(min_lift))
        zone = parse_zone(source.timezone)
        return ProfileClient(key_ring, source.vocabulary, profiler, event_types, zone, size, cache_size)
