"""A SQLAlchemy plug-in that connects Feast's SQL registry to the store, so feature_store.yaml needs no password."""

from typing import Any

from sqlalchemy import URL, CreateEnginePlugin

from tbstore.db.connection import connect_to_url
from tbstore.db.database import Database
from tbstore.serving.config import resolve_db_setting

REGISTRY_SCHEMA = "tb_feast"


class RegistryPlugin(CreateEnginePlugin):
    def __init__(self, url: URL, kwargs: dict[str, Any]) -> None:
        database = Database(resolve_db_setting(kwargs.pop("tbstore_db")))
        kwargs["creator"] = lambda: connect_to_url(database.url, autocommit=False)
        kwargs["pool_pre_ping"] = True
        kwargs["execution_options"] = {"schema_translate_map": {None: REGISTRY_SCHEMA}}

    def update_url(self, url: URL) -> URL:
        return url
