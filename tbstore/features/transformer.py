"""A scikit-learn transformer that reads point-in-time features from the store."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from tbstore.db.database import Database
from tbstore.db.snapshot import Snapshot
from tbstore.errors import TbstoreError
from tbstore.features.encoding import require_unchanged_views, select_views
from tbstore.features.formulas import Parameters
from tbstore.features.matrix import FeatureEntries, read_entries
from tbstore.features.names import FEATURES
from tbstore.features.pairs import Pairs
from tbstore.features.times import convert_to_days, parse_times
from tbstore.features.users import UserDays, Users
from tbstore.features.view_matrix import FittedView, read_frame_rows
from tbstore.features.views.definition import View
from tbstore.features.windows import ENTRY_BATCH_SIZE
from tbstore.utils.ids import normalize_id

THREAD_COUNT = 2
INPUT_COLUMNS = ["user_id", "day"]


class _Request(NamedTuple):
    frame: pd.DataFrame  # See `_parse_input`.
    days: np.ndarray  # (n_rows,) datetime64[D]
    known_at: datetime | None


def _parse_input(X: Any, view_keys: Sequence[str]) -> pd.DataFrame:
    """Return the columns user_id and day of `X`, and those of `view_keys` that it has."""
    used_columns = list(dict.fromkeys([*INPUT_COLUMNS, *view_keys]))
    if isinstance(X, pd.DataFrame):
        frame = X
    elif hasattr(X, "__arrow_c_stream__"):  # Polars and Arrow tables.
        table = pa.table(X)
        if set(INPUT_COLUMNS) <= set(table.column_names):
            table = table.select([name for name in used_columns if name in table.column_names])
        frame = table.to_pandas(date_as_object=False)
    else:
        frame = pd.DataFrame([list(row) for row in X])

    if set(INPUT_COLUMNS) <= set(frame):
        frame = frame[[name for name in used_columns if name in frame]]
    elif frame.shape[1] == 2:
        frame = frame.set_axis(INPUT_COLUMNS, axis=1)
    else:
        raise TbstoreError(
            f"X needs the columns user_id and day, or exactly two columns in that order; got {list(frame.columns)}."
        )
    if null_count := frame[INPUT_COLUMNS].isna().any(axis=1).sum():
        raise TbstoreError(f"X needs a user_id and a day in every row; {null_count} of {len(frame)} have a null.")
    return frame


class FeatureMatrix(TransformerMixin, BaseEstimator):
    """Transform (user, day) rows into a sparse matrix of each user's features as of that day.

    A row's features use only events before its day. The columns of items and categories are named
    `event_type:item:feature` and `event_type:category=name:feature`, and are zero for an unknown user.

    The columns of `views` follow, named `view:column`. A null is NaN, a boolean is 0 or 1, and a date is its age in
    days. A text or a list has an indicator `view:column=value` for each value that `fit` saw.

    Args:
        db: A `postgresql://` URL, or the directory of an embedded store. Defaults to `TBSTORE_DB`, or else
            `./.tbstore`.
        features: The features to compute for each item and category. Defaults to all nine. With an empty list,
            only `views` are read.
        views: The declared views to add, which can include "user_attributes". If a view has a key other than the
            user, such as `item`, then X needs that column. A real-time view is read at the exact time in `day`,
            which for a date is its midnight in the store's time zone.
        event_types: Keep only the columns of these event types. Defaults to all.
        categories: Whether to add columns for the catalogue's categories.
        min_rows: Keep only the items, categories and text values that at least this many rows passed to `fit` have.
        decay: The daily decay factor of `intensity`. Defaults to the store's setting at the time of `fit`.
        period_days: The length of the periods that the interest-change features compare. Defaults likewise.
        history_days: The length of the feature window. Defaults likewise.
        known_at: Use only the events that had been loaded by this time, which reproduces an earlier matrix. A time
            with no zone is in the store's time zone.

    Attributes:
        subjects_: A DataFrame of the fitted items and categories, with the columns `kind`, `event_type` and `name`.
            Each has `len(features)` consecutive matrix columns.
        parameters_: The `decay`, `period_days` and `history_days` that `fit` resolved, and that `transform` uses.
        views_: The fitted columns of `views`. `transform` refuses a column whose definition has changed since.
    """

    def __init__(
        self,
        db: str | os.PathLike[str] | None = None,
        *,
        features: Sequence[str] = tuple(FEATURES),
        views: Sequence[str] = (),
        event_types: Sequence[str] | None = None,
        categories: bool = True,
        min_rows: int = 1,
        decay: float | None = None,
        period_days: int | None = None,
        history_days: int | None = None,
        known_at: datetime | str | None = None,
    ) -> None:
        self.db = db
        self.features = features
        self.views = views
        self.event_types = event_types
        self.categories = categories
        self.min_rows = min_rows
        self.decay = decay
        self.period_days = period_days
        self.history_days = history_days
        self.known_at = known_at

    def __setstate__(self, state: dict[str, Any]) -> None:
        defaults: dict[str, Any] = {"known_at": None, "views": ()}  # Pipelines pickled with 0.1.0 lack these.
        if "subjects_" in state:
            defaults["views_"] = []
        super().__setstate__(defaults | state)

    def fit(self, X: Any, y: Any = None) -> Self:
        """Select the output columns, and resolve the feature parameters.

        Args:
            X: A pandas, Polars or Arrow table with the columns `user_id` and `day`, or with exactly two columns in
                that order, or a sequence of (user_id, day) pairs. A day is a date, a datetime or an ISO 8601 string.
            y: Ignored.
        """
        self.fit_transform(X)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> sparse.csr_matrix:
        """Fit and transform, with one read of the store.

        Args:
            X: (user, day) rows, as for `fit`.
            y: Ignored.

        Returns:
            A matrix of shape (len(X), len(get_feature_names_out())).
        """
        if not (len(self.features) or len(self.views)) or any(feature not in FEATURES for feature in self.features):
            raise TbstoreError(
                f"features must be a list from {', '.join(FEATURES)}, and non-empty unless views is set; "
                f"got {self.features!r}."
            )
        with Database(self.db).open_snapshot() as snapshot:
            view_names = [self.views] if isinstance(self.views, str) else list(self.views)
            views = select_views(snapshot, view_names) if view_names else []
            return self._read_matrix(snapshot, X, views, is_fitting=True)

    def transform(self, X: Any) -> sparse.csr_matrix:
        """Read the features of `X`. Items and categories that `fit` did not select are ignored.

        Args:
            X: (user, day) rows, as for `fit`.

        Returns:
            A matrix of shape (len(X), len(get_feature_names_out())).
        """
        check_is_fitted(self)
        with Database(self.db).open_snapshot() as snapshot:
            fingerprints = {fitted.name: fitted.fingerprints for fitted in self.views_}
            views = require_unchanged_views(snapshot, fingerprints) if fingerprints else []
            return self._read_matrix(snapshot, X, views, is_fitting=False)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the names of the matrix columns, such as `purchase:85123A:intensity`.

        Args:
            input_features: Ignored.
        """
        check_is_fitted(self)
        prefixes = (
            f"{event_type}:category={name}" if kind == "category" else f"{event_type}:{name}"
            for kind, event_type, name in self.subjects_.values
        )
        names = [f"{prefix}:{feature}" for prefix in prefixes for feature in self.features]
        return np.array(names + [name for fitted in self.views_ for name in fitted.list_column_names()], object)

    def _parse_known_at(self, store_zone: str) -> datetime | None:
        if not self.known_at:
            return None
        known_at = parse_times(pd.Series([self.known_at], name="known_at"), store_zone)[0]
        if known_at is pd.NaT:
            raise TbstoreError(f"known_at must be a time or None; got {self.known_at!r}.")
        return known_at

    def _read_matrix(self, snapshot: Snapshot, X: Any, views: list[View], *, is_fitting: bool) -> sparse.csr_matrix:
        frame = _parse_input(X, [key for view in views for key in view.keys])
        query = "SELECT timezone, decay, period_days, history_days FROM tb.settings"
        [settings] = snapshot.fetch_table(query).to_pylist()
        store_zone = settings.pop("timezone")
        if is_fitting:
            overrides = {name: getattr(self, name) for name in settings if getattr(self, name) is not None}
            self.parameters_ = Parameters(**(settings | overrides))
            self.subjects_ = pd.DataFrame(columns=["kind", "event_type", "name"])
            self.views_: list[FittedView] = []
        times = parse_times(frame["day"], store_zone)
        days = convert_to_days(times, store_zone)
        request = _Request(frame, days, self._parse_known_at(store_zone))

        blocks = [self._read_subject_block(snapshot, request, is_fitting=is_fitting)] if len(self.features) else []
        for view_index, view in enumerate(views):
            columns = list(view.fingerprints if is_fitting else self.views_[view_index].fingerprints)
            as_of = times.dt.tz_localize(None).to_numpy("datetime64[us]") if view.is_realtime else days
            table = read_frame_rows(snapshot, view, columns, frame, as_of, request.known_at)
            if is_fitting:
                self.views_.append(FittedView.from_table(view, table, self.min_rows))
            blocks += self.views_[view_index].build_blocks(view, table, days)
        return sparse.hstack(blocks, "csr") if views else blocks[0]

    def _read_subject_block(self, snapshot: Snapshot, request: _Request, *, is_fitting: bool) -> sparse.csr_matrix:
        """Return the columns of the items and categories."""
        entries, entry_counts = self._read_entries(snapshot, request)
        if is_fitting:
            row_counts = np.bincount(entries.columns, minlength=len(entries.subjects))  # (n_subjects,)
            is_selected = row_counts >= max(1, self.min_rows)
            if self.event_types is not None:
                is_selected &= entries.subjects["event_type"].isin(list(self.event_types)).to_numpy()
            self.subjects_ = entries.subjects[is_selected].reset_index(drop=True)
            fitted_indices = np.where(is_selected, is_selected.cumsum() - 1, -1)
        else:
            fitted_subjects = pd.MultiIndex.from_frame(self.subjects_)
            fitted_indices = fitted_subjects.get_indexer(pd.MultiIndex.from_frame(entries.subjects))
        return self._build_matrix(entries, entry_counts, fitted_indices)

    def _read_entries(self, snapshot: Snapshot, request: _Request) -> tuple[FeatureEntries, np.ndarray]:
        """Return the entries of the known users' rows, and the entry count of every row, shape (len(X),)."""
        frame, days, known_at = request
        id_codes, distinct_ids = pd.factorize(frame["user_id"])
        normalized_ids = [normalize_id(user_id) for user_id in distinct_ids.tolist()]
        users, user_index_by_code = Users.find_by_ids(snapshot, normalized_ids, known_at)
        user_indices = user_index_by_code[id_codes]  # (len(X),)
        is_known = user_indices >= 0
        rows = UserDays(user_indices, days.astype(np.int64))[is_known]
        pairs = Pairs.from_snapshot(snapshot, users)
        entries = read_entries(
            snapshot, users, pairs, rows, self.features, self.parameters_, categories=self.categories, known_at=known_at
        )
        entry_counts = np.zeros(len(frame), np.int64)
        entry_counts[is_known] = np.diff(entries.row_offsets)
        return entries, entry_counts

    def _build_matrix(
        self, entries: FeatureEntries, entry_counts: np.ndarray, fitted_indices: np.ndarray
    ) -> sparse.csr_matrix:
        """Expand each entry to one value per feature.

        `fitted_indices` has shape (n_subjects,): the index in `subjects_` of each of `entries.subjects`, or -1.
        """
        feature_count = len(self.features)
        entry_count = len(entries.columns)
        shape = (len(entry_counts), len(self.subjects_) * feature_count)
        index_dtype = sparse.get_index_dtype(maxval=max(entry_count * feature_count, *shape))

        # A subject that was not fitted writes zeros to the first columns, and `eliminate_zeros` removes them.
        first_columns = fitted_indices[:, None].clip(0) * feature_count
        columns_by_subject = (first_columns + np.arange(feature_count)).astype(index_dtype)  # (n_subjects, n_features)
        placeholder = np.zeros(entries.signature_indices.max(initial=-1) + 1)
        feature_values = [entries.values_by_signature.get(feature, placeholder) for feature in self.features]
        values_by_signature = np.column_stack(feature_values).astype(float)  # (n_signatures, n_features)
        values = np.empty((entry_count, feature_count))
        columns = np.empty((entry_count, feature_count), index_dtype)

        def fill_batch(start: int) -> None:
            batch = slice(start, start + ENTRY_BATCH_SIZE)
            subjects = entries.columns[batch]
            # With the default mode, `take` writes to a temporary buffer first.
            columns_by_subject.take(subjects, axis=0, out=columns[batch], mode="clip")
            values_by_signature.take(entries.signature_indices[batch], axis=0, out=values[batch], mode="clip")
            for feature_index, feature in enumerate(self.features):
                if feature in entries.values_by_entry:
                    values[batch, feature_index] = entries.values_by_entry[feature][batch]
            values[batch][np.flatnonzero(fitted_indices[subjects] < 0)] = 0

        with ThreadPoolExecutor(THREAD_COUNT) as executor:
            list(executor.map(fill_batch, range(0, entry_count, ENTRY_BATCH_SIZE)))
        row_offsets = (np.append(0, entry_counts.cumsum()) * feature_count).astype(index_dtype)
        matrix = sparse.csr_matrix((values.ravel(), columns.ravel(), row_offsets), shape)
        matrix.eliminate_zeros()
        return matrix
