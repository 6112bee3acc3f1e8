project: tbstore
provider: local
entity_key_serialization_version: 3

offline_store:
  type: tbstore.serving.offline.TbstoreOfflineStore
  # A postgresql:// URL, the folder of an embedded store, or env: and the variable that holds either.
  db: &db env:TBSTORE_DB

# Another store, such as Redis, can stand here. `feast materialize` then copies the published day to it.
online_store:
  type: tbstore.serving.online.TbstoreOnlineStore
  db: *db

batch_engine:
  type: tbstore.serving.engine.TbstoreEngine

# The SQL registry, in the store's tb_feast schema. The plug-in makes the connection.
registry:
  registry_type: sql
  path: "postgresql+psycopg://"
  serve_features_while_materializing: true
  sqlalchemy_config_kwargs:
    plugins: [tbstore]
    tbstore_db: *db
