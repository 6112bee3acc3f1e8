"""Parses the timestamps of a read request. As in a load, naive timestamps and dates are in the store's time zone."""

import numpy as np
import pandas as pd

from tbstore.errors import TbstoreError

OFFSET_PATTERN = r"[T ]\d.*(?:Z|[+-]\d\d(?::?\d\d)?)\s*$"


def parse_times(values: pd.Series, store_zone: str) -> pd.Series:
    """Return `values` as UTC timestamps. They may mix datetimes, dates and ISO 8601 strings, with and without zones."""
    try:
        times = pd.to_datetime(values, utc=True, format="ISO8601", cache=False)
    except (ValueError, TypeError) as error:
        reason = str(error).split(". You might")[0]  # The rest suggests arguments of pandas.
        raise TbstoreError(f"{values.name} must hold times or days: {reason}") from None
    if store_zone == "UTC" or isinstance(values.dtype, pd.DatetimeTZDtype):
        return times
    # A repeated hour is read as its second occurrence, as DuckDB reads it in a load.
    is_dst = np.zeros(len(times), bool)
    local_times = times.dt.tz_localize(None).dt.tz_localize(store_zone, ambiguous=is_dst, nonexistent="shift_forward")
    if pd.api.types.is_datetime64_dtype(values.dtype):
        return local_times.dt.tz_convert("UTC")
    has_zone = values.astype(str).str.contains(OFFSET_PATTERN).to_numpy()
    return times.where(has_zone, local_times.dt.tz_convert("UTC"))


def convert_to_days(times: pd.Series, store_zone: str) -> np.ndarray:
    """Return the date of each of `times` in `store_zone`, as datetime64[D] of shape (n_times,)."""
    return times.dt.tz_convert(store_zone).dt.tz_localize(None).to_numpy("datetime64[D]")
