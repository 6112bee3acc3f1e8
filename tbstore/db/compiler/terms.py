"""Typed SQL expressions, and the quoting of users' text in them."""

from typing import Literal, NamedTuple

from psycopg import sql

DataType = Literal["bigint", "float8", "text", "boolean", "date", "text[]", "float8[]", "unknown"]  # A NULL is unknown.
NUMBER_TYPES = ("bigint", "float8")


class Term(NamedTuple):
    sql: str  # Needs no parentheses as an operand.
    data_type: DataType


def quote_literal(text: str) -> str:
    return sql.Literal(text).as_string().strip()


def quote_identifier(name: str) -> str:
    return sql.Identifier(name).as_string()


def extract_json_field(document: str, name: str, data_type: DataType) -> Term:
    """Return the field `name` of the jsonb expression `document`."""
    return Term(f"({document} ->> {quote_literal(name)})::{data_type}", data_type)
