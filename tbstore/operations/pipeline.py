"""The pipeline of `tbstore run`: load, refresh, train, materialize and prune. Each run is logged in tb.runs."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from typing import Any

from tbstore.db.compiler.parsing import parse_view
from tbstore.db.connection import Connection, begin_transaction
from tbstore.db.database import Database
from tbstore.db.errors import translate_database_errors
from tbstore.db.queries.features.publication import load_pushed_events
from tbstore.db.queries.operations import runs
from tbstore.db.queries.settings import read_settings
from tbstore.errors import RunError, TbstoreError
from tbstore.events.watermarks import schedule_source
from tbstore.features.declared.apply import apply_definitions
from tbstore.features.refresh import update_settings
from tbstore.keywords.api import build_keyword_profiles, train_keywords
from tbstore.operations.anomalies import find_anomalies
from tbstore.operations.config import RunConfig, translate_cli_options
from tbstore.operations.privacy import finish_erasures
from tbstore.operations.retention import prune_history
from tbstore.operations.source_loader import load_source
from tbstore.serving.repo import run_feast
from tbstore.targeting.api import refresh_features_and_scores, train_campaigns
from tbstore.targeting.options import TrainOptions
from tbstore.utils.progress import format_count, log

# A run that starts a minute earlier than last week's must still count as a week later.
RETRAIN_TOLERANCE = timedelta(hours=6)


class _PipelineRun:
    """One run, whose progress is committed to its row of tb.runs after each step."""

    def __init__(self, database: Database, connection: Connection, config: RunConfig, run_id: int) -> None:
        self.errors: list[str] = []  # In full. tb.runs omits a message that names an erased user.
        self._database = database
        self._connection = connection
        self._config = config
        self._run_id = run_id
        self._max_model_age = timedelta(days=config.retrain_days) - RETRAIN_TOLERANCE

    def run_steps(self, backfill_from: date | None) -> None:
        with self._record_errors("Settings"):
            self._apply_settings()
            self._load_sources(backfill_from)  # Not if the settings failed: the first load fixes the time zone.
        with self._record_errors("Pushes"):
            self._load_pushes()
        with self._record_errors("Views"):
            self._apply_views()
        with self._record_errors("Refresh"):
            published_day = refresh_features_and_scores(self._database)
            self._record_step(f"Published {published_day}.")
        if read_settings(self._connection).published_day:
            self._run_feature_consumers()
        with self._record_errors("Erasure"):
            finish_erasures(self._connection)
        with self._record_errors("Pruning"):
            self._prune_history()
        for warning in find_anomalies(self._connection):
            log.warning("%s", warning)

    def _run_feature_consumers(self) -> None:
        """Run the steps that need a published day."""
        is_training_enabled = self._config.retrain_days > 0
        if is_training_enabled:
            with self._record_errors("Training"):
                self._train_campaigns()
        keyword_model_age = runs.read_keyword_model_age(self._connection)
        if keyword_model_age is not None:
            if is_training_enabled and keyword_model_age > self._max_model_age:
                with self._record_errors("Keyword training"):
                    self._train_keyword_model()
            with self._record_errors("Keyword profiles"):
                build_keyword_profiles(self._database, **self._config.keyword_profiles.get_arguments())
                self._record_step("Built the keyword profiles.")
        if self._config.feast_repo:
            with self._record_errors("Feast"):
                self._materialize_repo(self._config.feast_repo)

    def _record_step(self, message: str, event_count: int = 0) -> None:
        log.info("%s", message)
        runs.append_run_step(self._connection, self._run_id, message, event_count)

    @contextmanager
    def _record_errors(self, step_name: str) -> Iterator[None]:
        """Record and suppress an exception from the block, so that later steps still run."""
        try:
            with translate_database_errors():
                yield
        except Exception as error:
            if not isinstance(error, TbstoreError | OSError):
                log.error("%s", traceback.format_exc())
            message = f"{step_name}: {str(error) or type(error).__name__}"
            message = message.replace("\0", "").encode(errors="replace").decode()  # Postgres rejects these in text.
            self.errors.append(translate_cli_options(message))
            runs.append_run_error(self._connection, self._run_id, self.errors[-1])

    def _apply_settings(self) -> None:
        for name in self._config.sources:  # First, so that the refresh waits for each source even if a step fails.
            schedule_source(self._connection, name.strip())
        update_settings(self._connection, **self._config.settings.model_dump())

    def _load_sources(self, backfill_from: date | None) -> None:
        for name, source in self._config.sources.items():
            with self._record_errors(f"Source {name}"):
                for summary in load_source(self._connection, name, source, self._config.base_directory, backfill_from):
                    summary_line = " ".join(str(summary).splitlines())
                    self._record_step(f"{name}: {translate_cli_options(summary_line)}", summary.events)

    def _load_pushes(self) -> None:
        loaded_count, duplicate_count = load_pushed_events(self._connection)
        totals = runs.drain_push_totals(self._connection)
        if loaded_count or duplicate_count or any(totals):
            self._record_step(
                f"push: Accepted {format_count(totals.accepted, 'event')}, skipped {totals.skipped:,} and deduplicated "
                f"{totals.deduplicated + duplicate_count:,} since the last run. Loaded {loaded_count:,}.",
                loaded_count,
            )

    def _apply_views(self) -> None:
        definitions = [parse_view(name, table) for name, table in self._config.views.items()]
        for change in apply_definitions(self._connection, definitions, str(self._config.path.resolve())):
            if change.action != "keep":
                self._record_step(f"views: {change.action} {change.name}, version {change.version}.")

    def _train_campaigns(self) -> None:
        names = runs.list_campaigns_to_train(self._connection, self._max_model_age)
        if not names:  # No names would mean all campaigns.
            return
        options = TrainOptions(**self._config.train.get_arguments())
        for result in train_campaigns(self._database, names, options):
            if result.problem:  # Too few conversions is not an error, and the next run tries again.
                self._record_step(f"Did not train {result.campaign}: {result.problem}")
            else:
                self._record_step(f"Trained {result.campaign}, version {result.version}.")

    def _train_keyword_model(self) -> None:
        summary = train_keywords(self._database, **self._config.train_keywords.get_arguments())
        self._record_step(f"Trained the keyword model, version {summary['version']}.")

    def _materialize_repo(self, repo: Path) -> None:
        end_time = datetime.now(UTC).isoformat()
        run_feast(self._database.location, self._config.base_directory / repo, "materialize-incremental", end_time)
        self._record_step(f"Materialized {repo}.")

    def _prune_history(self) -> None:
        previous_kept_from = read_settings(self._connection).kept_from
        kept_from = prune_history(self._connection)
        if kept_from != previous_kept_from:
            self._record_step(f"Pruned the days before {kept_from}.")


def run_pipeline(database: Database, config: RunConfig, backfill_from: date | None) -> dict[str, Any] | None:
    """Return the run's row of tb.runs, or None if another run is in progress. Raise RunError if a step failed."""
    # The lock is transaction-scoped, on a separate connection, because a pooler would not keep a session lock.
    with (
        database.open_connection() as lock_connection,
        begin_transaction(lock_connection) as lock_transaction,
        database.open_connection() as connection,
    ):
        if not runs.try_acquire_run_lock(lock_transaction):
            return None
        run_id = runs.insert_run(connection)
        run = _PipelineRun(database, connection, config, run_id)
        try:
            run.run_steps(backfill_from)
        except KeyboardInterrupt:
            log.warning("Run %s was interrupted. The next run resumes from its last completed step.", run_id)
            raise
        runs.finish_run(connection, run_id, read_settings(connection).published_day)
        record = runs.read_run(connection, run_id)
    if run.errors:
        raise RunError(record | {"errors": run.errors})
    return record
