"""Error messages for names and options that users write in a file."""

from __future__ import annotations

import tomllib
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tbstore.errors import TbstoreError

if TYPE_CHECKING:
    from pydantic import ValidationError

MAX_LISTED_CHOICES = 30


def suggest_choice(name: str, choices: Collection[str], plural_noun: str) -> str:
    """Return a sentence with the choice that is closest to `name`, or else with all `choices`."""
    if matches := get_close_matches(name, choices, 1):
        return f"Did you mean {matches[0]!r}?"
    ellipsis = ", ..." if len(choices) > MAX_LISTED_CHOICES else ""
    return f"The {plural_noun} are: {', '.join(list(choices)[:MAX_LISTED_CHOICES]) or 'none'}{ellipsis}"


def check_keys(keys: Iterable[str], valid_keys: Collection[str]) -> None:
    for key in sorted(set(keys) - set(valid_keys)):
        raise ValueError(f"there is no option {key!r}. {suggest_choice(key, valid_keys, 'options')}")


def format_validation_error(error: ValidationError) -> str:
    """Omit the input values that pydantic's own text quotes, because one may be a password."""
    messages = []
    for detail in error.errors():
        key_path = ".".join(map(str, detail["loc"]))
        message = detail["msg"].removeprefix("Value error, ")
        messages.append(f"{key_path}: {message}" if key_path else message)
    return "; ".join(messages)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeError) as error:
        raise TbstoreError(f"{path} is not TOML: {error}") from None
