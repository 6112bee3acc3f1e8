"""Replays held-out days, and measures the share of their ad clicks that each method's profiles match."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from tbstore.db.connection import Connection, begin_transaction, fetch_records
from tbstore.db.queries.keywords import replace_evaluation
from tbstore.errors import TbstoreError, TrainingError
from tbstore.keywords.arrays import pack_pairs, select_top_per_group, unpack_pairs
from tbstore.keywords.cookie.state import MAX_COOKIE_KEYWORDS
from tbstore.keywords.defaults import PROFILE_SIZE, check_minimum
from tbstore.keywords.evaluation.baselines import compute_oracle_values, iter_baseline_scores
from tbstore.keywords.evaluation.replay import CookieReplay
from tbstore.keywords.inventory.graph import KeywordGraph
from tbstore.keywords.models.training import (
    FIXED_RULE,
    Examples,
    build_examples,
    check_learner,
    choose_default_horizon,
    fit_model,
)
from tbstore.keywords.models.utility import UtilityModel
from tbstore.keywords.selection.greedy import select_by_count
from tbstore.keywords.selection.profiler import Profiler
from tbstore.keywords.settings import require_event_types
from tbstore.keywords.statistics.events import KeywordEvents
from tbstore.keywords.statistics.graph_building import derive_edges
from tbstore.keywords.statistics.history import Histories
from tbstore.keywords.statistics.source import KeywordSource, open_keyword_source
from tbstore.utils.days import from_day_number
from tbstore.utils.progress import log, track_progress

SERVER_SIDE = "server side"
CLIENT_SIDE = "client side"
SERVER_ORACLE = "server-side oracle"
CLIENT_ORACLE = "client-side oracle"
PAPER_CACHE_SIZE = 50
# Before the earliest training cutoff, the replay reads new keyword statistics once in this many periods.
STATISTICS_INTERVAL_PERIODS = 4


@dataclass(frozen=True)
class EvaluationOptions:
    period_days: int | None
    period_count: int
    profile_sizes: Sequence[int]
    cache_sizes: Sequence[int]  # The size that fills a cookie is always added.
    learners: Sequence[str]  # The first is evaluated at every size, and the others only at the headline sizes.
    max_users: int
    max_cutoffs: int
    increment: float

    def __post_init__(self) -> None:
        check_minimum(
            1, days=self.period_days, periods=self.period_count, users=self.max_users, cutoffs=self.max_cutoffs
        )
        check_minimum(1, size=min(self.profile_sizes, default=0))
        check_minimum(0, cache=min(self.cache_sizes, default=0), increment=self.increment)
        if max(self.profile_sizes) > MAX_COOKIE_KEYWORDS:
            raise TbstoreError(
                f"--size is {max(self.profile_sizes)}, but a cookie holds at most {MAX_COOKIE_KEYWORDS} keywords."
            )
        if not self.learners:
            raise TbstoreError("learners is empty, and must name at least one learner.")
        for learner in self.learners:
            check_learner(learner)

    @property
    def headline_size(self) -> int:
        return min(self.profile_sizes, key=lambda size: abs(size - PROFILE_SIZE))

    @property
    def headline_cache_size(self) -> int:
        return min(self.list_cache_sizes(self.headline_size), key=lambda size: abs(size - PAPER_CACHE_SIZE))

    def list_cache_sizes(self, profile_size: int) -> list[int]:
        """Return the distinct cache sizes, each limited to what fits in a cookie beside `profile_size` keywords."""
        max_cache_size = MAX_COOKIE_KEYWORDS - profile_size
        return sorted({min(size, max_cache_size) for size in (*self.cache_sizes, max_cache_size)})


class Variant(NamedTuple):
    """The key of a row of tb.keyword_evaluation. The field names are its column names."""

    method: str
    learner: str | None
    profile_size: int
    cache_size: int | None = None


class _Backtest:
    """Counts, for each variant and user, the held-out clicks that the user's profile matches."""

    def __init__(
        self, source: KeywordSource, events: KeywordEvents, period_starts: list[int], period_days: int
    ) -> None:
        self._source = source
        self._events = events
        self._clicks_by_day = {day: events.count_clicks(day, day + period_days) for day in period_starts}
        self._histories_by_day = {day: events.build_histories(day) for day in period_starts}
        self.user_count = len(events.user_keys)
        self.matched_clicks: dict[Variant, np.ndarray] = defaultdict(lambda: np.zeros(self.user_count))

    def count_user_clicks(self) -> np.ndarray:
        """Return each user's held-out clicks, of shape (n_users,)."""
        periods = self._clicks_by_day.values()
        return np.sum([np.bincount(clicks.user, clicks.count, self.user_count) for clicks in periods], axis=0)

    def _count_matches(self, variant: Variant, day: int, user: np.ndarray, keyword: np.ndarray) -> None:
        """Add the clicks in the period from `day` that the profiles' (user, keyword) pairs match."""
        clicks = self._clicks_by_day[day]
        click_rows, _ = self._source.graph.find_matches(clicks.user, clicks.keyword, pack_pairs(user, keyword))
        click_rows = np.unique(click_rows)
        np.add.at(self.matched_clicks[variant], clicks.user[click_rows], clicks.count[click_rows])

    def _evaluate_model(self, variant: Variant, histories: Histories, model: UtilityModel) -> None:
        profiler = Profiler(model, self._source.read_statistics(histories.day))
        rows = profiler.select_profiles(histories, variant.profile_size).rows
        self._count_matches(variant, histories.day, histories.user[rows], histories.keyword[rows])

    def _evaluate_oracle(self, variant: Variant, histories: Histories) -> None:
        values = compute_oracle_values(histories, self._clicks_by_day[histories.day], self._source.graph)
        rows = select_by_count(values, variant.profile_size).rows
        self._count_matches(variant, histories.day, histories.user[rows], histories.keyword[rows])

    def evaluate_server_side(self, learner: str, model: UtilityModel, profile_size: int) -> None:
        for histories in self._histories_by_day.values():
            self._evaluate_model(Variant(SERVER_SIDE, learner, profile_size), histories, model)

    def evaluate_client_side(
        self,
        learner: str,
        model: UtilityModel,
        profile_size: int,
        cache_sizes: list[int],
        statistics_days: np.ndarray,
        *,
        include_oracle: bool,
    ) -> None:
        """Replay the cookies. Each update uses the statistics of the latest of `statistics_days` not after it."""

        @cache
        def get_profiler(day: int) -> Profiler:
            statistics_day = int(statistics_days[statistics_days <= day].max())
            return Profiler(model, self._source.read_statistics(statistics_day))

        replay = CookieReplay(self._events, get_profiler, profile_size, cache_sizes)
        for day in self._clicks_by_day:
            for cache_size, histories in zip(cache_sizes, replay.replay_until(day), strict=True):
                self._evaluate_model(Variant(CLIENT_SIDE, learner, profile_size, cache_size), histories, model)
                if include_oracle:
                    self._evaluate_oracle(Variant(CLIENT_ORACLE, None, profile_size, cache_size), histories)

    def evaluate_baselines(self, profile_sizes: Sequence[int]) -> None:
        """Evaluate the heuristics and the server-side oracle."""
        for day, histories in self._histories_by_day.items():
            for name, user, keyword, score in iter_baseline_scores(self._events, day, self._source.history_days):
                for size in profile_sizes:
                    rows = select_top_per_group(user, score, size)
                    self._count_matches(Variant(name, None, size), day, user[rows], keyword[rows])
            for size in profile_sizes:
                self._evaluate_oracle(Variant(SERVER_ORACLE, None, size), histories)


