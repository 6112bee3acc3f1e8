"""The online read path, without I/O: which statements a read executes, and how their rows become its result.

`plan_read` is a generator that yields each statement and receives its rows, so the synchronous and the asynchronous
driver in `reader.py` share all of it.
"""

from collections.abc import Generator, Sequence
from typing import Any, Protocol

from tbstore.errors import ServerError, StaleDefinitionError
from tbstore.features.views.definition import ROW_NUMBER, View

Row = tuple[Any, ...]
KeyColumns = list[list[Any]]  # One list for each key, all of the same length.
Statement = tuple[bytes, list[Any]]  # A query with $n placeholders, and its parameters.
LookupResult = list[Row | None]  # For each requested key, its row or None.

MAX_READ_ATTEMPTS = 100
SELECT_USER_KEYS = b"SELECT tb.user_keys($1)"
WAIT_BEFORE_RETRY = b"SELECT pg_sleep(0.01)"


class Lookup(Protocol):
    """A query for rows by key."""

    is_sharded_by_user: bool  # If set, the first key column is user_id.

    def build_statement(self, keys: KeyColumns, user_keys: list[int] | None) -> Statement:
        """Return the statement for `keys`. On Citus, `user_keys` has the user key of each user_id.

        Unless there is exactly one key, the last column of each row must be the 1-based index of its key.
        """

    def get_published_day(self, row: Row) -> str | None:
        """Return the published day that `row` belongs to, or None if refreshes do not write it."""


LookupRequest = tuple[Lookup, KeyColumns]
ReadPlan = Generator[Statement, list[Row], list[LookupResult]]


class ViewLookup:
    """The lookup of some `fields` of a `view`. A row starts with those fields, followed by as_of.

    If the view has an active_relation, this reads only that, and `fallback` reads all rows for the remaining keys.
    """

    def __init__(self, view: View, fields: Sequence[str], *, is_fallback: bool = False) -> None:
        self.view = view
        self.fields = list(fields)
        self.is_sharded_by_user = view.keys[0] == "user_id" and not view.is_realtime  # That is on the coordinator.
        self.fallback: ViewLookup | None = None
        if view.online.active_relation and not is_fallback:
            self.fallback = ViewLookup(view, fields, is_fallback=True)
        self._queries: dict[tuple[bool, bool], bytes] = {}

    def build_request(self, key_columns: Sequence[Sequence[Any]]) -> LookupRequest:
        """Return the request for `key_columns`, which have a caller's raw values in the order of the view's keys."""
        return self, self.view.normalize_keys(key_columns)

    def build_statement(self, keys: KeyColumns, user_keys: list[int] | None) -> Statement:
        is_batch = len(keys[0]) != 1
        is_routed = user_keys is not None
        query = self._queries.get((is_batch, is_routed))
        if query is None:
            query = self._queries[is_batch, is_routed] = self._build_query(is_batch, is_routed).encode()
        columns = keys if user_keys is None else [*keys, user_keys]
        return query, columns if is_batch else [column[0] for column in columns]

    def _build_query(self, is_batch: bool, is_routed: bool) -> str:
        """Return the query. A single key is passed as scalars, so that Citus can route it to one shard."""
        key_count = len(self.view.keys)
        key_names = self.view.key_list
        select_list = self.view.build_select_list([*self.fields, "as_of"])
        if build_check := self.view.online.build_schema_check:
            select_list += f", {build_check(field for field in self.fields if field != 'as_of')}"
        if is_batch:
            arrays = ", ".join(f"${index + 1}::text[]" for index in range(key_count))
            request = f"unnest({arrays}) WITH ORDINALITY AS r ({key_names}, {ROW_NUMBER})"
            select_list += f", r.{ROW_NUMBER}"
            user_key = f"ANY(${key_count + 1}::bigint[])"
        else:
            scalars = ", ".join(f"${index + 1}::text" for index in range(key_count))
            request = f"(SELECT {scalars}) AS r ({key_names})"
            user_key = f"${key_count + 1}::bigint"
        joins = self.view.build_online_joins(user_key if is_routed else None, is_active_only=self.fallback is not None)
        return f"SELECT {select_list} FROM {request} {joins}"

    def check_schema(self, row: Row) -> None:
        if self.view.online.build_schema_check and not row[len(self.fields) + 1]:
            raise StaleDefinitionError(f"The columns of the view {self.view.name} have changed")

    def get_as_of(self, row: Row) -> str:
        return row[len(self.fields)]

    def get_published_day(self, row: Row) -> str | None:
        return self.get_as_of(row) if self.view.follows_refresh else None


def needs_transaction(requests: Sequence[LookupRequest], is_distributed: bool) -> bool:
    """Return whether the plan must run in a REPEATABLE READ transaction to see a single published day."""
    return len(requests) > 1 and not is_distributed


def plan_read(requests: Sequence[LookupRequest], is_distributed: bool) -> ReadPlan:
    """Yield the statements for `requests`, receive the rows of each, and return one result for each request."""
    for _ in range(MAX_READ_ATTEMPTS):
        results = []
        # Citus has no snapshot across shards, and they commit a refresh one after another.
        can_mix_days = is_distributed
        for lookup, keys in requests:
            user_keys = None
            if is_distributed and lookup.is_sharded_by_user:
                [(user_keys,)] = yield SELECT_USER_KEYS, [keys[0]]
            rows = yield lookup.build_statement(keys, user_keys)
            if rows and isinstance(lookup, ViewLookup):
                lookup.check_schema(rows[0])
            result = _align_rows(rows, len(keys[0]))
            if len(rows) < len(result) and isinstance(lookup, ViewLookup) and lookup.fallback:
                yield from _fill_missing_rows(result, lookup.fallback, keys, user_keys)
                can_mix_days = True  # A refresh can commit between the two statements.
            results.append(result)
        if not can_mix_days or _count_published_days(requests, results) <= 1:
            return results
        yield WAIT_BEFORE_RETRY, []
    raise ServerError("Some Citus workers have not yet committed the last refresh. Try again shortly.")


def _fill_missing_rows(
    result: LookupResult, fallback: Lookup, keys: KeyColumns, user_keys: list[int] | None
) -> Generator[Statement, list[Row], None]:
    """Look up the `keys` that have no row in `result` with `fallback`, and store their rows there."""
    missing_indices = [index for index, row in enumerate(result) if row is None]
    missing_keys = [[column[index] for index in missing_indices] for column in keys]
    missing_user_keys = user_keys and [user_keys[index] for index in missing_indices]
    rows = yield fallback.build_statement(missing_keys, missing_user_keys)
    for index, row in zip(missing_indices, _align_rows(rows, len(missing_indices)), strict=True):
        result[index] = row


def _align_rows(rows: list[Row], key_count: int) -> LookupResult:
    if key_count == 1:
        return [rows[0] if rows else None]
    result: LookupResult = [None] * key_count
    for row in rows:
        result[row[-1] - 1] = row
    return result


def _count_published_days(requests: Sequence[LookupRequest], results: list[LookupResult]) -> int:
    days = {
        lookup.get_published_day(row)
        for (lookup, _), result in zip(requests, results, strict=True)
        for row in result
        if row is not None
    }
    return len(days - {None})
