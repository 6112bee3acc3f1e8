"""A selected audience, and its export to a file or a DataFrame."""

from __future__ import annotations

import csv
import os
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING

from tbstore.db.results import QueryResult, build_series
from tbstore.errors import TbstoreError
from tbstore.targeting.formatting import format_repr
from tbstore.utils.progress import format_count
from tbstore.utils.spreadsheet import escape_csv_formula

if TYPE_CHECKING:
    import pandas as pd

# Values of other types, such as UUID, are exported to Parquet as text.
PARQUET_VALUE_TYPES = (str, int, float, bytes, date, Decimal, type(None))


@dataclass(frozen=True, repr=False)
class Audience:
    """The users to target for a campaign. `len(audience)` counts them, and `print(audience)` gives a summary.

    The holdout is saved in tb.audience_members, but is not part of the rows or of the expected totals.

    Attributes:
        audience_id: The id in tb.audiences, which `Store.lift` takes.
        campaign: The campaign's name.
        as_of: The published day of the scores.
        model_version: The version of the model that computed the scores.
        auc: That model's ROC AUC on its test examples, or None if it could not be tested.
        needs_exposure: Whether the campaign has an exposure type, so that a score assumes that the user is exposed.
        holdout_users: The number of users in the control group.
        expected_conversions: The sum of the targeted users' scores.
        expected_value: The sum of the targeted users' expected values.
        rows: The `columns` and `values` of the targeted users, by rank: user_id, score, expected_value if ranked by
            value, and the other columns of the `users` query.
        column_types: The Postgres type name of each column.
        timezone: The store's time zone, in which `to_frame` returns timestamptz columns.
    """

    audience_id: int
    campaign: str
    as_of: date
    model_version: int
    auc: float | None
    needs_exposure: bool
    holdout_users: int
    expected_conversions: float
    expected_value: float
    rows: QueryResult
    column_types: tuple[str, ...]
    timezone: str

    @property
    def user_count(self) -> int:
        """The number of targeted users."""
        return len(self.rows.values)

    def __len__(self) -> int:
        return self.user_count

    def __repr__(self) -> str:
        return format_repr(
            self, "audience_id", "campaign", "as_of", "user_count", "holdout_users", "expected_conversions"
        )

    def __str__(self) -> str:
        summary = (
            f"Audience {self.audience_id}: {format_count(len(self), 'user')} for {self.campaign} as of {self.as_of}, "
            f"with {self.expected_conversions:,.1f} expected conversions"
        )
        if self.expected_value:
            summary += f" worth {self.expected_value:,.0f}"
        if self.needs_exposure:
            summary += " if each is shown the campaign"
        if self.holdout_users:
            summary += f". {self.holdout_users:,} more are held out"
        test_result = "not tested" if self.auc is None else f"AUC {self.auc:.3f} on examples that it had not seen"
        return f"{summary}.\nModel version {self.model_version}: {test_result}."

    def to_frame(self) -> pd.DataFrame:
        """Return the rows as a DataFrame, with the dtypes of `Store.sql`."""
        import pandas as pd

        columns = {}
        for index, (name, type_name) in enumerate(zip(self.rows.columns, self.column_types, strict=True)):
            columns[name] = build_series([row[index] for row in self.rows.values], type_name, self.timezone)
        return pd.DataFrame(columns)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the rows to a file.

        Args:
            path: It must end in .csv or .parquet. In CSV, text that a spreadsheet would evaluate as a formula is
                prefixed with an apostrophe.
        """
        if parse_export_format(path) == "csv":
            _write_csv(self.rows, Path(path))
        else:
            _write_parquet(self.rows, Path(path))


def parse_export_format(path: str | os.PathLike[str]) -> str:
    suffix = Path(path).suffix.lower()
    if suffix not in (".csv", ".parquet"):
        raise TbstoreError(f"{path} must end in .csv or .parquet.")
    return suffix.removeprefix(".")


def _write_csv(rows: QueryResult, path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        for row in [rows.columns, *rows.values]:
            writer.writerow(escape_csv_formula(cell) if isinstance(cell, str) else cell for cell in row)


def _write_parquet(rows: QueryResult, path: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    arrow_types = {"user_id": pa.string(), "score": pa.float64()}  # They cannot be inferred from an empty audience.
    columns = {}
    for index, name in enumerate(rows.columns):
        cells = (row[index] for row in rows.values)
        values = [cell if isinstance(cell, PARQUET_VALUE_TYPES) else str(cell) for cell in cells]
        columns[name] = pa.array(values, arrow_types.get(name))
    pq.write_table(pa.table(columns), path)