def run_evaluation(connection: Connection, options: EvaluationOptions) -> list[dict[str, Any]]:
    """Train on the days before the held-out periods, evaluate, and replace and return tb.keyword_evaluation."""
    require_event_types(connection)
    with open_keyword_source(connection) as source:
        rows = _evaluate_variants(source, options)
    with begin_transaction(connection) as transaction:
        replace_evaluation(transaction, rows)
        return fetch_records(transaction, "SELECT * FROM tb.keyword_evaluation")


def _evaluate_variants(source: KeywordSource, options: EvaluationOptions) -> list[dict[str, Any]]:
    period_days = options.period_days or choose_default_horizon(source)
    held_out_start = source.end_day - period_days * options.period_count
    if held_out_start <= source.first_day:
        raise TrainingError(
            f"The log spans {source.end_day - source.first_day} days, so holding out {source.end_day - held_out_start} "
            "leaves no history. Lower --days or --periods, or load more days."
        )
    user_keys = source.sample_clicking_users(held_out_start, source.end_day, options.max_users)
    if not user_keys:
        raise TrainingError(
            f"There are no clicks from {from_day_number(held_out_start)} on. "
            "Hold out more days with --days or --periods."
        )
    _remove_graph_leakage(source, held_out_start)
    examples = build_examples(source, held_out_start, period_days, options.max_cutoffs)
    history_start = source.compute_history_start(held_out_start)
    period_starts = list(range(held_out_start, source.end_day, period_days))
    events = source.read_user_events(user_keys, history_start, source.end_day)
    backtest = _Backtest(source, events, period_starts, period_days)

    # The statistics of these days are read anyway, and cached.
    cached_days = [*examples.cutoff_days, *period_starts]
    earlier_days = range(min(cached_days), history_start, -STATISTICS_INTERVAL_PERIODS * period_days)
    statistics_days = np.array([history_start, *earlier_days, *cached_days])

    with track_progress("Training"):
        models = _fit_models(examples, options.learners)
    main_learner, *other_learners = models
    profile_sizes = sorted(set(options.profile_sizes))
    runs = [(main_learner, size, options.list_cache_sizes(size)) for size in profile_sizes]
    runs += [(learner, options.headline_size, [options.headline_cache_size]) for learner in other_learners]
    with track_progress("Replaying") as report_progress:
        for index, (learner, size, cache_sizes) in enumerate(runs):
            backtest.evaluate_server_side(learner, models[learner], size)
            backtest.evaluate_client_side(
                learner, models[learner], size, cache_sizes, statistics_days, include_oracle=learner == main_learner
            )
            report_progress((index + 1) / len(runs))
        backtest.evaluate_baselines(profile_sizes)
    return _build_result_rows(backtest, options, main_learner, held_out_start, source.end_day)


