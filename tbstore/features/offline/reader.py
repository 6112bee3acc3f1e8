"""Point-in-time reads of a view. The values are computed from the stored activity, so no daily snapshots are kept."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa

from tbstore.db.citus import is_distributed
from tbstore.db.connection import Connection
from tbstore.db.snapshot import Snapshot
from tbstore.db.sql_files import make_call_formatter
from tbstore.errors import TbstoreError
from tbstore.features.offline.array_views import compute_array_rows
from tbstore.features.offline.bulk import ViewRequest, fetch_view_rows
from tbstore.features.offline.requests import convert_to_list, read_in_batches
from tbstore.features.times import convert_to_days
from tbstore.features.views.definition import View
from tbstore.utils.days import parse_zone

SELECT_READABLE_DAYS = """
SELECT timezone, coalesce(published_day, tb.complete_through() + 1) AS latest, kept_from + history_days AS earliest
FROM tb.settings
"""
SELECT_PUBLICATIONS = "SELECT refreshed_at, as_of FROM tb.publications ORDER BY 1"
SELECT_LOADED_DAYS = "SELECT timezone, (SELECT min(first_day) + 1 FROM tb.loads), published_day FROM tb.settings"
SELECT_REALTIME_DAYS = """
SELECT
    timezone,
    coalesce(least((SELECT min(first_day) FROM tb.loads), (SELECT min(day) FROM tb.pending_events)), current_date) + 1,
    (now() AT TIME ZONE timezone)::date
FROM tb.settings
"""


@dataclass(frozen=True)
class OfflineRead:
    """A point-in-time read of some `fields` of a `view`."""

    view: View
    fields: Sequence[str]
    uses_known_at: bool = False  # Whether each row ignores what was loaded after its time.

    def build_request(self, snapshot: Snapshot, key_columns: Sequence[pd.Series], times: pd.Series) -> ViewRequest:
        """Return the request for the UTC `times`."""
        moments = times.dt.tz_localize(None).to_numpy("datetime64[us]")  # (n_rows,)
        return ViewRequest(
            self.view.normalize_keys([convert_to_list(column) for column in key_columns]),
            moments if self.view.is_realtime else resolve_as_of_days(snapshot, times, self),
            moments if self.uses_known_at else None,
        )

    def fetch_rows(self, snapshot: Snapshot, request: ViewRequest, schema: pa.Schema) -> pa.Table:
        """Return a table of `schema` with one row for each row of `request`, null where there are no values."""
        subject = self.view.offline.array_subject
        if subject is None or self.uses_known_at:
            return fetch_view_rows(snapshot, self.view, schema.names, request).cast(schema)
        self.view.check_fields(self.fields)
        rows = pd.DataFrame({"user_id": request.key_columns[0], "day": request.times.astype(str).tolist()})
        return read_in_batches(rows, schema, partial(compute_array_rows, snapshot, subject))


def resolve_as_of_days(snapshot: Snapshot, times: pd.Series, read: OfflineRead) -> np.ndarray:
    """Return the day, shape (n_rows,), as of which `read` computes the features for each of the UTC `times`.

    It is the time's day in the store's zone, capped at the day that is, or with known_at was, served online.
    """
    [settings] = snapshot.fetch_table(SELECT_READABLE_DAYS).to_pylist()
    days = convert_to_days(times, settings["timezone"])  # (n_rows,)
    earliest_day = settings["earliest"]
    if read.view.offline.needs_history_window and earliest_day and (days < np.datetime64(earliest_day)).any():
        raise TbstoreError(
            f"The history of {days.min()} has been pruned. The earliest day with features is {earliest_day}."
        )
    if not read.view.offline.needs_complete_days:
        return days
    latest_day = np.datetime64(settings["latest"] or date.min, "D")
    if not read.uses_known_at:
        return np.minimum(days, latest_day)

    refreshed_at, as_of = snapshot.fetch_table(SELECT_PUBLICATIONS).columns
    # Index 0 is for a time before the first recorded refresh, which is capped at the current published day.
    published_days = np.append(latest_day, as_of.to_numpy())  # (n_refreshes + 1,)
    refresh_counts = refreshed_at.to_numpy().searchsorted(times.dt.tz_localize(None).to_numpy(), "right")  # (n_rows,)
    return np.minimum(days, published_days[refresh_counts])


def list_readable_days(
    connection: Connection, view: View, start: datetime | None, end: datetime, default_span: timedelta
) -> pd.DatetimeIndex:
    """Return the days from `start` to `end` that can have features. Without `start`, go back by `default_span`."""
    query = SELECT_REALTIME_DAYS if view.is_realtime else SELECT_LOADED_DAYS
    [(zone_name, first_loaded_day, latest_day)] = connection.execute(query).fetchall()
    if latest_day is None:
        raise TbstoreError("No day is published yet. Run `tbstore refresh` first.")
    zone = parse_zone(zone_name)
    last_day = min(latest_day, end.astimezone(zone).date())
    first_day = start.astimezone(zone).date() if start else last_day - default_span
    return pd.date_range(max(first_loaded_day, first_day), last_day)


def fetch_realtime_keys(connection: Connection, view: View, time: datetime) -> pd.DataFrame:
    """Return the keys for which the real-time `view` has values at `time`."""
    rows = connection.execute(f"SELECT {view.key_list} FROM {view.offline.key_function}(%s)", [time]).fetchall()
    return pd.DataFrame(rows, columns=list(view.keys))


def fetch_active_keys(connection: Connection, view: View, day: date) -> pd.DataFrame:
    """Return the keys for which `view` has values as of `day`, without those of lapsed users."""
    request = f"(SELECT *, date '{day}' AS day FROM ({view.build_day_keys_query(day)}) AS k)"
    select_list = ", ".join(f"r.{key}" for key in view.keys)
    joins = view.build_offline_joins(make_call_formatter(is_distributed=is_distributed(connection)))
    rows = connection.execute(f"SELECT {select_list} FROM {request} AS r {joins}").fetchall()
    return pd.DataFrame(rows, columns=list(view.keys))
