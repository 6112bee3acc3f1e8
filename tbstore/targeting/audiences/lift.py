"""Compares the conversion rate of an audience with that of its holdout."""

from dataclasses import dataclass
from datetime import date, timedelta
from math import hypot

from scipy.stats import binomtest

from tbstore.db.connection import Connection
from tbstore.db.queries.targeting.audiences import ConversionCounts, count_member_conversions, find_audience
from tbstore.errors import TbstoreError
from tbstore.events.watermarks import read_watermark
from tbstore.targeting.audiences.selection import MAX_PERIOD_DAYS
from tbstore.targeting.campaigns.definition import build_campaign
from tbstore.targeting.formatting import format_repr


@dataclass(frozen=True, repr=False)
class Lift:
    """The conversion rates of an audience's targeted users and of its holdout.

    Attributes:
        audience_id: The id in tb.audiences.
        campaign: The campaign's name.
        first_day: The first day on which conversions are counted.
        last_day: The last such day.
        users: The number of targeted users.
        converted: How many of them converted.
        rate: `converted / users`.
        holdout_users: The number of users in the holdout.
        holdout_converted: How many of them converted.
        holdout_rate: `holdout_converted / holdout_users`.
        difference: `rate - holdout_rate`.
        low: The lower bound of Newcombe's 95% confidence interval for `difference`.
        high: Its upper bound.
        verdict: "the audience converts more", "the audience converts less", or "no clear difference" if the interval
            contains 0.
    """

    audience_id: int
    campaign: str
    first_day: date
    last_day: date
    users: int
    converted: int
    rate: float
    holdout_users: int
    holdout_converted: int
    holdout_rate: float
    difference: float
    low: float
    high: float
    verdict: str

    def __repr__(self) -> str:
        return format_repr(self, "audience_id", "rate", "holdout_rate", "difference", "low", "high", "verdict")


def compute_difference_interval(targeted: ConversionCounts, holdout: ConversionCounts) -> tuple[float, float]:
    """Return the 95% confidence interval of `targeted.rate - holdout.rate`.

    It is Newcombe's hybrid score interval, built from two Wilson intervals, which is valid for few or no conversions.
    """
    targeted_interval = binomtest(targeted.converted_count, targeted.user_count).proportion_ci(method="wilson")
    holdout_interval = binomtest(holdout.converted_count, holdout.user_count).proportion_ci(method="wilson")
    difference = targeted.rate - holdout.rate
    low = difference - hypot(targeted.rate - targeted_interval.low, holdout_interval.high - holdout.rate)
    high = difference + hypot(targeted_interval.high - targeted.rate, holdout.rate - holdout_interval.low)
    return low, high


def measure_lift(connection: Connection, audience_id: int, start: date | None, days: int | None) -> Lift:
    """Compare conversions over `days` from `start`: by default the campaign's window from the audience's day."""
    audience = find_audience(connection, audience_id)
    if audience is None:
        raise TbstoreError(f"There is no audience {audience_id}. tb.audiences lists them.")
    as_of, definition = audience
    campaign = build_campaign(**definition)
    first_day = start or as_of
    if first_day < as_of:
        raise TbstoreError(f"--from must be the audience's day, {as_of}, or later; got {first_day}.")
    if days is not None and not 1 <= days <= MAX_PERIOD_DAYS:
        raise TbstoreError(f"--days must be 1 to {MAX_PERIOD_DAYS}; got {days}.")
    last_day = first_day + timedelta(days=(days or campaign.window_days) - 1)
    _require_complete_days(connection, campaign.event_type, first_day, last_day)

    groups = count_member_conversions(connection, audience_id, campaign.conversion_filter, first_day, last_day)
    if len(groups) < 2:
        raise TbstoreError(
            f"Audience {audience_id} has no holdout to compare with. Create audiences with --holdout 0.1."
        )
    targeted, holdout = groups
    low, high = compute_difference_interval(targeted, holdout)
    return Lift(
        audience_id=audience_id,
        campaign=campaign.name,
        first_day=first_day,
        last_day=last_day,
        users=targeted.user_count,
        converted=targeted.converted_count,
        rate=targeted.rate,
        holdout_users=holdout.user_count,
        holdout_converted=holdout.converted_count,
        holdout_rate=holdout.rate,
        difference=targeted.rate - holdout.rate,
        low=low,
        high=high,
        verdict=_describe_interval(low, high),
    )


def _require_complete_days(connection: Connection, event_type: str, first_day: date, last_day: date) -> None:
    watermark = read_watermark(connection, [event_type])
    if watermark is None or watermark < last_day:
        raise TbstoreError(
            f"The comparison needs complete days through {last_day}, and the store has {event_type!r} events "
            f"through {watermark}. Load the rest, declare them complete with `tbstore complete`, or reduce --days."
        )
    # tb.counts_between raises if first_day has been pruned.
    connection.execute("SELECT FROM tb.counts_between(%s, %s) LIMIT 1", [first_day, first_day])


def _describe_interval(low: float, high: float) -> str:
    if low > 0:
        return "the audience converts more"
    return "the audience converts less" if high < 0 else "no clear difference"
