"""Builds every user's server-side profile from their whole history."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from threadpoolctl import threadpool_limits

from tbstore.db.connection import Connection, Transaction, acquire_write_lock, vacuum_tables
from tbstore.db.queries.keywords import (
    PROFILES_TABLE,
    analyze_profiles,
    count_profiles,
    read_build_options,
    replace_profiles,
    update_build_options,
)
from tbstore.errors import TbstoreError
from tbstore.keywords.defaults import PROFILE_SIZE, check_minimum
from tbstore.keywords.models.utility import UtilityModel, load_utility_model
from tbstore.keywords.selection.greedy import Selection
from tbstore.keywords.selection.profiler import Profiler
from tbstore.keywords.statistics.history import Histories
from tbstore.keywords.statistics.source import KeywordSource, open_keyword_source
from tbstore.utils.arrays import mark_run_starts
from tbstore.utils.days import from_day_number
from tbstore.utils.progress import ProgressCallback, log, track_progress


@dataclass(frozen=True)
class BuildOptions:
    """The field names are also the keys of the stored options."""

    size: int | None = None
    max_bytes: int | None = None
    min_lift: float | None = None

    def __post_init__(self) -> None:
        if self.size is not None and self.max_bytes is not None:
            raise TbstoreError(
                f"--size and --max-bytes are mutually exclusive; got --size {self.size} and "
                f"--max-bytes {self.max_bytes}."
            )
        check_minimum(1, size=self.size, max_bytes=self.max_bytes)
        if not math.isfinite(self.min_lift or 0):
            raise TbstoreError(f"--min-lift is {self.min_lift}, and must be a number such as 0.1.")

    def to_json(self) -> dict[str, Any]:
        """Return the options that are set, with NumPy scalars converted to Python's."""
        return {name: np.asarray(value).item() for name, value in asdict(self).items() if value is not None}


def _resolve_options(transaction: Transaction, options: BuildOptions) -> BuildOptions:
    """Store `options` for later builds and return them. If none is set, return the stored options instead."""
    requested_options = options.to_json()
    if requested_options:
        update_build_options(transaction, requested_options)
        return options
    stored_options = read_build_options(transaction)
    if stored_options:
        arguments = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in stored_options.items())
        log.info("Using the options of the last build: %s", arguments)
    return BuildOptions(**stored_options)


def build_profiles(connection: Connection, options: BuildOptions) -> dict[str, Any]:
    """Replace tb.keyword_profiles, and return its day, its user count and its row count."""
    model = load_utility_model(connection)
    # Hold the write lock so that an erasure cannot commit between the snapshot and the insert.
    with track_progress("Building profiles") as report_progress, acquire_write_lock(connection) as transaction:
        options = _resolve_options(transaction, options)
        # Between the small matrix products, idle BLAS threads would spin on the cores that Postgres needs.
        with open_keyword_source(transaction) as source, threadpool_limits(1, "blas"):
            replace_profiles(transaction, _iter_profile_batches(source, model, options, report_progress))
        user_count, keyword_count = count_profiles(transaction)
        analyze_profiles(transaction)
    vacuum_tables(connection, PROFILES_TABLE)

    as_of = from_day_number(source.published_day)
    if model.trained_through and model.trained_through >= as_of:
        log.warning(
            "The profiles are as of %s, but the model was trained on the days through %s. "
            "For a backtest, run `tbstore keywords train` and build again.",
            as_of,
            model.trained_through,
        )
    if not user_count:
        log.warning("Every profile is empty. Check --min-lift, --max-bytes, and that ads bid on the users' keywords.")
    return {"as_of": as_of, "users": user_count, "keywords": keyword_count}


def _iter_profile_batches(
    source: KeywordSource, model: UtilityModel, options: BuildOptions, report_progress: ProgressCallback
) -> Iterator[pa.RecordBatch]:
    day = source.published_day
    names = source.vocabulary.arrow_names
    profiler = Profiler(model, source.read_published_statistics(), source.read_eligible_ages(options.min_lift))
    budget = options.max_bytes or options.size or PROFILE_SIZE
    costs = pc.binary_length(names).to_numpy() + 1 if options.max_bytes else None  # Includes a separator.
    quoted_names = _quote_array_elements(names)
    batch_count, batches = source.read_event_batches(source.compute_history_start(day), day)
    for index, events in enumerate(batches):
        histories = events.build_histories(day)
        selection = profiler.select_profiles(histories, budget, costs)
        yield _encode_profiles(events.user_keys, histories, selection, quoted_names)
        report_progress((index + 1) / batch_count)


def _quote_array_elements(texts: pa.Array) -> pa.Array:
    """Quote each of `texts` as an element of a Postgres array literal."""
    escaped_texts = pc.replace_substring_regex(texts, r'(["\\])', r"\\\1")
    return pc.binary_join_element_wise('"', escaped_texts, '"', "")


def _encode_profiles(
    user_keys: np.ndarray, histories: Histories, selection: Selection, quoted_names: pa.Array
) -> pa.RecordBatch:
    """Return a row for each user in `selection`, with the keywords and the gains as Postgres array literals."""
    user = histories.user[selection.rows]
    user_starts = np.flatnonzero(mark_run_starts(user))

    def format_arrays(elements: pa.Array) -> pa.Array:
        lists = pa.ListArray.from_arrays(np.append(user_starts, len(user)), elements)
        return pc.binary_join_element_wise("{", pc.binary_join(lists, ","), "}", "")

    return pa.record_batch(
        {
            "user_key": user_keys[user[user_starts]],
            "as_of": pa.repeat(from_day_number(histories.day), len(user_starts)),
            "keywords": format_arrays(quoted_names.take(histories.keyword[selection.rows])),
            "gains": format_arrays(pa.array(selection.gains, pa.float32()).cast(pa.string())),
        }
    )
