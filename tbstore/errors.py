"""The exception hierarchy. A message gives the cause and, where there is one, the fix."""

from typing import Any


class TbstoreError(Exception):
    """The base class: an error that the user can correct. The command line prints it with no traceback."""


class ServerError(TbstoreError):
    """Postgres cannot be started, reached or used."""


class LoadError(TbstoreError):
    """A load was refused, and changed nothing."""


class OverlapError(LoadError):
    """The input overlaps stored events, and neither the events nor the options settle what that means."""


class RunError(TbstoreError):
    """A step of a scheduled run failed, and the other steps ran. `record` is the run's row of tb.runs."""

    def __init__(self, record: dict[str, Any]) -> None:
        super().__init__(record)
        self.record = record

    def __str__(self) -> str:
        return "\n".join([f"Run {self.record['run_id']} failed.", *self.record["errors"]])


class DefinitionError(TbstoreError):
    """A feature definition or a condition was refused, and nothing was changed."""


class StaleDefinitionError(TbstoreError):
    """Feast's registry has a declared view or a user attribute that has since been dropped or changed."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]}, so Feast's registry is out of date. Run `feast apply`. "
            "A running server sees that when its registry cache expires."
        )


class QueryError(TbstoreError):
    """Postgres refused a statement."""


class ExternalStoreError(TbstoreError):
    """An online store that holds copies of tbstore's views cannot be reached."""


class TrainingError(TbstoreError):
    """A campaign cannot be trained or scored."""
