"""The Feast adapter: its online store, offline store, engine and data source, over `tbstore.features`."""
