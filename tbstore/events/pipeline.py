"""The stages of a load: validate and sort the new files, compare them with the store, and write the counts."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import date, datetime, time
from functools import partial
from pathlib import Path

import numpy as np

from tbstore.db.connection import Transaction
from tbstore.db.queries.events import consistency, counts, keys, loads, sources
from tbstore.db.queries.settings import Settings
from tbstore.errors import LoadError, OverlapError
from tbstore.events import ledger
from tbstore.events.binary_copy import CountEncoder, EncodedBatch, check_daily_counts
from tbstore.events.consistency import check_store_currency
from tbstore.events.duckdb_utils import limit_threads
from tbstore.events.ledger import NumberedFiles
from tbstore.events.options import PRESET_EVENT_ID, LoadOptions, WritePolicy
from tbstore.events.overlap import file_groups
from tbstore.events.overlap.candidates import StoredSegment, find_candidates
from tbstore.events.overlap.comparison import Comparison
from tbstore.events.overlap.decision import InputStatistics
from tbstore.events.overlap.evidence import collect_evidence
from tbstore.events.overlap.resolver import Plan, Resolver, build_plan
from tbstore.events.readers.files import EventFile
from tbstore.events.readers.inputs import TABLE_PREFIX, get_file_identity
from tbstore.events.readers.layouts import Layout
from tbstore.events.readers.scanner import Scanner
from tbstore.events.scratch import generate_scratch_path
from tbstore.events.staging import review
from tbstore.events.staging.scan import FileGroup
from tbstore.events.staging.sorting import SORT_THREAD_COUNT, Batches, compute_key_bounds
from tbstore.events.staging.stager import Stager
from tbstore.events.summaries import LoadSummary
from tbstore.events.validation import currencies
from tbstore.events.validation.rows import FILTERED, MIN_EVENT_DAY, SKIP_REASONS, DayLimits
from tbstore.events.writer import update_statistics, write_counts
from tbstore.utils.days import parse_zone, to_day_number
from tbstore.utils.progress import ProgressCallback, format_count, scale_progress, track_progress

BATCH_ROW_COUNT = 400_000
MAX_BATCH_COUNT = 5_000  # With --count, stored events can far outnumber the stored rows.
# On this error, a scheduled source retries with smaller groups of files.
SEPARATE_LOADS_MESSAGE = "The files hold events of the same type and day, and must be loaded separately."
CURRENCY_HINT = (
    "Convert them in --value, or select one with --where. "
    "If the values are already in one currency, say --currency NULL."
)


@dataclass
class LoadPipeline:
    """Runs inside the load's transaction, and fills in `summary`."""

    transaction: Transaction
    scanner: Scanner
    layouts: dict[EventFile, Layout]
    settings: Settings
    policy: WritePolicy
    started_at: datetime
    replacing_loads: set[int]
    summary: LoadSummary
    empty_digests: set[str] = field(default_factory=set)  # Of the files that mark a day with no events.
    _outlier_cutoff: date | None = None
    _days_without_ids: tuple[date, ...] = ()
    _change_id: int = 0
    _needs_times: bool = False
    _replaced_days: set[date] = field(default_factory=set)

    def load_files(self, files: NumberedFiles) -> None:
        _, options = next(iter(files.values()))
        self._needs_times = counts.has_realtime_view(self.transaction)
        if options.event_id == PRESET_EVENT_ID:
            self._days_without_ids = self._find_days_without_ids(options.source)
        stager = self._stage_files(files)
        self._outlier_cutoff = review.find_date_outlier_cutoff(stager.segments, self.settings.history_days)
        if self._outlier_cutoff:
            stager.delete_chunks()
            stager = self._stage_files(files)
        stager.reject_bad_rows()
        self._summarize_input(stager, files)
        self._check_input(stager, files)
        if not (stager.segments or self.policy.table_coverage):
            return

        currency_labels = stager.currencies
        shared_days = file_groups.find_shared_days(stager.segments)
        candidates = find_candidates(self.transaction, files, stager.segments, self.policy, self.replacing_loads)
        batches = self._sort_rows(stager, files, candidates, shared_days, insert_pairs=not self.policy.dry_run)
        groups = self._group_files(files, stager, batches) if shared_days else [files]
        if len(groups) == 1:
            self._write_group(files, stager, batches, candidates, dry_run=self.policy.dry_run)
        else:
            # Each group is compared with what the earlier ones wrote, so even a dry run writes, and then rolls back.
            loads.lock_writers(self.transaction)
            batches.path.unlink()
            for group in groups:
                stager = self._stage_files(group)
                if stager.segments:
                    candidates = find_candidates(
                        self.transaction, group, stager.segments, self.policy, self.replacing_loads
                    )
                    batches = self._sort_rows(stager, group, candidates, set(), insert_pairs=True)
                    self._write_group(group, stager, batches, candidates, dry_run=False)
        if currency_labels:
            self._check_store_currency(currency_labels)
        if self.summary.load_id and not self.policy.dry_run:
            update_statistics(self.transaction, self.summary.load_id)

    def _check_store_currency(self, labels: set[str]) -> None:
        """Run after the write, so that the files which this load replaced do not count."""
        if self.summary.load_id:
            loads.record_currencies(self.transaction, self.summary.load_id, sorted(labels))
        if not self.policy.dry_run:
            consistency.lock_currencies(self.transaction)
        if not (self.policy.dry_run and self.summary.replaced_events):
            check_store_currency(self.transaction, labels, CURRENCY_HINT)

    def _find_days_without_ids(self, source: str) -> tuple[date, ...]:
        """Return the days on which `source` has only events without ids, and is therefore compared by time.

        Such a day can hold a repeated transaction twice. Dropping the input's second copy would hide the match.
        """
        segments = loads.find_candidate_segments(
            self.transaction, source, [], first_day=MIN_EVENT_DAY, segment_ids=[], has_event_ids=False
        )
        days_with_ids = {segment["day"] for segment in segments if segment["has_event_ids"]}
        return tuple(sorted({segment["day"] for segment in segments} - days_with_ids))

    def _check_input(self, stager: Stager, files: NumberedFiles) -> None:
        _, options = next(iter(files.values()))
        # The recent rows of a table that has loaded before can all be guests', and its deletions must still apply.
        if not (self.policy.table_coverage and loads.read_load_ids(self.transaction, options.source)):
            file_names = {number: file.name for number, (file, _) in files.items()}
            file_columns = {number: frozenset(self.layouts[file].columns) for number, (file, _) in files.items()}
            review.check_loaded_rows(stager.row_counts, file_names, file_columns, is_scheduled=self.policy.is_scheduled)
        if options.placeholder_ids is None:
            review.check_placeholder_ids(self.transaction, stager)
            self.summary.notes += review.check_dominant_user(stager)
        currencies.check_single_currency(stager.currencies, "The input", CURRENCY_HINT)

    def _stage_files(self, files: NumberedFiles) -> Stager:
        groups: dict[tuple[Layout, LoadOptions], dict[int, EventFile]] = defaultdict(dict)
        for number, (file, options) in files.items():
            groups[self.layouts[file], options][number] = file
        limits = DayLimits(self.settings.kept_from, self._outlier_cutoff, self._days_without_ids)
        _, load_options = next(iter(files.values()))
        stager = Stager(self.scanner, self.settings.timezone, limits, load_options.placeholder_id_set)
        with track_progress(f"Reading {format_count(len(files), 'file')}") as on_progress:
            for index, ((layout, options), members) in enumerate(groups.items()):
                stager.read_files(FileGroup(layout, options, members), scale_progress(on_progress, index, len(groups)))
        stager.validate_rows(partial(keys.find_erased_users, self.transaction))
        return stager

    def _summarize_input(self, stager: Stager, files: NumberedFiles) -> None:
        summary = self.summary
        bad_rows = self.scanner.bad_rows
        rows_by_status: Counter[int] = Counter()
        for (_, status), row_count in stager.row_counts.items():
            rows_by_status[status] += row_count
        summary.skipped_rows = {
            reason: rows_by_status[status] for status, reason in SKIP_REASONS.items() if rows_by_status[status]
        }
        if rows_by_status[FILTERED] and any(options.preset == "segment" for _, options in files.values()):
            reason = SKIP_REASONS[FILTERED]
            summary.skipped_rows[f"identify, group or alias calls, or {reason}"] = summary.skipped_rows.pop(reason)
        if bad_rows.count:
            if not stager.segments:
                raise LoadError(f"No row is good. The first: {bad_rows.first_error}")
            summary.skipped_rows[f"bad, and set aside in {self.policy.bad_rows}"] = bad_rows.count
        # In a scheduled source, a file also marks a day with no events if `where` filters out all its rows.
        files_with_rows = {
            number for number, status in stager.row_counts if status != FILTERED or not self.policy.is_scheduled
        }
        for number, (file, _) in files.items():
            is_named_file = get_file_identity(file.name) and not file.name.startswith(TABLE_PREFIX)
            if is_named_file and number not in files_with_rows:
                self.empty_digests.add(file.digest)
        days = {segment.key.day for segment in stager.segments}
        if days:
            summary.days = len(days)
            summary.first_day = min(days)
            summary.last_day = max(days)
            summary.users = stager.users.count_distinct_values("user_id")
            summary.items = stager.pairs.count_distinct_values("item")
            summary.notes += review.check_multiline_items(self.scanner.database)
            # Other logs mix pages, searches and products, which are expected to share no items.
            if any((options.preset or "").startswith("ga4") for _, options in files.values()):
                summary.notes += review.check_item_overlap(self.scanner.database)
            if self.policy.dry_run:
                summary.first_counts = stager.build_count_preview()

    def _sort_rows(
        self,
        stager: Stager,
        files: NumberedFiles,
        candidates: list[StoredSegment],
        shared_days: set[date],
        *,
        insert_pairs: bool,
    ) -> Batches:
        if candidates or shared_days:
            # Citus can join tables later in a transaction only if each shard was written over one connection.
            self.transaction.execute("SET LOCAL citus.multi_shard_modify_mode = sequential")
        has_details = any(options.has_details for _, options in files.values())
        needs_events = bool(candidates or shared_days or has_details or self._needs_times)
        row_count = max(stager.event_row_count, sum(candidate.events for candidate in candidates))
        key_bounds = compute_key_bounds(min(row_count // BATCH_ROW_COUNT + 1, MAX_BATCH_COUNT))
        keys_by_number = keys.stage_user_keys(self.transaction, stager.users.read_batches("user_id"))
        user_keys, ranks = np.unique(keys_by_number, return_inverse=True)  # (n_users,), (n_raw_user_ids,)
        user_bounds = np.append(user_keys.searchsorted(key_bounds[:-1]), len(user_keys))  # (n_batches + 1,)
        user_ranks = stager.users.expand_used_values(ranks.astype(np.int32))
        with limit_threads(self.scanner.database, SORT_THREAD_COUNT), ThreadPoolExecutor(1) as executor:
            sorted_path = executor.submit(stager.sort_rows, user_ranks, user_bounds, aggregate=not needs_events)
            pairs = stager.pairs.read_batches("event_type, item")
            pair_keys = keys.resolve_pair_keys(self.transaction, pairs, insert=insert_pairs)
        return Batches(sorted_path.result(), key_bounds, user_keys, stager.pairs.expand_used_values(pair_keys))

    def _has_times(self, stager: Stager) -> bool:
        zone = parse_zone(self.settings.timezone)
        return any(
            segment.last_time != datetime.combine(segment.key.day, time(), zone).timestamp() * 10**6
            for segment in stager.segments
        )

    def _group_files(self, files: NumberedFiles, stager: Stager, batches: Batches) -> list[NumberedFiles]:
        overlapping_files = file_groups.find_overlapping_files(
            batches, stager.segments, has_times=self._has_times(stager)
        )
        needs_separate_loads = overlapping_files if self.policy.on_overlap != "stop" else True
        if self.policy.is_scheduled and self.policy.on_overlap != "add" and needs_separate_loads:
            raise OverlapError(SEPARATE_LOADS_MESSAGE)
        groups = file_groups.group_files(list(files), overlapping_files)
        return [{number: files[number] for number in group} for group in groups]

    def _write_group(
        self, files: NumberedFiles, stager: Stager, batches: Batches, candidates: list[StoredSegment], *, dry_run: bool
    ) -> None:
        _, options = next(iter(files.values()))
        scratch_directory = self.scanner.scratch_directory
        comparison = Comparison(batches, stager.segments, candidates, options, needs_times=self._needs_times)
        comparison.fetch_stored_rows(self.transaction, scratch_directory)
        stored_days = {candidate.day for candidate in candidates if candidate.is_same_source}
        statistics = InputStatistics(
            options.source,
            events=sum(segment.events for segment in stager.segments),
            has_times=self._has_times(stager),
            has_new_days=any(segment.key.day not in stored_days for segment in stager.segments),
        )
        matches = collect_evidence(comparison, scratch_directory, has_times=statistics.has_times)
        repeated_days = {overlap.evidence.day for overlap in matches.overlaps if overlap.evidence.repeated}
        if self.policy.is_scheduled and repeated_days & file_groups.find_shared_days(stager.segments):
            raise OverlapError(SEPARATE_LOADS_MESSAGE)  # What one file repeats says nothing about the others.
        plan = build_plan(comparison, matches, statistics, self.policy, self.summary.load_id)
        superseded_path = generate_scratch_path(scratch_directory)
        source_load_ids = loads.read_load_ids(self.transaction, options.source)
        earlier_load_ids = [load_id for load_id in source_load_ids if load_id != self.summary.load_id]
        resolver = Resolver(comparison, plan, self.policy, earlier_load_ids, superseded_path)
        if dry_run:
            for rows in resolver.resolve_batches():
                check_daily_counts(rows)
        else:
            self._write_rows(files, stager, batches, resolver)
            self._supersede_rows(candidates, plan, resolver, superseded_path)
        self._replaced_days |= resolver.replaced_events.keys()
        self.summary.events += int(resolver.current_events.sum())
        self.summary.duplicate_events += resolver.duplicate_events
        self.summary.replaced_events += resolver.replaced_events.total()
        self.summary.replaced_days = len(self._replaced_days)

    def _write_rows(self, files: NumberedFiles, stager: Stager, batches: Batches, resolver: Resolver) -> None:
        transaction = self.transaction
        _, options = next(iter(files.values()))
        if self.summary.load_id is None:
            sources.insert_source(transaction, options.source)
            self.summary.load_id = loads.insert_load(
                transaction, options.source, self.policy.on_overlap, self.started_at
            )
            self._change_id = loads.begin_change(transaction)
        load_id = self.summary.load_id
        nonempty_files = {number: entry for number, entry in files.items() if entry[0].digest not in self.empty_digests}
        ledger.record_files(transaction, load_id, nonempty_files)
        segment_ids = ledger.record_segments(transaction, load_id, stager.segments)
        days = [segment.key.day for segment in stager.segments]
        day_numbers = np.array(list(map(to_day_number, days)), np.int32)
        encoder = CountEncoder(
            batches.user_keys,
            segment_ids,
            day_numbers,
            self._change_id,
            options.has_details,
            options.keep_events,
            self._needs_times,
        )

        def encode_batches(on_progress: ProgressCallback) -> Iterator[EncodedBatch]:
            for index, rows in enumerate(resolver.resolve_batches()):
                on_progress(0.6 * index / len(batches))  # Building the indexes takes the rest of the time.
                yield encoder.encode_batch(rows)

        with track_progress("Writing counts") as on_progress:
            write_counts(transaction, encode_batches(on_progress), set(days), stager.event_row_count)
        has_rows = resolver.has_rows
        loads.delete_segments(transaction, segment_ids[~has_rows].tolist())
        event_counts = resolver.current_events[has_rows].tolist()
        loads.register_segments(transaction, load_id, self._change_id, segment_ids[has_rows].tolist(), event_counts)

    def _supersede_rows(self, candidates: list[StoredSegment], plan: Plan, resolver: Resolver, path: Path) -> None:
        load_id = self.summary.load_id
        assert load_id
        if resolver.replaced_segment_ids:
            counts.supersede_events(self.transaction, path, self._change_id, load_id)
            loads.mark_replaced_files(self.transaction, load_id, resolver.replaced_segment_ids)
        references = zip(candidates, plan.referencing_files.tolist(), strict=True)
        files_by_segment_id = {candidate.segment_id: number for candidate, number in references if number >= 0}
        if files_by_segment_id:
            loads.insert_segment_references(self.transaction, load_id, files_by_segment_id)
