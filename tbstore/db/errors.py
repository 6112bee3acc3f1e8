"""Translates the driver's errors to tbstore's, with a hint at the fix."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import psycopg

from tbstore.errors import QueryError, ServerError

CONNECTION_LOST_HINT = "\nThe connection to Postgres was lost. No work is left half done: run the command again."
HINTS_BY_SQLSTATE = {
    "08006": "\nA Citus worker was lost. No work is left half done: run the command again when it is back.",
    "42501": "\nThe store's owner can give this role privileges with `tbstore grant`.",
    "53100": "\nNothing was changed. Free some disk space on the server, and run the command again.",
}


@contextmanager
def translate_database_errors() -> Iterator[None]:
    try:
        yield
    except psycopg.Error as error:
        diagnostic = error.diag
        if diagnostic.message_primary is None or diagnostic.severity_nonlocalized == "FATAL":
            if isinstance(error, psycopg.OperationalError):
                raise ServerError(str(error).strip() + CONNECTION_LOST_HINT) from error
            raise QueryError(str(error).strip()) from error
        # The full text points into the statement. Without a position it only adds a PL/pgSQL call stack.
        parts = [diagnostic.message_primary, diagnostic.message_detail, diagnostic.message_hint]
        message = str(error) if diagnostic.statement_position else "\n".join(filter(None, parts))
        if re.match(r"operator does not exist: text \S+ (integer|bigint|numeric)", diagnostic.message_primary):
            message += "\nIds are text, so put them in quotes: user_id = '14911'."
        raise QueryError(message.strip() + HINTS_BY_SQLSTATE.get(error.sqlstate or "", "")) from error
