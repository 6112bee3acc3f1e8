"""Renames private routines, tables and columns. Renaming keeps their grants and what depends on them."""

from alembic import op

revision = "0008"
down_revision = "0007"

NEW_ROUTINE_NAMES = {
    "byte_weights": "compute_byte_weights",
    "category_features": "compute_category_features",
    "check_kept": "check_retention",
    "day_weight": "compute_day_weight",
    "decayed_sum": "sum_day_weights",
    "drop_pruned": "drop_pruned_partitions",
    "forget_keyword_edges": "delete_orphan_keyword_edges",
    "forget_pairs": "delete_orphan_pairs",
    "intensity": "compute_intensity",
    "interest_change": "compute_interest_change",
    "lock_writers": "acquire_write_lock",
    "packed_categories": "pack_categories",
    "packed_users": "pack_users",
    "pair_features": "compute_pair_features",
    "prune": "prune_history",
    "published_day": "get_published_day",
    "rates": "compute_rates",
    "refresh_categories": "on_refresh_categories",
    "refresh_keywords": "on_refresh_keywords",
    "run_lock": "get_run_lock_key",
    "unload": "unload_counts",
    "user_key": "compute_user_key",
    "users_to_publish": "pack_users_in_parallel",
    # The compiler generates these formulas. With such a name, the upgrade drops a function once nothing calls it.
    "nine_features": "nine_features_format_5",
    "second_count": "second_count_format_5",
    "window_counts": "window_counts_format_5",
}
ROUTINES = """
SELECT proname, oid::regprocedure::text, prokind = 'p' FROM pg_proc WHERE pronamespace = 'tb_private'::regnamespace
"""
STATEMENTS = [
    "ALTER TABLE tb_private.outside_views RENAME TO external_views",
    "ALTER TABLE tb_private.external_views RENAME outside_id TO external_view_id",
    "ALTER TABLE tb_private.external_views RENAME place TO address",
    "ALTER TABLE tb_private.outside_keys RENAME TO external_keys",
    "ALTER TABLE tb_private.external_keys RENAME outside_id TO external_view_id",
    "ALTER INDEX tb_private.outside_keys_by_user RENAME TO external_keys_by_user",
    "ALTER TABLE tb_private.keyword_evaluation RENAME place TO row_index",
]


def upgrade() -> None:
    for name, signature, is_procedure in op.get_bind().exec_driver_sql(ROUTINES).fetchall():
        if name in NEW_ROUTINE_NAMES:
            op.execute(
                f"ALTER {'PROCEDURE' if is_procedure else 'FUNCTION'} {signature} RENAME TO {NEW_ROUTINE_NAMES[name]}"
            )
            op.execute(f"DELETE FROM tb_private.sql_files WHERE name = 'tb_private.{name}'")
    for statement in STATEMENTS:
        op.execute(statement)
