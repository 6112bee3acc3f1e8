"""The entry point of a load: it validates the options, skips loaded files, and owns the transaction."""

import re
from dataclasses import replace
from datetime import datetime
from functools import partial

import duckdb
import psycopg

from tbstore.db.citus import analyze_copied_pairs
from tbstore.db.connection import Connection, Transaction, acquire_write_lock, begin_transaction
from tbstore.db.queries.events import loads, sources
from tbstore.db.queries.settings import read_settings
from tbstore.errors import LoadError
from tbstore.events import ledger, watermarks
from tbstore.events.bad_rows import BadRows
from tbstore.events.columns import format_column_mapping, infer_columns, is_known_column
from tbstore.events.duckdb_utils import format_error, open_duckdb
from tbstore.events.options import LoadOptions, WritePolicy
from tbstore.events.pipeline import LoadPipeline
from tbstore.events.readers import column_names
from tbstore.events.readers.files import EventFile
from tbstore.events.readers.inputs import Input
from tbstore.events.readers.layouts import Layout, add_partition_columns
from tbstore.events.readers.scanner import Scanner
from tbstore.events.scratch import create_scratch_directory
from tbstore.events.summaries import LoadSummary
from tbstore.events.validation import local_dates, numbers
from tbstore.events.validation.preset_columns import find_preset_column_names
from tbstore.events.validation.presets import apply_preset
from tbstore.utils.days import parse_day, parse_zone
from tbstore.utils.ids import normalize_event_type
from tbstore.utils.progress import format_count, log


def load_events(connection: Connection, source_input: Input, options: LoadOptions, policy: WritePolicy) -> LoadSummary:
    """Load `source_input` in one transaction, which holds the write lock unless it is a dry run."""
    started_at = datetime.now().astimezone()
    try:
        with create_scratch_directory() as scratch_directory, open_duckdb(scratch_directory) as database:
            options = normalize_options(options)
            scanner = Scanner(
                database, scratch_directory, BadRows(scratch_directory, policy.bad_rows), skips_totals=True
            )
            files = source_input.open_files(connection, scratch_directory, options)
            if not files and not policy.is_scheduled:
                raise LoadError("The input is empty: none of its files has a row. Check that its export finished.")
            begin = begin_transaction if policy.dry_run else acquire_write_lock
            with begin(connection) as transaction:
                summary = _load_files(transaction, scanner, files, options, policy, started_at)
                summary.notes += scanner.notes
                scanner.bad_rows.save_rows()
                if policy.dry_run:
                    raise psycopg.Rollback
            if summary.load_id:
                analyze_copied_pairs(connection)
            return summary
    except (duckdb.IOException, OSError) as error:
        raise LoadError(f"{format_error(error)}\nIf the disk is full, free some space or set TMPDIR.") from error
    except duckdb.Error as error:
        raise LoadError(f"The files cannot be read: {format_error(error)}") from error


def normalize_options(options: LoadOptions) -> LoadOptions:
    if options.event is not None and options.event_type is not None:
        raise LoadError(
            "--event (a column) and --event-type (one name for all rows) are mutually exclusive; "
            f"got --event {options.event!r} and --event-type {options.event_type!r}. Remove one."
        )
    for option, value in vars(options).items():
        if isinstance(value, str) and (not value.strip() or "\0" in value):
            raise LoadError(f"--{option.replace('_', '-')} is empty or contains a NUL character; got {value!r}.")
    if options.year is not None and not re.fullmatch(r"\d{4}", str(options.year)):
        raise LoadError(f"--year has four digits, as in 2024; got {options.year!r}.")
    local_dates.validate_date_order(options.date_order)
    if options.decimal not in (None, *numbers.SEPARATORS_BY_STYLE):
        raise LoadError(f"--decimal must be {' or '.join(numbers.SEPARATORS_BY_STYLE)}; got {options.decimal!r}.")
    return replace(
        apply_preset(options),
        source=options.source.strip(),
        event_type=options.event_type and normalize_event_type(options.event_type),
        year=options.year and int(options.year),
        since=options.since and parse_day(options.since).isoformat(),
    )


