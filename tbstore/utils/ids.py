"""Normalizes ids in the same way for loads and for every lookup."""

import re
import unicodedata
from collections.abc import Collection

NO_ITEM = "(none)"
# An index entry holds an item and an event type together, in about 2,700 bytes.
MAX_ID_BYTES = 1000
NOT_SET = "(not set)"  # Google Analytics
# What programs write for a missing value.
NULL_MARKERS = frozenset(
    {"", "none", "null", "(null)", "nan", "undefined", "nil", "n/a", "#n/a", "<na>", "\\n", "[object object]", NOT_SET}
)
# What shops and trackers write for a visitor who has no id.
_PLACEHOLDER_WORDS = (
    "anon|(anonymous|guest|unknown)( user| customer| visitor)?|guest checkout|walk in( customer)?|unidentified|missing"
    "|not (set|provided|logged in|signed in)|logged out|no user|none|null|undefined"
).replace(" ", "[-_. ]?")
# It matches lower-case text, both in Python and in DuckDB.
PLACEHOLDER_USER_ID_PATTERN = re.compile(
    rf"[(<\[{{]?({_PLACEHOLDER_WORDS})[)>\]}}]?|__({_PLACEHOLDER_WORDS})__|\[deleted\]|--?|\?|0{{32}}"
)
# The advertising id of a phone on which tracking is off.
NIL_UUID = "00000000-0000-0000-0000-000000000000"

_INTEGER_AS_FLOAT = re.compile(r"-?(0|[1-9][0-9]*)\.0")


def normalize_id(raw: object) -> str:
    """Apply Unicode NFC, and strip whitespace and the `.0` that pandas writes after an integer."""
    text = unicodedata.normalize("NFC", str(raw).strip())
    return text[:-2] if text.endswith(".0") and _INTEGER_AS_FLOAT.fullmatch(text) else text


def normalize_user_id(raw: object) -> str | None:
    user = normalize_id(raw)
    # R writes NA. In lower case it could be a name.
    return None if user.lower() in NULL_MARKERS or user in ("NA", NIL_UUID) else user


def normalize_event_user_id(raw: object, placeholder_ids: Collection[str] = ()) -> str | None:
    """Return None for a placeholder too. A store can hold one from an earlier version, so erasure accepts them."""
    user = normalize_user_id(raw)
    lowercase_user = (user or "").lower()
    return None if lowercase_user in placeholder_ids or PLACEHOLDER_USER_ID_PATTERN.fullmatch(lowercase_user) else user


def normalize_item(raw: object) -> str:
    # A word such as "null" stays an item, because people search for it.
    item = "" if raw is None else normalize_id(raw)
    return NO_ITEM if item in ("", NOT_SET) else item


def normalize_event_type(raw: object) -> str:
    return unicodedata.normalize("NFKC", normalize_id(raw)).lower()
