"""The parts of the online store, which converts Feast requests to lookups and their rows to protobufs."""
