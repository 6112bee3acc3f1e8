"""The `tbstore` group, with the options and error handling that all commands share."""

from __future__ import annotations

import codecs
import errno
import io
import logging
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

import tbstore
from tbstore.errors import TbstoreError
from tbstore.utils.progress import log

if TYPE_CHECKING:
    from tbstore.store import Store

Callback = TypeVar("Callback", bound=Callable[..., Any])


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno > logging.INFO else ""
        # Look up sys.stderr for each record, because a progress bar replaces it to print above itself.
        print(prefix + record.getMessage(), file=sys.stderr)


def _configure_stdout_encoding() -> None:
    """Escape the characters that stdout cannot encode. ASCII means an unset locale, as under cron: use UTF-8."""
    if not isinstance(sys.stdout, io.TextIOWrapper):
        return
    encoding = codecs.lookup(sys.stdout.encoding).name
    if encoding != "utf-8":
        sys.stdout.reconfigure(encoding="utf-8" if encoding == "ascii" else encoding, errors="backslashreplace")


class _RootGroup(click.Group):
    """Sends log records to stderr, and prints expected errors without a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        _configure_stdout_encoding()
        handler = _StderrHandler()
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        log.propagate = False
        try:
            return super().invoke(ctx)
        except (TbstoreError, OSError, UnicodeError) as error:
            if getattr(error, "errno", None) == errno.EPIPE:
                raise
            raise click.ClickException(str(error)) from error
        finally:
            log.removeHandler(handler)
            log.setLevel(logging.NOTSET)
            log.propagate = True


def _save_db_option(ctx: click.Context, _: click.Parameter, db: str | None) -> None:
    if db == "":  # An unset shell variable must not select the default store.
        raise click.BadParameter("expected a URL or a directory; got an empty string.")
    if db is not None:
        ctx.meta["db"] = db


def add_db_option(command: Callback) -> Callback:
    """Add --db. Groups and commands both have it, so it may come before or after the command's name."""
    return click.option(
        "--db",
        metavar="URL|DIRECTORY",
        expose_value=False,
        callback=_save_db_option,
        help="The store. Default: TBSTORE_DB, or else ./.tbstore.",
    )(command)


def get_db_option() -> str | None:
    return click.get_current_context().meta.get("db")


def open_store() -> Store:
    return tbstore.connect(get_db_option())


@click.group(cls=_RootGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@add_db_option
@click.version_option(package_name="tbstore")
def main() -> None:
    """A SQL feature store for behavioural targeting. To see it work, run `tbstore demo`."""