def _inspect_files(
    scanner: Scanner, files: list[EventFile], options: LoadOptions
) -> tuple[dict[EventFile, Layout], dict[EventFile, LoadOptions]]:
    """Return the layout and the inferred options of each of `files` that is not a copy of an earlier one."""
    layouts = {}
    file_options = {}
    inspected_files = set()
    digests = set()
    for file in files:
        identity = (file.content_digest, *file.partitions.items())
        if identity in inspected_files:
            continue
        inspected_files.add(identity)
        header = options.columns or find_preset_column_names(file, options)
        layout = scanner.detect_layout(file, partial(is_known_column, options=options), header)
        layout = add_partition_columns(column_names.rename_duplicate_columns(layout, options), file)
        inferred_options = infer_columns(options, column_names.list_inferable_columns(layout), file.name)
        column_names.reject_ambiguous_columns(scanner, file, layout, inferred_options)
        file.digest_suffix = column_names.build_digest_suffix(file, layout, inferred_options)
        if file.digest not in digests:
            digests.add(file.digest)
            layouts[file] = layout
            file_options[file] = inferred_options
    return layouts, file_options


def _load_files(
    transaction: Transaction,
    scanner: Scanner,
    files: list[EventFile],
    options: LoadOptions,
    policy: WritePolicy,
    started_at: datetime,
) -> LoadSummary:
    settings = read_settings(transaction)
    started_at = started_at.astimezone(parse_zone(settings.timezone))
    options = replace(options, source_timezone=parse_zone(options.source_timezone or settings.timezone).key)
    layouts, file_options = _inspect_files(scanner, files, options)
    history = ledger.read_file_history(transaction, file_options, policy, is_value_inferred=options.value is None)
    new_files = {file: value for file, value in file_options.items() if file not in history.loaded_files}
    summary = LoadSummary(
        dry_run=policy.dry_run,
        files=len(new_files),
        skipped_files=[file.name for file in files if file not in new_files],
    )
    if not new_files:
        return summary

    for description in dict.fromkeys(map(format_column_mapping, new_files.values())):
        log.info("%s", description)
    log.info("Days are in %s. Times without a zone are read as %s.", settings.timezone, options.source_timezone)
    transaction.execute("SET LOCAL jit = off; SET LOCAL work_mem = '64MB'")
    # Enough for a first plan. Autovacuum takes a full sample later.
    transaction.execute("SET LOCAL default_statistics_target = 30")
    ledger.declare_attributes(transaction, options)
    pipeline = LoadPipeline(
        transaction, scanner, layouts, settings, policy, started_at, history.replacing_loads, summary
    )
    with begin_transaction(transaction):
        pipeline.load_files(dict(enumerate(new_files.items())))
        if policy.table_coverage and not (summary.events or summary.replaced_events):
            summary.load_id = None
            raise psycopg.Rollback  # An unchanged table records no load.
    if policy.dry_run:
        return replace(summary, load_id=None)

    empty_files = {file.name: file.content for file in files if file.digest in pipeline.empty_digests}
    if policy.table_coverage:
        watermarks.record_table_read(transaction, options.source, started_at.date())
    elif empty_files:
        is_only_input = len(empty_files) == len(files) and not policy.has_other_files
        day = watermarks.record_empty_files(transaction, options.source, empty_files, is_only_input=is_only_input)
        if day:
            summary.notes.append(f"{format_count(len(empty_files), 'file')} had no events, which completes {day}.")
    if summary.load_id:
        summary.open_day = sources.read_first_open_day(transaction, options.source)
        loads.redact_file_names(transaction, summary.load_id)
        loads.finish_change(transaction)
    return summary