def _remove_graph_leakage(source: KeywordSource, held_out_start: int) -> None:
    """If the graph was built from searches on or after `held_out_start`, give `source` one from earlier searches."""
    graph_end_day = source.read_graph_end_day()
    if graph_end_day is not None and graph_end_day > held_out_start:
        log.info("The graph includes searches from the held-out days, so the evaluation rebuilds it without them.")
        context, keyword = unpack_pairs(derive_edges(source, held_out_start))
        source.set_graph(KeywordGraph(len(source.vocabulary), context, keyword))


def _fit_models(examples: Examples, learners: Sequence[str]) -> dict[str, UtilityModel]:
    if examples.are_too_few:  # Every learner would fall back to the same rule.
        return {FIXED_RULE: UtilityModel(fit_model(examples, learners[0])[0])}
    return {learner: UtilityModel(fit_model(examples, learner)[0]) for learner in dict.fromkeys(learners)}


def compute_paired_test(differences: np.ndarray, clicks: np.ndarray) -> tuple[float, float]:
    """Return the half-width of the 95% interval of a difference in matched share, and its p-value.

    One user's clicks are correlated, so the user is the sampling unit. The interval is that of a ratio estimator, by
    the delta method. The p-value is from Student's paired t-test.

    Args:
        differences: (n_users,) The difference between two variants' matched clicks.
        clicks: (n_users,) All held-out clicks.
    """
    user_count = len(differences)
    if user_count < 2 or not differences.any():
        return 0.0, 1.0
    degrees_of_freedom = user_count - 1
    residuals = differences - clicks * differences.sum() / clicks.sum()
    margin = stats.t.ppf(0.975, degrees_of_freedom) * residuals.std(ddof=1) * user_count**0.5 / clicks.sum()
    standard_error = differences.std(ddof=1) / user_count**0.5
    if not standard_error:
        return float(margin), 0.0
    p_value = 2 * stats.t.sf(abs(differences.mean()) / standard_error, degrees_of_freedom)
    return float(margin), float(p_value)


def _build_result_rows(
    backtest: _Backtest, options: EvaluationOptions, main_learner: str, first_day: int, end_day: int
) -> list[dict[str, Any]]:
    """Return a row for each variant, compared with the server side of `main_learner`: by size, best first."""
    clicks = backtest.count_user_clicks()
    matched_clicks = backtest.matched_clicks
    headline_cache_sizes = (None, options.headline_cache_size, MAX_COOKIE_KEYWORDS - options.headline_size)
    shared_columns = {
        "first_day": from_day_number(first_day),
        "last_day": from_day_number(end_day - 1),
        "users": backtest.user_count,
        "clicks": int(clicks.sum()),
        "increment": options.increment,
    }
    rows = []
    for variant in sorted(matched_clicks, key=lambda variant: (variant.profile_size, -matched_clicks[variant].sum())):
        matched = matched_clicks[variant]
        server_matched = matched_clicks[Variant(SERVER_SIDE, main_learner, variant.profile_size)]
        differences = matched - server_matched
        matched_share = float(matched.sum() / clicks.sum())
        margin, p_value = compute_paired_test(differences, clicks)
        metrics = {
            "matched_share": matched_share,
            "of_server_side": float(matched.sum() / server_matched.sum()) if server_matched.any() else None,
            "difference": float(differences.sum() / clicks.sum()),
            "margin": margin,
            "p_value": p_value,
            "revenue_gain": matched_share * options.increment,
            "headline": variant.profile_size == options.headline_size and variant.cache_size in headline_cache_sizes,
        }
        rows.append(variant._asdict() | metrics | shared_columns)
    return rows
