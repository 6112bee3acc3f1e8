"""Reads and validates tbstore.toml, the config file of `tbstore run`."""

import inspect
import re
from collections.abc import Collection
from datetime import time
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, field_validator, model_validator

from tbstore.errors import TbstoreError
from tbstore.events.options import FIELDS_BY_OPTION, LoadOptions, OnOverlap
from tbstore.keywords.defaults import LEARNERS
from tbstore.targeting.options import RECIPES
from tbstore.utils.validation import check_keys, format_validation_error, read_toml

SINCE_PLACEHOLDER = "{since}"
# A source's name is its section's name, and build_load_options derives the other.
_INTERNAL_OPTIONS = ("source", "is_timezone_explicit")
LOAD_KEYS = [
    *(name for name in inspect.signature(LoadOptions).parameters if name not in _INTERNAL_OPTIONS),
    *FIELDS_BY_OPTION,
]
# The command-line options whose config key is not simply their name.
CONFIG_TEXT_BY_OPTION = {
    "--add": '`on_overlap = "add"`',
    "--replace": '`on_overlap = "replace"`',
    "--source": "a separate `[sources.NAME]` section",
    "--no-normalise": "`normalise`",
}
# The first alternative matches a whole command in backticks, so that its options are left as they are.
CLI_OPTION = re.compile(r"`[^`]*`|--source NAME|(?<!\S)--(?P<name>[a-z][a-z-]*)")


def _check_choice(value: str, choices: Collection[str]) -> str:
    if value not in choices:
        raise ValueError(f"must be one of {', '.join(choices)}; got {value!r}")
    return value


class _Section(BaseModel):
    """A TOML table that rejects unknown keys."""

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, table: object) -> object:
        if isinstance(table, dict):
            check_keys(table, cls.model_fields)
        return table

    def get_arguments(self) -> dict[str, Any]:
        """Return the keys that the file sets, as keyword arguments. The callee supplies the defaults."""
        return self.model_dump(exclude_unset=True)


class SettingsConfig(_Section):
    """The parameters of `Store.init`."""

    timezone: str | None = None
    decay: float | None = None
    period_days: int | None = None
    history_days: int | None = None
    keep_days: int | None = None


class TrainConfig(_Section):
    """The options of `Store.train`."""

    recipe: str | None = None
    views: list[str] | str | None = None
    techniques: list[str] | None = None
    normalise: bool | None = None
    top_k: PositiveInt | None = None
    split: Literal["time", "users"] | None = None
    seed: int | None = None
    shuffle_labels: bool | None = None
    dry_run: bool | None = None

    @field_validator("recipe")
    @classmethod
    def _check_recipe(cls, recipe: str) -> str:
        return _check_choice(recipe, RECIPES)


class KeywordTrainingConfig(_Section):
    """The parameters of `Store.train_keywords`."""

    search_event: str | None = None
    click_event: str | None = None
    impression_event: str | None = None
    conversion_event: str | None = None
    learner: str | None = None
    horizon: PositiveInt | None = None
    cutoffs: PositiveInt | None = None

    @field_validator("learner")
    @classmethod
    def _check_learner(cls, learner: str) -> str:
        return _check_choice(learner, LEARNERS)


class KeywordProfilesConfig(_Section):
    """The parameters of `Store.build_keyword_profiles`."""

    size: PositiveInt | None = None
    max_bytes: PositiveInt | None = None
    min_lift: float | None = Field(default=None, allow_inf_nan=False)

    @model_validator(mode="after")
    def _check_limits(self) -> Self:
        if self.size is not None and self.max_bytes is not None:
            raise ValueError(
                f"size and max_bytes are mutually exclusive; got size={self.size}, max_bytes={self.max_bytes}"
            )
        return self


class SourceConfig(BaseModel):
    """A `[sources.NAME]` table. Its other keys are options of `Store.load`."""

    model_config = ConfigDict(extra="allow")

    files: str | list[str] | None = None
    table: str | None = None
    query: str | None = None
    on_overlap: OnOverlap | None = None
    force: bool = False
    keep_events: bool = False
    late_days: int = Field(3, ge=0)
    bad_rows: Path | None = None

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, table: object) -> object:
        if isinstance(table, dict):
            table = {key.replace("-", "_"): value for key, value in table.items()}
            check_keys(table, [*cls.model_fields, *LOAD_KEYS])
        return table

    @model_validator(mode="after")
    def _check_input(self) -> Self:
        input_keys = [key for key in ("files", "table", "query") if getattr(self, key) is not None]
        if len(input_keys) != 1:
            raise ValueError(f"set exactly one of files, table and query; got {' and '.join(input_keys) or 'none'}")
        if self.files is None and self.on_overlap not in (None, "replace"):
            raise ValueError(
                f"a table or query is read again on each run, so on_overlap must be 'replace'; got {self.on_overlap!r}"
            )
        return self

    @property
    def options(self) -> dict[str, Any]:
        """The arguments for `build_load_options`. All are text, except attribute specs, which may be collections."""
        attribute_keys = {*FIELDS_BY_OPTION, *FIELDS_BY_OPTION.values()}
        extra_keys = self.model_extra or {}
        options = {key: value if key in attribute_keys else str(value) for key, value in extra_keys.items()}
        return options | {"keep_events": self.keep_events}


class RunConfig(_Section):
    """The whole file."""

    db: str | None = Field(None, repr=False)  # It may contain a password.
    daily_at: time = time(3)
    retrain_days: int = Field(7, ge=0)
    train: TrainConfig = TrainConfig()
    train_keywords: KeywordTrainingConfig = KeywordTrainingConfig()
    keyword_profiles: KeywordProfilesConfig = KeywordProfilesConfig()
    feast_repo: Path | None = None
    settings: SettingsConfig = SettingsConfig()
    sources: dict[str, SourceConfig] = {}
    views: dict[str, Any] = {}  # `tbstore apply` checks them.
    _path: Path

    @property
    def path(self) -> Path:
        return self._path

    @property
    def base_directory(self) -> Path:
        """The config file's directory. Relative paths start here, and not in the scheduler's working directory."""
        return self._path.parent

    @property
    def store_location(self) -> str | None:
        if self.db is None or "://" in self.db:
            return self.db
        return str(self.base_directory / Path(self.db).expanduser())


def translate_cli_options(message: str) -> str:
    """Replace the command-line options in `message`, which `tbstore run` does not take, with their config keys."""
    sections: list[type[BaseModel]] = [SourceConfig, TrainConfig, KeywordTrainingConfig, KeywordProfilesConfig]
    config_keys = set(LOAD_KEYS).union(*(section.model_fields for section in sections))

    def translate_option(match: re.Match[str]) -> str:
        key = (match["name"] or "").replace("-", "_")
        if key in config_keys:
            return f"`{key}`"
        return CONFIG_TEXT_BY_OPTION.get(match[0].removesuffix(" NAME"), match[0])

    return CLI_OPTION.sub(translate_option, message)


def read_config(path: Path) -> RunConfig:
    try:
        config = RunConfig.model_validate(read_toml(path))
    except FileNotFoundError:
        raise TbstoreError(f"There is no config file at {path}. `tbstore run --help` shows an example.") from None
    except ValidationError as error:
        raise TbstoreError(f"{path}: {format_validation_error(error)}") from None
    config._path = path.absolute()
    return config
