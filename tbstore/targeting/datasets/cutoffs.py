"""The cut-off days on which examples are taken, and the split into training, validation and test rows.

Days are day numbers, except in `TrainingPeriod`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, timedelta

import numpy as np

from tbstore.db.connection import Connection, fetch_records
from tbstore.errors import TrainingError
from tbstore.events.watermarks import read_watermark
from tbstore.features.formulas import Parameters
from tbstore.features.users import UserDays
from tbstore.targeting.campaigns.definition import Campaign
from tbstore.targeting.options import SplitMethod
from tbstore.utils.days import to_day_number
from tbstore.utils.progress import format_count

CUTOFF_SPAN_DAYS = 210
WARM_UP_DAYS = 28  # The history before the first cut-off, if the log is long enough.
TEST_SHARES = {"time": 11 / 30, "users": 0.34}
VALIDATION_SHARE = 0.3
# Fewer cut-offs leave too few for validation on later days, so daily cut-offs are used instead.
MIN_CUTOFF_COUNT = 6


def choose_cutoffs(first_day: int, end: int, window_days: int, min_cutoff: int | None = None) -> np.ndarray:
    """Return evenly spaced, ascending cut-offs whose label windows lie in [first_day, end)."""
    day_count = end - first_day
    required_days = 2 * window_days + 1
    if day_count < required_days:
        raise TrainingError(
            f"the store has {format_count(max(0, day_count), 'complete day')}, and a window of {window_days} needs "
            f"{required_days}. Load more days, or shorten the window"
        )
    warm_up_days = min(WARM_UP_DAYS, (day_count - required_days) // 3)
    start = max(first_day + 1 + warm_up_days, end - max(CUTOFF_SPAN_DAYS, 6 * window_days))
    if min_cutoff is not None:
        start = max(start, min_cutoff)
    last_cutoff = end - window_days
    cutoffs = np.arange(last_cutoff, start - 1, -min(window_days, 7))[::-1]
    if len(cutoffs) < MIN_CUTOFF_COUNT or cutoffs[0] + window_days > last_cutoff:
        cutoffs = np.arange(start, last_cutoff + 1)
    if len(cutoffs) == 0 or cutoffs[0] + window_days > last_cutoff:
        raise TrainingError("retention has left too few days with a whole history window. Increase --keep-days")
    return cutoffs


@dataclass(frozen=True)
class TrainingPeriod:
    """The complete days before the published day, [first_day, end), with the store's feature parameters."""

    first_day: date
    end: date
    min_cutoff: date | None  # The first day whose history window has not been pruned.
    parameters: Parameters

    def choose_cutoffs(self, window_days: int) -> np.ndarray:
        min_cutoff = None if self.min_cutoff is None else to_day_number(self.min_cutoff)
        return choose_cutoffs(to_day_number(self.first_day), to_day_number(self.end), window_days, min_cutoff)


def read_training_period(connection: Connection, campaigns: Sequence[Campaign] = ()) -> TrainingPeriod:
    """Return the days that are complete for the store, and for the event types of `campaigns`."""
    query = "SELECT s.*, (SELECT min(first_day) FROM tb.users) AS first_event_day FROM tb.settings AS s"
    [row] = fetch_records(connection, query)
    event_types = {event_type for campaign in campaigns for event_type in campaign.event_types}
    store_watermark = read_watermark(connection)
    label_watermark = read_watermark(connection, sorted(event_types))
    if row["first_event_day"] is None or store_watermark is None or label_watermark is None:
        raise TrainingError("The store has no complete day to learn from. Load events first.")
    parameters = Parameters(row["decay"], row["period_days"], row["history_days"])
    min_cutoff = row["kept_from"] and row["kept_from"] + timedelta(days=parameters.history_days)
    first_incomplete_day = min(store_watermark, label_watermark) + timedelta(days=1)
    end = min(first_incomplete_day, row["published_day"] or date.max)
    return TrainingPeriod(row["first_event_day"], end, min_cutoff, parameters)


@dataclass(frozen=True)
class Split:
    """Boolean masks of shape (n_rows,). `inner_train` and `validation` are disjoint subsets of `train`."""

    inner_train: np.ndarray
    validation: np.ndarray
    train: np.ndarray
    test: np.ndarray


def _split_by_time(
    rows: UserDays, cutoffs: np.ndarray, window_days: int, later_share: float
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return masks of earlier and later rows whose label windows do not overlap, or None if there are too few days."""
    valid_boundaries = cutoffs[cutoffs >= cutoffs[0] + window_days]
    if not len(valid_boundaries):
        return None
    later_count = min(len(valid_boundaries), max(1, round(later_share * len(cutoffs))))
    boundary = valid_boundaries[-later_count]
    return rows.days + window_days <= boundary, rows.days >= boundary


def split_rows(
    rows: UserDays, user_draws: np.ndarray, cutoffs: np.ndarray, window_days: int, method: SplitMethod
) -> Split:
    """Split `rows` by time or by user. `user_draws` has shape (n_users,), and is uniform in [0, 1)."""
    test_share = TEST_SHARES[method]
    draws = user_draws[rows.users]
    inner_masks = None
    if method == "users":
        test = draws < test_share
        train = ~test
        draws = (draws - test_share) / (1 - test_share)  # Uniform again over the training rows.
    else:
        outer_masks = _split_by_time(rows, cutoffs, window_days, test_share)
        assert outer_masks is not None  # choose_cutoffs spans at least one window.
        train, test = outer_masks
        train_cutoffs = cutoffs[cutoffs <= rows.days[train].max(initial=cutoffs[0])]
        inner_masks = _split_by_time(rows, train_cutoffs, window_days, VALIDATION_SHARE)
    inner_train, validation = inner_masks or (draws >= VALIDATION_SHARE, draws < VALIDATION_SHARE)
    return Split(inner_train & train, validation & train, train, test)
