"""Queries on the private tables of keyword profiles.

The command line imports this module at start-up, so it imports Arrow only where it copies rows.
"""

from __future__ import annotations

from collections.abc import Iterable
from datetime import date
from typing import TYPE_CHECKING, Any

from psycopg.types.json import Jsonb

from tbstore.db.connection import Connection, Transaction, fetch_scalar, vacuum_tables

if TYPE_CHECKING:
    import pyarrow as pa

    from tbstore.db.snapshot import Snapshot

VOCABULARY_TABLE = "tb_private.keyword_vocabulary"
EDGES_TABLE = "tb_private.keyword_edges"
ADS_TABLE = "tb_private.keyword_ads"
PROFILES_TABLE = "tb_private.keyword_profiles"


def upsert_event_types(
    connection: Connection, search: str, click: str, impression: str | None, conversion: str | None
) -> None:
    columns = "search_event, click_event, impression_event, conversion_event"
    connection.execute(
        f"INSERT INTO tb_private.keyword_settings ({columns}) VALUES (%s, %s, %s, %s) "
        f"ON CONFLICT (only_row) DO UPDATE SET ({columns}, changed_at) = (%s, %s, %s, %s, DEFAULT)",
        [search, click, impression, conversion] * 2,
    )


def refresh_statistics(connection: Connection, published_day: date) -> None:
    connection.execute("CALL tb_private.on_refresh_keywords(%s)", [published_day])


def vacuum_statistics(connection: Connection) -> None:
    vacuum_tables(connection, "tb_private.published_user_keywords", "tb_private.published_keyword_users")


def read_change_token(connection: Connection, model_kind: str) -> tuple[Any, ...]:
    """Return a value that changes with each new model of `model_kind`, each refresh and each inventory load."""
    query = (
        "SELECT (SELECT max(model_id) FROM tb_private.models WHERE kind = %s), "
        "(SELECT refreshed_at FROM tb.settings), (SELECT changed_at FROM tb.keyword_settings)"
    )
    return connection.execute(query, [model_kind]).fetchall()[0]


def replace_inventory_rows(transaction: Transaction, table: str, rows: pa.Table) -> None:
    """Replace the contents of `table`, which is VOCABULARY_TABLE, EDGES_TABLE or ADS_TABLE."""
    from tbstore.db.copy import copy_arrow

    transaction.execute(f"DELETE FROM {table}")
    copy_arrow(transaction, f"{table} ({', '.join(rows.column_names)})", rows)
    transaction.execute(f"ANALYZE {table}")
    transaction.execute("UPDATE tb_private.keyword_settings SET changed_at = clock_timestamp()")


def replace_edges(transaction: Transaction, edges: pa.Table, searches_before: date | None) -> int:
    """Replace the graph, and return its edge count.

    `searches_before` is the exclusive end of the searches that `edges` was derived from, if there were any.
    """
    replace_inventory_rows(transaction, EDGES_TABLE, edges)
    transaction.execute("UPDATE tb_private.keyword_settings SET graph_searches_before = %s", [searches_before])
    # Delete built edges between keywords that only the previous graph contained.
    transaction.execute("CALL tb_private.delete_orphan_keyword_edges()")
    return fetch_scalar(transaction, f"SELECT count(*) FROM {EDGES_TABLE}")


def read_graph_searches_before(snapshot: Snapshot) -> date | None:
    return snapshot.fetch_table("SELECT graph_searches_before FROM tb_private.keyword_settings")[0][0].as_py()


def read_build_options(connection: Connection) -> dict[str, Any]:
    return fetch_scalar(connection, "SELECT build_options FROM tb_private.keyword_settings")


def update_build_options(connection: Connection, options: dict[str, Any]) -> None:
    connection.execute("UPDATE tb_private.keyword_settings SET build_options = %s", [Jsonb(options)])


def replace_profiles(transaction: Transaction, batches: Iterable[pa.RecordBatch]) -> None:
    """Replace all profiles. The columns are user_key, as_of, keywords and gains, the last two as array literals."""
    from tbstore.db.copy import copy_arrow

    transaction.execute(f"DELETE FROM {PROFILES_TABLE}")
    # One COPY for all batches would put the whole build under a statement_timeout.
    for batch in batches:
        copy_arrow(transaction, f"{PROFILES_TABLE} (user_key, as_of, keywords, gains)", [batch])


def count_profiles(connection: Connection) -> tuple[int, int]:
    """Return the number of profiles, and the total number of keywords in them."""
    query = f"SELECT count(*), coalesce(sum(cardinality(gains)), 0)::bigint FROM {PROFILES_TABLE}"
    [(profile_count, keyword_count)] = connection.execute(query)
    return profile_count, keyword_count


def analyze_profiles(connection: Connection) -> None:
    connection.execute(f"ANALYZE {PROFILES_TABLE} (user_key)")


def replace_evaluation(transaction: Transaction, rows: list[dict[str, Any]]) -> None:
    """Replace the rows of tb.keyword_evaluation, which then lists them in the order of `rows`."""
    # Two concurrent evaluations would otherwise mix their rows.
    transaction.execute("LOCK TABLE tb_private.keyword_evaluation IN SHARE ROW EXCLUSIVE MODE")
    transaction.execute("DELETE FROM tb_private.keyword_evaluation")
    statement = f"COPY tb_private.keyword_evaluation (row_index, {', '.join(rows[0])}) FROM STDIN"
    with transaction.cursor().copy(statement) as copy:
        for index, row in enumerate(rows):
            copy.write_row([index, *row.values()])
