"""The `db` setting of feature_store.yaml."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from feast.repo_config import FeastConfigBaseModel, RepoConfig
from pydantic import Field, field_validator

from tbstore.db.connection import Connection, connect_to_url, parse_location, resolve_url
from tbstore.db.errors import translate_database_errors
from tbstore.errors import ServerError

# Feast would expand ${NAME} itself, and then print the password with the rest of its configuration.
ENVIRONMENT_PREFIX = "env:"


def resolve_db_setting(db: str) -> str:
    """Return the URL or directory that `db` names, directly or as `env:VARIABLE`.

    An embedded store must already exist. Feast changes the working directory, so a relative path would otherwise
    create an empty store in the repo.
    """
    variable = db.removeprefix(ENVIRONMENT_PREFIX) if db.startswith(ENVIRONMENT_PREFIX) else None
    location = os.environ.get(variable, "") if variable else db
    if location.startswith("${") or not location:
        raise ServerError(
            f"Set {variable or 'TBSTORE_DB'} to the store's URL or directory: db in feature_store.yaml refers to it."
        )
    server = parse_location(location)
    if isinstance(server, str):
        return server
    if not server.exists:
        raise ServerError(
            f"There is no store in {server.directory}. Set its absolute path in feature_store.yaml or TBSTORE_DB."
        )
    return str(server.directory)


class StoreConfig(FeastConfigBaseModel):
    db: str = Field(repr=False)

    _validate_db = field_validator("db")(resolve_db_setting)


def select_store_config(config: RepoConfig) -> StoreConfig:
    """Return the settings for online reads from Postgres: with an external online store, the offline store's."""
    online_config = config.online_store
    return online_config if isinstance(online_config, StoreConfig) else config.offline_store


@contextmanager
def open_store_connection(config: StoreConfig) -> Iterator[Connection]:
    with translate_database_errors(), connect_to_url(resolve_url(config.db)) as connection:
        yield connection
