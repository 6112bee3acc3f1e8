"""The health check behind `tbstore status --check`."""

from dataclasses import dataclass
from typing import Any

from tbstore.db.connection import Connection
from tbstore.db.queries.operations.runs import read_last_ended_run
from tbstore.features.status import read_status
from tbstore.operations.anomalies import find_anomalies
from tbstore.utils.progress import format_count


@dataclass(frozen=True)
class Health:
    """The result of a health check. Both lists are empty for a healthy store.

    Attributes:
        problems: A message for each failed check: the features are unpublished or stale, the last run failed or was
            killed, or an erasure has not reached an external online store. Any one fails `tbstore status --check`.
        warnings: A message for each of a source's last 7 complete days whose event volume or mix of event types is
            anomalous. A sale looks the same as a broken export, so these fail the command only with `--strict`.
    """

    problems: list[str]
    warnings: list[str]


def _explain_staleness(status: dict[str, Any]) -> str:
    """Return the likeliest reason why no later day is published, and what to do about it."""
    if status["open_day"]:
        return f"{status['open_day']} is still open: load it again, or run `tbstore complete {status['open_day']}`."
    if status["complete_through"] and status["complete_through"] >= status["published_day"]:
        return "Later days are loaded: run `tbstore refresh`."
    if status["lagging_source"]:
        return f"The source {status['lagging_source']!r} lags: load its later days."
    if status["last_day"] and status["last_day"] >= status["published_day"]:
        return (
            f"The events up to {status['last_day']} look like outliers. If they are right, run `tbstore complete DAY`."
        )
    return "No later day is loaded: check the exports and the scheduler."


def _find_freshness_problem(status: dict[str, Any], max_age_days: int) -> str | None:
    published_day = status["published_day"]
    watermark = status["complete_through"]
    if published_day is None:
        return "No day is published. Load events, and run `tbstore refresh`."
    if status["age_days"] > max_age_days:
        age = format_count(status["age_days"], "day")
        return f"The features are stale: {published_day} was {age} ago. {_explain_staleness(status)}"
    if watermark and (published_day - watermark).days > max_age_days + 1:
        return (
            f"The features are as of {published_day}, but events are complete only through {watermark}. "
            "Load the later days, or run `tbstore refresh` without --as-of."
        )
    return None


def _find_run_problem(connection: Connection) -> str | None:
    run = read_last_ended_run(connection)
    if run is None or run["outcome"] == "succeeded":
        return None
    if run["outcome"] == "failed":
        return f"Run {run['run_id']} failed. {' '.join(run['errors'])}"
    return f"Run {run['run_id']} was killed before it ended."


def _find_erasure_problem(status: dict[str, Any]) -> str | None:
    if not status["unfinished_erasures"]:
        return None
    erased_users = format_count(status["unfinished_erasures"], "erased user")
    return f"An external online store or a saved file still holds {erased_users}. Run `tbstore erase` again."


def check_health(connection: Connection, max_age_days: int) -> Health:
    """Run all checks. The features are stale if the published day is more than `max_age_days` before today."""
    status = read_status(connection)
    problems = [
        _find_freshness_problem(status, max_age_days),
        _find_run_problem(connection),
        _find_erasure_problem(status),
    ]
    return Health([problem for problem in problems if problem], find_anomalies(connection))
