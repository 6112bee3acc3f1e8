"""The model inputs that come from declared views and user attributes, as of each row's day or moment.

A number is one input, with 0 for null, and a second input marks the nulls. A text or a list has an indicator for each
frequent value.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from tbstore.db.declared_views import resolve_stored_view
from tbstore.db.queries.features.definitions import read_current_views
from tbstore.db.snapshot import Snapshot, format_array_literal
from tbstore.errors import TbstoreError
from tbstore.features.encoding import (
    Fingerprints,
    encode_indicators,
    encode_numbers,
    is_numeric,
    require_unchanged_views,
    select_views,
)
from tbstore.features.offline.bulk import read_view_rows
from tbstore.features.pairs import Pairs
from tbstore.features.users import UserDays, Users
from tbstore.features.views.definition import View
from tbstore.targeting.campaigns.definition import Campaign
from tbstore.targeting.datasets.input_ids import DECLARED_HAS, DECLARED_IS_NULL, DECLARED_VALUE, ViewInput
from tbstore.targeting.datasets.moments import compute_midnights
from tbstore.targeting.datasets.timelines import MAX_AMOUNT
from tbstore.utils.days import EPOCH
from tbstore.utils.progress import log

# A stored model names these values, so none may identify a user.
MIN_USERS_PER_VALUE = 20
MAX_VALUES_PER_COLUMN = 20
# The trees are fitted to a dense matrix of up to about 300,000 rows.
MAX_INPUT_COUNT = 200
SUPPORTED_KEYS = {"user_id", "item", "category"}


class Population(NamedTuple):
    """The rows and campaigns whose inputs are read."""

    users: Users
    pairs: Pairs
    rows: UserDays
    campaigns: Sequence[Campaign]
    rows_by_campaign: Sequence[np.ndarray]  # The ascending row indices that each campaign needs.
    times: np.ndarray | None = None  # (n_rows,) datetime64[us] in UTC, for real-time views. Default: each midnight.


@dataclass(frozen=True)
class _Request:
    """The distinct keys and days at which a view is read. Each is a subject, which is an item or a category, at a slot.

    A slot is a row, or a distinct day if the view has no user and is read by day.
    """

    subject_indices: np.ndarray  # (n_campaigns,) -1 if the view does not apply to the campaign
    row_slots: np.ndarray  # (n_rows,)
    codes: np.ndarray  # (n_requests,) ascending: subject index * n_rows + slot

    def find_indices(self, campaign_index: int, rows: np.ndarray) -> np.ndarray:
        """Return the request index of each of `rows`, or n_requests if it has none."""
        codes = self.subject_indices[campaign_index] * len(self.row_slots) + self.row_slots[rows]
        if not len(self.codes):
            return np.zeros(len(rows), np.intp)
        indices = self.codes.searchsorted(codes)
        return np.where(self.codes.take(indices, mode="clip") == codes, indices, len(self.codes))


class _ViewRows(NamedTuple):
    """Each array has shape (n_requests + 1,). The last row is null, and stands for every key that the view lacks."""

    view: View
    request: _Request
    table: pa.Table
    user_indices: np.ndarray
    days: np.ndarray


class ViewInputTable:
    """The encoded inputs of some views, in NumPy arrays only, so that forked processes can read them."""

    def __init__(self) -> None:
        self.fingerprints: Fingerprints = {}
        self.user_independent_ids: set[str] = set()
        self._requests: dict[str, _Request] = {}
        self._values: dict[str, dict[str, np.ndarray]] = {}  # By view and input id, with NaN for null.

    def add_inputs(self, rows: _ViewRows, inputs: Iterable[ViewInput]) -> None:
        view = rows.view
        self.fingerprints[view.name] = dict(view.fingerprints)
        self._requests[view.name] = rows.request
        self._values[view.name] = encode_inputs(view, rows.table, rows.days, inputs)
        if "user_id" not in view.keys:
            self.user_independent_ids.update(self._values[view.name])

    def list_input_ids(self) -> list[str]:
        return [input_id for values in self._values.values() for input_id in values]

    def build_columns(self, campaign_index: int, rows: np.ndarray, null_value: float = 0) -> dict[str, np.ndarray]:
        """Return an array of shape (n_rows,) for each input id."""
        columns = {}
        for view_name, values_by_id in self._values.items():
            indices = self._requests[view_name].find_indices(campaign_index, rows)
            for input_id, values in values_by_id.items():
                columns[input_id] = np.nan_to_num(values.take(indices), copy=False, nan=null_value)
        return columns

    def select_fingerprints(self, input_ids: Iterable[str]) -> Fingerprints:
        """Return the fingerprints of the columns that `input_ids` read."""
        fingerprints: Fingerprints = defaultdict(dict)
        for item in filter(None, map(ViewInput.from_id, input_ids)):
            fingerprints[item.view][item.column] = self.fingerprints[item.view][item.column]
        return dict(fingerprints)


def find_subject(view: View, campaign: Campaign, get_category: Callable[[str], str | None]) -> str | None:
    """Return the item or category at which `campaign` reads `view`: "" if it has no such key, or None if it cannot."""
    item = campaign.items[0] if len(campaign.items) == 1 else None
    if "item" in view.keys:
        return item
    if "category" in view.keys:
        category = campaign.category or (get_category(item) if item else None)
        return None if pd.isna(category) else category
    return ""


def _find_active_users(snapshot: Snapshot, population: Population, subject_pairs: list[np.ndarray]) -> list[np.ndarray]:
    """Return the indices of the users who have ever had any of each subject's pairs. No other user has a row."""
    users, pairs = population.users, population.pairs
    pair_keys = pairs.table["pair_key"].to_numpy()[np.unique(np.concatenate(subject_pairs))]
    activity = snapshot.fetch_table(
        f"SELECT user_key, pair_key FROM tb.activity WHERE {users.build_predicate(np.unique(population.rows.users))} "
        f"AND pair_key = ANY({format_array_literal(pair_keys, 'integer')})"
    )
    user_indices = users.get_indices(activity["user_key"].to_numpy())
    pair_indices = pairs.get_indices(activity["pair_key"].to_numpy())
    return [user_indices[np.isin(pair_indices, indices, kind="table")] for indices in subject_pairs]


