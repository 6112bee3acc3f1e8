"""Runs the migrations and applies the changed SQL files, all in one transaction."""

from typing import cast

import sqlalchemy
from alembic import context

from tbstore.db import schema
from tbstore.db.connection import Transaction, connect_to_url, resolve_url

url = context.config.attributes.get("url") or resolve_url(None)
engine = sqlalchemy.create_engine(
    "postgresql+psycopg://",
    creator=lambda: connect_to_url(url, autocommit=False),
    poolclass=sqlalchemy.NullPool,
)

with engine.begin() as connection:
    transaction = cast(Transaction, connection.connection.driver_connection)
    is_distributed = schema.begin_upgrade(transaction, distribute=context.config.attributes.get("distribute", False))
    context.configure(connection=connection, version_table_schema="tb_private")
    context.run_migrations()
    schema.finish_upgrade(transaction, is_distributed=is_distributed)
