"""The hashes that identify a pushed event. They are stored, and migration 0006 computes the same ones."""

import hashlib
import struct

DERIVED_ID_FIELDS = struct.Struct(">qdi")  # The time since Postgres's epoch, the value, and the rank among equal rows.


def _compute_md5(content: bytes) -> bytes:
    return hashlib.md5(content, usedforsecurity=False).digest()


def derive_event_id(fields: bytes, attributes: str) -> int:
    """Return the id of an event that was sent without one. `fields` are packed as DERIVED_ID_FIELDS."""
    return int.from_bytes(_compute_md5(fields + attributes.encode())[:8], signed=True)


def hash_event_type(event_type: str) -> int:
    """An event's pair_hash is this XOR `hash_item`."""
    return int.from_bytes(_compute_md5(event_type.encode())[:8], signed=True)


def hash_item(item: str) -> int:
    return int.from_bytes(_compute_md5(item.encode())[8:], signed=True)