def _find_first_readable_day(snapshot: Snapshot, view: View) -> float:
    """Return the first day number as of which retention has kept all of the view's windows."""
    kept_from = snapshot.fetch_table(f"SELECT kept_from - date '{EPOCH}' FROM tb.settings")[0][0].as_py()
    if kept_from is not None:
        for stored in read_current_views(snapshot):
            if stored.name == view.name:
                return kept_from + resolve_stored_view(stored).lookback_days
    return -np.inf


def _read_view(snapshot: Snapshot, view: View, columns: Sequence[str], population: Population) -> _ViewRows:
    users, pairs, rows, campaigns, rows_by_campaign, times = population
    get_category = pairs.catalogue["category"].get
    subject_indices, subjects = pd.factorize(np.array([find_subject(view, c, get_category) for c in campaigns], object))
    row_slots = np.arange(len(rows))
    if "user_id" not in view.keys and (times is None or not view.is_realtime):
        _, first_rows, day_indices = np.unique(rows.days, return_index=True, return_inverse=True)
        row_slots = first_rows[day_indices]
    active_users = None
    if len(view.keys) > 1 and len(subjects):
        is_by_item = "item" in view.keys
        subject_pairs = [pairs.select_indices([s]) if is_by_item else pairs.select_indices((), s) for s in subjects]
        active_users = _find_active_users(snapshot, population, subject_pairs)

    is_readable = rows.days >= _find_first_readable_day(snapshot, view)  # (n_rows,)
    codes_by_subject = [np.empty(0, np.int64)]
    for subject_index in range(len(subjects)):
        is_requested = np.zeros(len(rows), bool)
        for campaign_index in np.flatnonzero(subject_indices == subject_index).tolist():
            is_requested[row_slots[rows_by_campaign[campaign_index]]] = True
        if active_users is not None:
            is_requested &= np.isin(rows.users, active_users[subject_index], kind="table")
        codes_by_subject.append(subject_index * len(rows) + np.flatnonzero(is_requested & is_readable))
    codes = np.concatenate(codes_by_subject)

    request_subjects, request_rows = np.divmod(codes, len(rows))
    requests = rows[request_rows]
    key_columns = [users.ids[requests.users] if key == "user_id" else subjects[request_subjects] for key in view.keys]
    if not view.is_realtime:
        as_of = requests.days.astype("datetime64[D]")
    elif times is None:
        as_of = compute_midnights(snapshot, requests.days).astype("datetime64[s]")
    else:
        as_of = times[request_rows]
    table = read_view_rows(snapshot, view, columns, [column.tolist() for column in key_columns], as_of)
    null_row = table.take(pa.nulls(1, pa.int64()))
    request = _Request(subject_indices, row_slots, codes)
    table = pa.concat_tables([table, null_row])
    return _ViewRows(view, request, table, np.append(requests.users, -1), np.append(requests.days, 0))


def encode_inputs(view: View, table: pa.Table, days: np.ndarray, inputs: Iterable[ViewInput]) -> dict[str, np.ndarray]:
    """Return an array of shape (n_rows,) for each input id, with NaN for null. `table` has the columns of `view`."""
    inputs_by_column = defaultdict(list)
    for item in inputs:
        inputs_by_column[item.column].append(item)
    values_by_id = {}
    for column, column_inputs in inputs_by_column.items():
        if is_numeric(view, column):
            numbers = encode_numbers(view, column, table, days)
            for item in column_inputs:
                is_indicator = item.encoding == DECLARED_IS_NULL
                values = np.isnan(numbers) if is_indicator else numbers.clip(-MAX_AMOUNT, MAX_AMOUNT).astype(np.float32)
                values_by_id[item.input_id] = values
            continue
        indicators = encode_indicators(table[column])
        indices_by_value = {value: index for index, value in enumerate(indicators.values)}
        for item in column_inputs:
            values = np.zeros(len(table), bool)
            values[indicators.rows[indicators.value_indices == indices_by_value.get(item.value or "", -1)]] = True
            values_by_id[item.input_id] = values
    return values_by_id


