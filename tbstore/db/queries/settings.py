"""The store's settings."""

from dataclasses import dataclass
from datetime import date
from typing import NamedTuple

from tbstore.db.connection import Connection, Transaction, fetch_scalar

_UPDATE_SETTINGS = """
UPDATE tb_private.settings
SET timezone = %(timezone)s,
    decay = coalesce(%(decay)s, decay),
    period_days = coalesce(%(period_days)s, period_days),
    history_days = coalesce(%(history_days)s, history_days),
    keep_days = nullif(coalesce(%(keep_days)s, keep_days), 0)
RETURNING
    tb_private.check_parameters(decay, period_days, history_days)
        AND tb_private.check_retention(%(published_day)s::date - history_days, kept_from)
        AND (decay, period_days, history_days) <> (%(old_decay)s::float8, %(old_period_days)s, %(old_history_days)s),
    keep_days,
    history_days
"""


@dataclass(frozen=True)
class Settings:
    """The settings in effect. New values of decay, period_days and history_days take effect at the next refresh.

    Attributes:
        timezone: The time zone in which days begin and end.
        decay: An active day has the weight `decay ** -age` in `intensity`, where yesterday has age 1.
        period_days: The length of the two periods that the interest-change features compare.
        history_days: The length of the feature window.
        published_day: The as-of day that the last refresh published, or None before the first.
        keep_days: How many days of counts `prune` retains, or None to retain all.
        kept_from: The first day whose counts are still stored, or None if nothing has been pruned.
    """

    timezone: str
    decay: float
    period_days: int
    history_days: int
    published_day: date | None
    keep_days: int | None
    kept_from: date | None


class SettingsUpdate(NamedTuple):
    """The state of the stored settings after `write_settings`."""

    has_new_parameters: bool  # Whether decay, period_days or history_days differs from the value in effect.
    keep_days: int | None
    history_days: int


def read_settings(connection: Connection) -> Settings:
    query = "SELECT timezone, decay, period_days, history_days, published_day, keep_days, kept_from FROM tb.settings"
    return Settings(*connection.execute(query).fetchall()[0])


def write_settings(
    transaction: Transaction,
    current: Settings,
    *,
    timezone: str,
    decay: float | None,
    period_days: int | None,
    history_days: int | None,
    keep_days: int | None,
) -> SettingsUpdate:
    """Store the values that are not None. Raise if one is out of range, or if the new window has been pruned."""
    parameters = {
        "timezone": timezone,
        "decay": decay,
        "period_days": period_days,
        "history_days": history_days,
        "keep_days": keep_days,
        "published_day": current.published_day,
        "old_decay": current.decay,
        "old_period_days": current.period_days,
        "old_history_days": current.history_days,
    }
    return SettingsUpdate(*transaction.execute(_UPDATE_SETTINGS, parameters).fetchall()[0])


def apply_settings(transaction: Transaction) -> None:
    """Put the stored feature parameters into effect, as a refresh does."""
    transaction.execute("CALL tb_private.pin_settings()")


def has_events(connection: Connection) -> bool:
    """Return whether any event has been loaded or pushed."""
    query = "SELECT EXISTS (SELECT FROM tb_private.loads) OR EXISTS (SELECT FROM tb_private.pushed_events)"
    return fetch_scalar(connection, query)
