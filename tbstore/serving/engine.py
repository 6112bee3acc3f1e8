"""The compute engine: `feast materialize` runs a refresh, and then copies the views if the online store is external."""

from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, Literal

from feast import utils
from feast.infra.common.materialization_job import (
    MaterializationJob,
    MaterializationJobStatus,
    MaterializationTask,
)
from feast.infra.compute_engines.local.compute import LocalComputeEngine
from feast.infra.compute_engines.local.job import LocalMaterializationJob
from feast.infra.registry.base_registry import BaseRegistry
from feast.repo_config import FeastConfigBaseModel

from tbstore.db.connection import fetch_scalar
from tbstore.db.database import Database
from tbstore.db.queries.serving import feast_rows
from tbstore.errors import TbstoreError
from tbstore.serving import external_store
from tbstore.serving.lookups.stored_rows import is_batch_only, materialization_end_time
from tbstore.serving.online import TbstoreOnlineStore
from tbstore.serving.pushes import OFFLINE_ONLY_FIELD, is_push_view
from tbstore.serving.source import get_view_definition, is_tbstore_view
from tbstore.targeting.api import refresh_features_and_scores
from tbstore.utils.progress import track_progress

EARLIEST_START_TIME = datetime(1900, 1, 1, tzinfo=UTC)


def _resolve_end_time(task: MaterializationTask) -> datetime:
    """Return the task's end_time, or that of an earlier run if it is later. The latter counts only up to now."""
    previous_end_time = utils.make_tzaware(task.feature_view.most_recent_end_time or EARLIEST_START_TIME)
    return max(task.end_time, min(previous_end_time, datetime.now(UTC)))


def _is_computed_at_read(task: MaterializationTask) -> bool:
    return is_tbstore_view(task.feature_view) and get_view_definition(task.feature_view).is_computed_at_read


class TbstoreEngineConfig(FeastConfigBaseModel):
    type: Literal["tbstore.serving.engine.TbstoreEngine"] = "tbstore.serving.engine.TbstoreEngine"


class TbstoreEngine(LocalComputeEngine):
    @property
    def supports_batch(self) -> bool:
        """Makes Feast pass all views in one call, so that they share one refresh."""
        return True

    @property
    def _has_external_store(self) -> bool:
        return not isinstance(self.online_store, TbstoreOnlineStore)

    def materialize(
        self, registry: BaseRegistry, tasks: MaterializationTask | list[MaterializationTask], **kwargs: Any
    ) -> list[MaterializationJob]:
        """Run `tasks`. For tbstore's views their dates are ignored: a pin or the watermarks determine the day."""
        tasks = tasks if isinstance(tasks, list) else [tasks]
        database = Database(self.repo_config.offline_store.db)
        if self._has_external_store:
            self._check_online_pushes_disabled(registry)
        if any(is_tbstore_view(task.feature_view) for task in tasks):
            refresh_features_and_scores(database, keep_pin=True)
        # A view of model inputs has a row for each user and campaign, so its first copy must be requested by name.
        is_requested = all(map(_is_computed_at_read, tasks))
        return [
            self._materialize_tbstore_view(database, task, is_requested or not _is_computed_at_read(task))
            if is_tbstore_view(task.feature_view)
            else self._materialize_source_view(database, registry, task)
            for task in tasks
        ]

    def _check_online_pushes_disabled(self, registry: BaseRegistry) -> None:
        for feature_view in filter(is_push_view, registry.list_feature_views(self.repo_config.project)):
            if OFFLINE_ONLY_FIELD not in (feature.name for feature in feature_view.features):
                raise TbstoreError("online_store has changed since the repo was applied. Run `feast apply`.")

    def _materialize_tbstore_view(
        self, database: Database, task: MaterializationTask, is_requested: bool
    ) -> MaterializationJob:
        if self._has_external_store:
            with track_progress(f"Copying {task.feature_view.name}"), database.open_connection() as connection:
                if is_requested or external_store.has_copied_rows(connection, self.repo_config, task.feature_view):
                    external_store.copy_view(connection, self.repo_config, task.feature_view)
        return LocalMaterializationJob(task.feature_view.name, MaterializationJobStatus.SUCCEEDED)

    def _materialize_source_view(
        self, database: Database, registry: BaseRegistry, task: MaterializationTask
    ) -> MaterializationJob:
        """Materialize a user's view from its whole source, and delete the rows that the source no longer has.

        The task's start_time would skip old rows, late rows, and every row after a run with a future end_time.
        A past end_time would replace newer online rows with older ones.
        """
        end_time = _resolve_end_time(task)
        with database.open_connection() as connection:
            started_at = fetch_scalar(connection, "SELECT clock_timestamp()")
            token = materialization_end_time.set(end_time)
            try:
                [job] = super().materialize(registry, replace(task, start_time=EARLIEST_START_TIME, end_time=end_time))
            finally:
                materialization_end_time.reset(token)
            has_succeeded = job.status() == MaterializationJobStatus.SUCCEEDED
            if has_succeeded and not self._has_external_store and is_batch_only(task.feature_view):
                feast_rows.delete_rows(
                    connection, task.project, task.feature_view.name, written_before=started_at, keep_after=end_time
                )
        return job
