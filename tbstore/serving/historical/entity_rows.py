"""Generates the entity rows of a retrieval that has start_date and end_date instead of entity_df."""

from datetime import datetime, timedelta

import pandas as pd
from feast import FeatureView

from tbstore.db.connection import connect_to_url
from tbstore.db.errors import translate_database_errors
from tbstore.errors import TbstoreError
from tbstore.features.offline.reader import fetch_active_keys, fetch_realtime_keys, list_readable_days
from tbstore.features.times import parse_times
from tbstore.features.views.targeting import LIVE_SCORE_VIEW
from tbstore.serving.historical import postgres_sources
from tbstore.serving.source import TIMESTAMP_FIELD, get_join_keys, is_tbstore_view, read_current_definition
from tbstore.utils.days import parse_zone

DEFAULT_SPAN = timedelta(days=30)  # As in Feast's own offline stores.


def _localize_time(time: datetime, store_zone: str) -> datetime:
    """Return `time` with a zone, by the same rule as the times of an entity_df."""
    if time.tzinfo:
        return time
    # Microseconds, because the default nanoseconds cannot represent an open end such as the year 9999.
    [utc_time] = parse_times(pd.Series([time], dtype="datetime64[us]"), store_zone)
    return utc_time.to_pydatetime().astimezone(parse_zone(store_zone))


def _fetch_daily_rows(
    url: str, feature_view: FeatureView, start: datetime | None, end: datetime, store_zone: str
) -> list[pd.DataFrame]:
    """Return the active keys of a tbstore view for each day, with the day's midnight as their time."""
    with translate_database_errors(), connect_to_url(url) as connection:
        view = read_current_definition(connection, feature_view, ())
        if view is LIVE_SCORE_VIEW:
            raise TbstoreError("live_score has a row for every moment, so it needs an entity_df.")
        days = list_readable_days(connection, view, start, end, DEFAULT_SPAN)
        midnights = parse_times(days.to_series(), store_zone)
        frames = []
        for day, midnight in zip(days, midnights, strict=True):
            if view.is_realtime:
                keys = fetch_realtime_keys(connection, view, midnight.to_pydatetime())
            else:
                keys = fetch_active_keys(connection, view, day.date())
            frames.append(keys.assign(**{TIMESTAMP_FIELD: midnight}))
        return frames


def _fetch_source_rows(url: str, feature_view: FeatureView, start: datetime | None, end: datetime) -> pd.DataFrame:
    """Return the keys and event time of each row of a user's source."""
    source = feature_view.batch_source
    assert source is not None
    time_column = source.timestamp_field
    start = start or end - (feature_view.ttl or DEFAULT_SPAN)
    columns = [*get_join_keys(feature_view), time_column]
    query = postgres_sources.build_time_range_query(source, columns, time_column, start, end)
    rows = postgres_sources.fetch_table(url, query).to_pandas()
    rows[time_column] = pd.to_datetime(rows[time_column], utc=True)
    return rows.rename(columns={time_column: TIMESTAMP_FIELD})


def generate_entity_rows(
    url: str, feature_views: list[FeatureView], start: datetime | None, end: datetime, store_zone: str
) -> pd.DataFrame:
    """Return a row for each key and time with values, from those of `feature_views` that have all the join keys."""
    keys = list(dict.fromkeys(key for view in feature_views for key in get_join_keys(view)))
    views_with_all_keys = [view for view in feature_views if len(get_join_keys(view)) == len(keys)]
    if not views_with_all_keys:
        raise TbstoreError(f"None of the requested views has all the keys {', '.join(keys)}. Pass an entity_df.")
    start = start and _localize_time(start, store_zone)
    end = _localize_time(end, store_zone)

    frames = []
    for feature_view in views_with_all_keys:
        if is_tbstore_view(feature_view):
            frames += _fetch_daily_rows(url, feature_view, start, end, store_zone)
        else:
            frames.append(_fetch_source_rows(url, feature_view, start, end))
    frames = [frame for frame in frames if len(frame)]
    if not frames:
        return pd.DataFrame(columns=[*keys, TIMESTAMP_FIELD]).astype({TIMESTAMP_FIELD: "datetime64[ns, UTC]"})
    return pd.concat(frames).drop_duplicates().sort_values([TIMESTAMP_FIELD, *keys], ignore_index=True)
