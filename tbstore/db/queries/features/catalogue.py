"""Item names and categories, and the category tree."""

from collections.abc import Iterable

from tbstore.db.connection import Connection, Transaction, is_owner

_UPSERT_ITEMS = """
INSERT INTO tb_private.items AS stored SELECT * FROM pg_temp.incoming ON CONFLICT (item) DO UPDATE
SET name = coalesce(excluded.name, stored.name), levels = coalesce(nullif(excluded.levels, '{}'), stored.levels)
"""
_UPSERT_TREE_NODES = """
INSERT INTO tb_private.tree_nodes AS stored SELECT * FROM pg_temp.incoming ON CONFLICT (node) DO UPDATE
SET levels = coalesce(nullif(excluded.levels, '{}'), stored.levels)
"""


def _stage_rows(transaction: Transaction, table: str, rows: Iterable[tuple[object, ...]]) -> None:
    """Copy `rows` into pg_temp.incoming, which has the columns of `table`."""
    transaction.execute(f"CREATE TEMPORARY TABLE incoming (LIKE {table}) ON COMMIT DROP")
    with transaction.cursor().copy("COPY pg_temp.incoming FROM STDIN") as copy:
        for row in rows:
            copy.write_row(row)


def upsert_items(
    transaction: Transaction, items: Iterable[tuple[str, str | None, list[str]]], *, replace: bool
) -> None:
    """Upsert (item, name, levels) rows. A null name or empty levels keep the stored value, unless `replace` is set."""
    _stage_rows(transaction, "tb_private.items", items)
    if replace:
        transaction.execute("DELETE FROM tb_private.items")
    transaction.execute(_UPSERT_ITEMS)


def upsert_tree_nodes(transaction: Transaction, nodes: Iterable[tuple[str, list[str]]], *, replace: bool) -> None:
    """Upsert (node, levels) rows. With `replace`, delete the stored tree first."""
    _stage_rows(transaction, "tb_private.tree_nodes", nodes)
    if replace:
        transaction.execute("DELETE FROM tb_private.tree_nodes")
    transaction.execute(_UPSERT_TREE_NODES)


def derive_catalogue(transaction: Transaction) -> None:
    """Rebuild the tables behind tb.items and tb.item_categories from the stored items and tree."""
    transaction.execute("CALL tb_private.derive_catalogue()")


def analyze_catalogue(connection: Connection) -> None:
    """Update planner statistics. Call it after the commit: Citus cannot analyze a reference table where it wrote it."""
    if is_owner(connection):
        connection.execute("ANALYZE tb_private.item_names, tb_private.item_categories")