def _list_frequent_values(rows: _ViewRows, column: str) -> list[str]:
    """Return the values of `column` that the most users have."""
    indicators = encode_indicators(rows.table[column])
    entries = pd.DataFrame({"value": indicators.value_indices, "user": rows.user_indices[indicators.rows]})
    user_counts = np.bincount(entries.drop_duplicates()["value"])  # (n_values,)
    indices = np.flatnonzero(user_counts >= MIN_USERS_PER_VALUE)
    ranking = sorted((-user_counts[index], indicators.values[index]) for index in indices)
    return [value for _, value in ranking[:MAX_VALUES_PER_COLUMN]]


def _select_inputs(rows: _ViewRows) -> list[ViewInput]:
    """Return the inputs of the columns that have values. The nulls that several columns share are marked once."""
    view = rows.view
    inputs = []
    null_masks = set()
    if view.keys == ("user_id",):  # Otherwise the last row, which is null, stands for keys that were not requested.
        null_masks.add(np.append(np.zeros(len(rows.table) - 1, bool), True).tobytes())
    for column in view.fingerprints:
        if is_numeric(view, column):
            is_null = np.isnan(encode_numbers(view, column, rows.table, rows.days))
            if is_null.all():
                continue
            inputs.append(ViewInput(DECLARED_VALUE, view.name, column))
            if is_null.tobytes() not in null_masks:
                null_masks.add(is_null.tobytes())
                inputs.append(ViewInput(DECLARED_IS_NULL, view.name, column))
        elif "user_id" in view.keys:  # An item's text, such as its last order id, can come from a single user.
            inputs += [ViewInput(DECLARED_HAS, view.name, column, v) for v in _list_frequent_values(rows, column)]
    return inputs


def select_training_views(snapshot: Snapshot, names: Sequence[str] | None) -> list[View]:
    """Return the views `names`, or with None all whose keys a campaign can supply, except the real-time ones."""
    views = [view for view in select_views(snapshot, names) if names or not view.is_realtime]
    for view in views:
        if names and not set(view.keys) <= SUPPORTED_KEYS:
            raise TbstoreError(f"views: {view.name} has the key {view.keys[-1]}, for which a campaign has no value.")
    return [view for view in views if set(view.keys) <= SUPPORTED_KEYS]


def _truncate_inputs(inputs: list[ViewInput]) -> list[ViewInput]:
    if len(inputs) <= MAX_INPUT_COUNT:
        return inputs
    log.warning(
        "The views give %s inputs, of which the models use %s: numbers first, then text. Select views with --views.",
        len(inputs),
        MAX_INPUT_COUNT,
    )
    return sorted(inputs, key=lambda item: item.encoding == DECLARED_HAS)[:MAX_INPUT_COUNT]


def fit_view_inputs(
    snapshot: Snapshot, names: Sequence[str], population: Population, campaigns: Sequence[Campaign]
) -> ViewInputTable:
    """Select and read the inputs of those of the views `names` that apply to any of `campaigns`."""
    get_category = population.pairs.catalogue["category"].get
    rows_by_view = {}
    inputs = []
    for view in select_views(snapshot, names):
        if any(find_subject(view, campaign, get_category) is not None for campaign in campaigns):
            rows_by_view[view.name] = _read_view(snapshot, view, list(view.fingerprints), population)
            view_inputs = _select_inputs(rows_by_view[view.name])
            if not view_inputs:
                log.warning("The models do not use %s: it has no number or frequent value at the cut-offs.", view.name)
            inputs += view_inputs
    inputs = _truncate_inputs(inputs)
    table = ViewInputTable()
    for name in dict.fromkeys(item.view for item in inputs):
        table.add_inputs(rows_by_view[name], [item for item in inputs if item.view == name])
    return table


def read_view_inputs(
    snapshot: Snapshot, fingerprints: Fingerprints, input_ids: Collection[str], population: Population
) -> ViewInputTable:
    """Read those of `input_ids` that come from views. Raise if a column no longer has its entry in `fingerprints`."""
    inputs = list(filter(None, map(ViewInput.from_id, input_ids)))
    table = ViewInputTable()
    for view in require_unchanged_views(snapshot, fingerprints):
        rows = _read_view(snapshot, view, list(fingerprints[view.name]), population)
        table.add_inputs(rows, [item for item in inputs if item.view == view.name])
    return table
