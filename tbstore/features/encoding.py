"""Encodes the columns of declared views and of user attributes as numbers, for `FeatureMatrix` and for the models."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tbstore.db.snapshot import Snapshot
from tbstore.errors import TbstoreError
from tbstore.features.views.attributes import ATTRIBUTE_VIEW_NAME
from tbstore.features.views.catalogue import read_declared_views
from tbstore.features.views.definition import View
from tbstore.utils.validation import suggest_choice

# The fingerprint of each column, by view and then by column.
Fingerprints = dict[str, dict[str, str]]


class Indicators(NamedTuple):
    """The nonzero entries of a one-hot or multi-hot matrix."""

    rows: np.ndarray  # (n_entries,) ascending
    value_indices: np.ndarray  # (n_entries,) indices into `values`
    values: list[str]


def select_views(snapshot: Snapshot, names: Sequence[str] | None) -> list[View]:
    """Return the views in `names`, or with None all."""
    views = read_declared_views(snapshot)
    if names is None:
        return list(views.values())
    for name in names:
        if name not in views:
            raise TbstoreError(f"views: there is no declared view {name!r}. {suggest_choice(name, views, 'views')}")
    return [views[name] for name in dict.fromkeys(names)]


def require_unchanged_views(snapshot: Snapshot, fingerprints: Mapping[str, Mapping[str, str]]) -> list[View]:
    """Return the views of `fingerprints`, or raise if one of their columns now has another definition."""
    views = read_declared_views(snapshot)
    changed_columns = [
        f"{view_name}:{column}"
        for view_name, columns in fingerprints.items()
        for column, fingerprint in columns.items()
        if view_name not in views or views[view_name].fingerprints.get(column) != fingerprint
    ]
    if changed_columns:
        raise TbstoreError(
            f"These features were changed or dropped after the fit: {', '.join(changed_columns)}. "
            "Fit the model again, or restore their definitions."
        )
    return [views[view_name] for view_name in fingerprints]


def _is_date(view: View, column: str) -> bool:
    """Dates are served as text. An attribute's fingerprint is its type."""
    return view.name == ATTRIBUTE_VIEW_NAME and view.fingerprints[column] == "date"


def is_numeric(view: View, column: str) -> bool:
    """Return whether `column` is for `encode_numbers`. Any other is for `encode_indicators`."""
    return view.fields[column] in (int, float, bool) or _is_date(view, column)


def encode_numbers(view: View, column: str, table: pa.Table, days: np.ndarray) -> np.ndarray:
    """Return float64 values of shape (n_rows,), with NaN for null. A date becomes its age as of the numbers `days`."""
    values = table[column]
    if _is_date(view, column):
        return days - values.cast(pa.date32()).cast(pa.int32()).cast(pa.float64()).to_numpy()
    return values.cast(pa.float64(), safe=False).to_numpy()


def encode_indicators(values: pa.ChunkedArray) -> Indicators:
    """Return an entry for each text that is not null, or for each element of each list."""
    elements = values.combine_chunks()
    rows = np.arange(len(elements))
    if pa.types.is_list(elements.type):
        rows = rows.repeat(pc.list_value_length(elements).fill_null(0).to_numpy())
        elements = elements.flatten()
    is_valid = elements.is_valid()
    encoded = elements.filter(is_valid).cast(pa.string()).dictionary_encode()
    valid_rows = rows[is_valid.to_numpy(zero_copy_only=False)]
    return Indicators(valid_rows, encoded.indices.to_numpy(), encoded.dictionary.to_pylist())


def format_column_name(view_name: str, column: str, value: str | None = None) -> str:
    """Return the name of a numeric column, or with `value` that of an indicator."""
    return f"{view_name}:{column}" if value is None else f"{view_name}:{column}={value}"
