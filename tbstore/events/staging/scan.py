"""The validated scan of files that share a layout and options."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pyarrow as pa

from tbstore.events.bad_rows import BadRows
from tbstore.events.duckdb_utils import DuckDBConnection, quote_identifier, quote_literal, stream_batches
from tbstore.events.options import LoadOptions
from tbstore.events.readers.files import EventFile
from tbstore.events.readers.layouts import PATH_COLUMN, Layout
from tbstore.events.readers.normalization import iterate_row_locations
from tbstore.events.staging.arrays import to_numpy
from tbstore.events.validation.expressions import Binder
from tbstore.events.validation.preset_columns import add_preset_columns
from tbstore.events.validation.relation import Relation
from tbstore.events.validation.rows import DayLimits, RowValidator, build_row_validator
from tbstore.events.zones import find_utc_parquet_columns

SCAN_BATCH_SIZE = 32_768


class UnrepresentativeSampleError(Exception):
    """A column of plain numbers in the sample has other text in a later row."""


@dataclass(frozen=True)
class FileGroup:
    """Files that are read in one scan."""

    layout: Layout
    options: LoadOptions
    files: dict[int, EventFile]  # By their number in the load.

    @property
    def file_name(self) -> str:
        return next(iter(self.files.values())).name

    def build_relation(self, database: DuckDBConnection) -> Relation:
        database.execute(f"SET timezone = {quote_literal(self.options.source_timezone)}")
        relation = Relation(database, self.layout.build_scan(list(self.files.values())), self.layout.columns)
        if self.layout.format == "parquet":
            relation.utc_columns = find_utc_parquet_columns(next(iter(self.files.values())).path)
        if self.options.unnest:
            relation.unnest_path(self.options.unnest)
        add_preset_columns(relation, self.options, self.file_name)
        return relation

    def build_validator(
        self, relation: Relation, store_zone: str, limits: DayLimits, *, is_sampled: bool
    ) -> RowValidator:
        binder = Binder(relation, self.options, self.file_name, separator=self.layout.separator, is_sampled=is_sampled)
        return build_row_validator(binder, self.options, store_zone, limits)

    def stream_rows(self, relation: Relation, validator: RowValidator) -> Iterator[pa.RecordBatch]:
        """Yield every row with its `file` and `status`. Ids are not yet checked or normalized."""
        paths = ", ".join(f"({number}, {quote_literal(file.path)})" for number, file in self.files.items())
        query = f"""
            SELECT tb_file AS file, {validator.build_select_list()}
            FROM {validator.build_query(relation.build_scan(), check_ids=False)}
            JOIN (VALUES {paths}) AS paths (tb_file, {PATH_COLUMN}) USING ({PATH_COLUMN})
        """
        relation.database.execute(f"SET timezone = {quote_literal(validator.source_zone)}")
        plain_cast_statuses = validator.plain_cast_statuses
        for batch in filter(len, stream_batches(relation.database, query, SCAN_BATCH_SIZE)):
            statuses = to_numpy(batch["status"])
            if statuses.max() >= 0 and np.isin(statuses, plain_cast_statuses).any():
                raise UnrepresentativeSampleError
            yield batch

    def reject_rows(self, relation: Relation, validator: RowValidator, file: EventFile, bad_rows: BadRows) -> None:
        """Scan `file` again, in order, and reject its invalid rows, except those of the table `skipped_users`."""
        database = relation.database
        database.execute(f"SET preserve_insertion_order = true; SET timezone = {quote_literal(validator.source_zone)}")
        scan = relation.build_scan(self.layout.build_scan([file]), with_row_numbers=True)
        members = (f"{quote_identifier(name)} := {relation.get_identifier(name)}" for name in self.layout.columns)
        result = database.execute(f"""
            SELECT tb_row, tb_status, {validator.build_invalid_value_sql()}, to_json(struct_pack({", ".join(members)}))
            FROM {validator.build_query(scan, check_ids=True)}
            WHERE tb_status >= 0 AND coalesce(tb_user, '') NOT IN (SELECT tb_user FROM skipped_users)
            ORDER BY tb_row {"" if bad_rows.output_path else "LIMIT 1"}
        """)
        locations = iterate_row_locations(file, self.layout)
        location = file.name
        located_row = 0
        for row_number, status, value, content in iter(result.fetchone, None):
            if row_number > located_row:
                location = next(islice(locations, row_number - located_row - 1, None), file.name)
                located_row = row_number
            bad_rows.reject_row(location, validator.format_error(status, value), content)
        database.execute("SET preserve_insertion_order = false")
