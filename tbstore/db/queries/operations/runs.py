"""The log of pipeline runs, and the state that a run consults."""

from datetime import date, timedelta
from typing import Any, NamedTuple

from tbstore.db.connection import Connection, Transaction, fetch_records, fetch_scalar


class PushTotals(NamedTuple):
    """Event counts, summed over pushes."""

    accepted: int
    skipped: int
    deduplicated: int


def try_acquire_run_lock(transaction: Transaction) -> bool:
    """Hold the run lock until `transaction` ends, however long it is idle. Return False if another run holds it."""
    transaction.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
    return fetch_scalar(transaction, "SELECT pg_try_advisory_xact_lock(tb_private.get_run_lock_key())")


def insert_run(connection: Connection) -> int:
    """Record the start of a run, and return its run_id."""
    return fetch_scalar(connection, "INSERT INTO tb_private.runs DEFAULT VALUES RETURNING run_id")


def append_run_step(connection: Connection, run_id: int, message: str, event_count: int) -> None:
    connection.execute(
        "UPDATE tb_private.runs SET steps = steps || %s::text, events = events + %s WHERE run_id = %s",
        [message, event_count, run_id],
    )


def append_run_error(connection: Connection, run_id: int, message: str) -> None:
    """Record `message`, or only the step name before its colon if it names an erased user."""
    stored_message = fetch_scalar(connection, "SELECT tb_private.redact_error(%s, '{}')", [message])
    query = "UPDATE tb_private.runs SET errors = errors || %s::text WHERE run_id = %s"
    connection.execute(query, [stored_message, run_id])


def finish_run(connection: Connection, run_id: int, published_day: date | None) -> None:
    connection.execute(
        "UPDATE tb_private.runs SET finished_at = clock_timestamp(), published_day = %s WHERE run_id = %s",
        [published_day, run_id],
    )


def read_run(connection: Connection, run_id: int) -> dict[str, Any]:
    [record] = fetch_records(connection, "SELECT * FROM tb.runs WHERE run_id = %s", [run_id])
    return record


def read_last_ended_run(connection: Connection) -> dict[str, Any] | None:
    """Return the latest row of tb.runs that succeeded, failed or was interrupted."""
    records = fetch_records(connection, "SELECT * FROM tb.runs WHERE outcome <> 'running' ORDER BY run_id DESC LIMIT 1")
    return records[0] if records else None


def drain_push_totals(connection: Connection) -> PushTotals:
    """Return the totals of the pushes since the last call, and reset them."""
    query = """
    WITH totals AS (DELETE FROM tb_private.push_totals RETURNING *)
    SELECT coalesce(sum(accepted), 0)::bigint, coalesce(sum(skipped), 0)::bigint, coalesce(sum(deduplicated), 0)::bigint
    FROM totals
    """
    [row] = connection.execute(query)
    return PushTotals(*row)


def list_campaigns_to_train(connection: Connection, max_model_age: timedelta) -> list[str]:
    """Return the campaigns that have no model, one older than `max_model_age`, or one whose inputs changed."""
    query = """
    SELECT c.name FROM tb_private.campaigns AS c LEFT JOIN tb_private.models AS m USING (model_id)
    WHERE m.trained_at IS NULL OR m.trained_at < now() - %s
        OR c.name IN (SELECT campaign FROM tb_private.outdated_model_inputs)
    ORDER BY 1
    """
    return [name for (name,) in connection.execute(query, [max_model_age])]


def read_keyword_model_age(connection: Connection) -> timedelta | None:
    """Return the time since the keyword model was last trained, or None if there is none."""
    return fetch_scalar(connection, "SELECT now() - max(trained_at) FROM tb.models WHERE kind = 'keywords'")
