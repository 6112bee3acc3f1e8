"""Queries on the server's state, which connections and snapshots both run."""

HAS_CITUS = "SELECT EXISTS (SELECT FROM pg_extension WHERE extname = 'citus')"
# The second query can run only where the first is true.
DISTRIBUTION_CHECKS = [
    HAS_CITUS,
    "SELECT EXISTS (SELECT FROM pg_dist_partition WHERE logicalrelid = to_regclass('tb_private.users'))",
]
# Managed servers set timeouts for interactive use, which a load or a refresh outlasts. Those in the URL still apply.
TIMEOUTS = """
SELECT name FROM pg_settings WHERE setting <> '0' AND source <> 'client'
    AND name IN ('statement_timeout', 'lock_timeout', 'idle_in_transaction_session_timeout', 'transaction_timeout')
"""
