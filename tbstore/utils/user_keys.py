"""Decides which entity keys of a user's own Feast view identify a person, and so are subject to erasure."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache

from tbstore.errors import TbstoreError

USER_KEYS_TAG = "tbstore.user_keys"

_ID_SUFFIXES = {"id", "ids", "key", "code", "name", "no", "num", "number", "uuid", "sk", "pk"}
_NON_PERSON_NOUN = re.compile(
    r"(item|product|sku|stock|article|content|movie|video|page|url|keyword|query|category|topic|brand|campaign|ad|"
    r"creative|type|event|order|invoice|transaction|store|shop|merchant|warehouse|site|location|country|region|city|"
    r"zip|postcode|postal|channel|segment|plan|day|date|dummy)(id|code)?"
)


@lru_cache
def is_user_key(key_name: str) -> bool:
    """Return False if the last noun of `key_name` is known not to be a person. An unknown name is not left out."""
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", key_name)]
    nouns = [word for word in words if word not in _ID_SUFFIXES]
    return not (nouns and _NON_PERSON_NOUN.fullmatch(nouns[-1]))


def parse_user_keys_tag(view_name: str, join_keys: Iterable[str], tags: Mapping[str, str]) -> dict[str, bool]:
    """Return whether each of `join_keys` is a user key according to `tags`. The result is empty without the tag."""
    if USER_KEYS_TAG not in tags:
        return {}
    tagged_keys = {name.strip() for name in tags[USER_KEYS_TAG].split(",")} - {""}
    declared_keys = {name: name in tagged_keys for name in join_keys}
    if tagged_keys - declared_keys.keys():
        raise TbstoreError(
            f"The tag {USER_KEYS_TAG} of {view_name} must list some of its join keys ({', '.join(declared_keys)}); "
            f"got {tags[USER_KEYS_TAG]!r}."
        )
    return declared_keys


def select_user_keys(key_names: Iterable[str], declared_keys: Mapping[str, bool]) -> list[str]:
    """Return those of `key_names` that are user keys. `declared_keys` overrides what their names imply."""
    return [name for name in key_names if declared_keys.get(name, is_user_key(name))]
