"""What an erasure needs to reach saved files and users' own views, and a suppression list that loaders cannot alter."""

import re
import unicodedata

from alembic import op
from sqlalchemy import text

revision = "0009"
down_revision = "0008"

STATEMENTS = [
    # A row from an imported erasure list is pending until tb.erase has deleted the user's data.
    "ALTER TABLE tb_private.erased_users ADD is_pending boolean NOT NULL DEFAULT false",
    "CREATE INDEX erased_users_pending ON tb_private.erased_users (user_key) WHERE is_pending",
    # Set only where an entity key has several user ids, such as a sender and a recipient.
    "ALTER TABLE tb_private.feast_rows ADD other_user_keys bigint[]",
    "CREATE INDEX feast_rows_by_other_user ON tb_private.feast_rows USING gin (other_user_keys) "
    "WHERE other_user_keys IS NOT NULL",
    # Pending keys are salted hashes of what erasures have yet to delete outside Postgres.
    "ALTER TABLE tb_private.external_views DROP definition, ADD recorded_at timestamptz NOT NULL DEFAULT now(), "
    "ADD declared_keys jsonb NOT NULL DEFAULT '{}', ADD pending_item_keys bigint[] NOT NULL DEFAULT '{}'",
    "CREATE TABLE tb_private.saved_files (path text PRIMARY KEY, "
    "pending_user_keys bigint[] NOT NULL DEFAULT '{}', pending_item_keys bigint[] NOT NULL DEFAULT '{}')",
    "DROP PROCEDURE IF EXISTS tb_private.on_erase_keywords()",
]
GRANTEES = """
SELECT DISTINCT grantee::regrole::text FROM pg_class, aclexplode(relacl)
WHERE oid = CAST(:table AS regclass) AND privilege_type = :privilege AND grantee NOT IN (0, relowner)
"""
LOADER_STATEMENTS = [
    "REVOKE UPDATE, DELETE ON tb_private.erased_users FROM {role}",
    "REVOKE INSERT, UPDATE, DELETE ON tb_private.settings FROM {role}",
    "GRANT UPDATE (timezone, decay, period_days, history_days, keep_days, kept_from) ON tb_private.settings TO {role}",
    "GRANT EXECUTE ON PROCEDURE tb_private.acquire_write_lock TO {role}",
]
SERVER_STATEMENTS = [
    "GRANT SELECT (user_key) ON tb_private.erased_users TO {role}",
    "GRANT SELECT ON tb_private.external_views TO {role}",
    "GRANT INSERT (path) ON tb_private.saved_files TO {role}",
]

# Copies of the rules in tbstore.utils, so that later changes there do not change this revision.
ID_SUFFIXES = {"id", "ids", "key", "code", "name", "no", "num", "number", "uuid", "sk", "pk"}
NON_PERSON_NOUN = re.compile(
    r"(item|product|sku|stock|article|content|movie|video|page|url|keyword|query|category|topic|brand|campaign|ad|"
    r"creative|type|event|order|invoice|transaction|store|shop|merchant|warehouse|site|location|country|region|city|"
    r"zip|postcode|postal|channel|segment|plan|day|date|dummy)(id|code)?"
)
INTEGER_AS_FLOAT = re.compile(r"-?(0|[1-9][0-9]*)\.0")

ROW_BATCH_SIZE = 10_000
# Earlier releases set user_key only from a key named user_id.
SELECT_ENTITY_KEYS = """
SELECT project, feature_view, entity_key FROM tb_private.feast_rows
WHERE (project, feature_view, entity_key) > (:project, :feature_view, :entity_key)
ORDER BY project, feature_view, entity_key LIMIT :batch_size
"""
UPDATE_USER_KEYS = """
UPDATE tb_private.feast_rows SET (user_key, other_user_keys) = (
    SELECT keys[1], nullif(keys[2:], '{}') FROM (
        SELECT array_agg(tb_private.compute_user_key(id, :salt)) AS keys FROM unnest(CAST(:user_ids AS text[])) AS id
    ) AS computed
)
WHERE (project, feature_view, entity_key) = (:project, :feature_view, :entity_key)
"""
DELETE_ERASED_ROWS = """
DELETE FROM tb_private.feast_rows AS f WHERE user_key IN (SELECT user_key FROM tb_private.erased_users)
    OR EXISTS (SELECT FROM tb_private.erased_users AS e WHERE e.user_key = ANY(f.other_user_keys))
"""


def update_grants(table: str, privilege: str, statements: list[str]) -> None:
    """Run `statements` for each role that has `privilege` on `table`."""
    connection = op.get_bind()
    for (role,) in connection.execute(text(GRANTEES), {"table": table, "privilege": privilege}).all():
        for statement in statements:
            connection.exec_driver_sql(statement.format(role=role).replace("%", "%%"))


def is_user_key(key_name: str) -> bool:
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", key_name)]
    nouns = [word for word in words if word not in ID_SUFFIXES]
    return not (nouns and NON_PERSON_NOUN.fullmatch(nouns[-1]))


def normalize_id(raw: object) -> str:
    user_id = unicodedata.normalize("NFC", str(raw).strip())
    return user_id[:-2] if INTEGER_AS_FLOAT.fullmatch(user_id) else user_id


def decode_user_keys(entity_key: bytes) -> dict[str, str]:
    from feast.infra.key_encoding_utils import deserialize_entity_key
    from feast.type_map import feast_value_type_to_python_type

    decoded = deserialize_entity_key(entity_key)
    values = dict(zip(decoded.join_keys, map(feast_value_type_to_python_type, decoded.entity_values), strict=True))
    return {name: normalize_id(values[name]) for name in filter(is_user_key, values)}


def backfill_user_keys() -> None:
    connection = op.get_bind()
    salt = connection.exec_driver_sql("SELECT salt FROM tb_private.settings").scalar()
    last_row = {"project": "", "feature_view": "", "entity_key": b""}
    while rows := connection.execute(text(SELECT_ENTITY_KEYS), last_row | {"batch_size": ROW_BATCH_SIZE}).all():
        updates = []
        for row in rows:
            user_ids = decode_user_keys(row.entity_key)
            if user_ids.keys() - {"user_id"}:
                updates.append(row._asdict() | {"user_ids": list(user_ids.values()), "salt": salt})
        if updates:
            connection.execute(text(UPDATE_USER_KEYS), updates)
        last_row = rows[-1]._asdict()
    op.execute(DELETE_ERASED_ROWS)


def upgrade() -> None:
    for statement in STATEMENTS:
        op.execute(statement)
    update_grants("tb_private.erased_users", "DELETE", LOADER_STATEMENTS)
    update_grants("tb_private.feast_rows", "SELECT", SERVER_STATEMENTS)
    backfill_user_keys()
