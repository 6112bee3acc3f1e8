"""Offline rows of the views that have all of a user's items or categories, computed in bulk like a feature matrix."""

import numpy as np
import pandas as pd
import pyarrow as pa

from tbstore.db.snapshot import Snapshot
from tbstore.features.formulas import Parameters
from tbstore.features.matrix import read_entries
from tbstore.features.names import FEATURES
from tbstore.features.pairs import Pairs
from tbstore.features.users import UserDays, Users
from tbstore.features.views.definition import ROW_NUMBER, ArraySubject


def compute_array_rows(snapshot: Snapshot, subject: ArraySubject, request: pd.DataFrame) -> pa.Table:
    """Return what the view's offline SQL does: all fields and ROW_NUMBER, for each row of `request` that has values."""
    [settings] = snapshot.fetch_table("SELECT decay, period_days, history_days FROM tb.settings").to_pylist()
    users, user_indices = Users.find_by_ids(
        snapshot, request["user_id"].tolist()
    )  # (n_rows,), negative for an unknown user
    days = request["day"].to_numpy(object)  # (n_rows,), as YYYY-MM-DD
    known_rows = np.flatnonzero(user_indices >= 0)  # (n_known_rows,), indices into request
    user_days = UserDays(user_indices, days.astype("datetime64[D]").astype(np.int64))[known_rows]
    pairs = Pairs.from_snapshot(snapshot, users)
    entries = read_entries(
        snapshot, users, pairs, user_days, list(FEATURES), Parameters(**settings), categories=subject == "category"
    )

    entry_rows = known_rows.repeat(np.diff(entries.row_offsets))  # (n_entries,), indices into request
    is_subject_column = (entries.subjects["kind"] == subject).to_numpy()  # (n_columns,)
    selected = np.flatnonzero(is_subject_column[entries.columns])  # (n_selected,), indices into entries
    # By row, then by descending intensity. The sort is stable, so ties stay in order of their names.
    selected = selected[np.lexsort((-entries.get_values("intensity")[selected], entry_rows[selected]))]
    result_rows, starts = np.unique(entry_rows[selected], return_index=True)  # Both (n_result_rows,)
    offsets = np.append(starts, len(selected))  # (n_result_rows + 1,), indices into selected

    elements = {feature: entries.get_values(feature, dtype)[selected] for feature, dtype in FEATURES.items()}
    for field, subject_column in [("event_type", "event_type"), (subject, "name")]:
        names = entries.subjects[subject_column].array.take(entries.columns[selected])
        elements[field] = pa.array(names, pa.string())
    arrays = {field: pa.ListArray.from_arrays(offsets, values) for field, values in elements.items()}
    return pa.table(arrays | {"as_of": pa.array(days[result_rows], pa.string()), ROW_NUMBER: result_rows + 1})
