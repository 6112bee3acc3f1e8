"""The packaged views and functions: one object in each file, as a Jinja template.

Postgres inlines a call of a SQL table function by itself. Citus plans a query before that happens, and refuses a SQL
function that reads a sharded table. So a file defines such a function with `create_table_function` and calls it as
`{{ tb.name(argument) }}`, which renders as a call on one server and as the function's query on Citus.
"""

from __future__ import annotations

import graphlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from typing import TYPE_CHECKING, Protocol

from tbstore.utils.bundled import PACKAGE_DIRECTORY

if TYPE_CHECKING:
    import jinja2

SQL_DIRECTORY = PACKAGE_DIRECTORY / "sql"


class CallFormatter(Protocol):
    """`format_function_call` for one kind of server."""

    def __call__(self, function_name: str, /, *arguments: str) -> str: ...


@dataclass(frozen=True)
class TableFunction:
    """A SQL function that reads tables. Its query must qualify every column, since it is also used as a subquery."""

    name: str
    parameters: list[str]  # Each is "NAME TYPE" or "NAME TYPE DEFAULT EXPRESSION".
    columns: str  # "NAME TYPE, ..."
    caller: Callable[..., str]  # Renders the query from one SQL expression for each parameter. Jinja sets this name.
    options: str = "PARALLEL SAFE"

    @property
    def is_by_user(self) -> bool:
        return "user_id" in self.columns.split()

    def render_definition(self, *, is_distributed: bool) -> str:
        parameters = ", ".join(self.parameters)
        columns = " ".join(self.columns.split())
        header = f"CREATE OR REPLACE FUNCTION {self.name}({parameters})\nRETURNS TABLE ({columns})"
        parameter_names = [parameter.split()[0] for parameter in self.parameters]
        if not is_distributed:
            query = self.caller(*parameter_names).rstrip()
            return f"{header} LANGUAGE sql STABLE {self.options}\nBEGIN ATOMIC{query};\nEND;"
        # Citus plans each statement of a PL/pgSQL function, so users can still call it.
        query = self._render_typed_query(parameter_names)
        body = f"#variable_conflict use_column\nBEGIN RETURN QUERY {query}; END"
        return f"{header} LANGUAGE plpgsql STABLE {self.options}\nAS $body$ {body} $body$;"

    def render_subquery(self, *arguments: str) -> str:
        """Return the query in parentheses, with positional `arguments` and the defaults of the other parameters."""
        expressions = []
        for index, parameter in enumerate(self.parameters):
            declaration, _, default = parameter.partition(" DEFAULT ")
            expression = arguments[index] if index < len(arguments) else default
            expressions.append(f"({expression})::{declaration.split()[1]}")
        return f"({self._render_typed_query(expressions)})"

    def _render_typed_query(self, expressions: list[str]) -> str:
        columns = [column.split() for column in self.columns.split(",")]
        casts = ", ".join(f"body.{name}::{type_name}" for name, type_name in columns)
        names = ", ".join(f'"{name}"' for name, _ in columns)
        return f"SELECT {casts} FROM ({self.caller(*expressions)}) AS body ({names})"


@dataclass(frozen=True)
class _Schema:
    """Lets a template write a call as `schema.function(argument, ...)`."""

    name: str
    is_distributed: bool

    def __getitem__(self, function_name: str) -> Callable[..., str]:
        return partial(format_function_call, f"{self.name}.{function_name}", is_distributed=self.is_distributed)


@cache
def read_sql_files() -> dict[str, str]:
    """Return each file's template, by the qualified name of its object."""
    return {f"{path.parent.name}.{path.stem}": path.read_text("utf-8") for path in SQL_DIRECTORY.glob("*/*.sql")}


def sort_by_dependency() -> list[str]:
    """Return the names of all files, each after those that it refers to."""
    templates = read_sql_files()
    dependencies = {}
    for name, template in sorted(templates.items()):
        referenced_names = re.findall(r"--.*|'[^']*'|\b(tb(?:_private)?\.\w+)", template)  # Skips comments and strings.
        dependencies[name] = sorted(set(referenced_names) & templates.keys() - {name})
    return list(graphlib.TopologicalSorter(dependencies).static_order())


def render_sql_file(name: str, *, is_distributed: bool) -> str:
    return _render_template(
        name, is_distributed, partial(TableFunction.render_definition, is_distributed=is_distributed)
    )


def format_function_call(name: str, *arguments: str, is_distributed: bool) -> str:
    """Return a FROM item, without an alias, for the rows of a table function. `arguments` are SQL expressions."""
    # Citus cannot run an aggregate over all users for each row of another query, so such a function stays a call.
    if is_distributed and _load_table_function(name).is_by_user:
        return _load_table_function(name).render_subquery(*arguments)
    return f"{name}({', '.join(arguments)})"


def make_call_formatter(*, is_distributed: bool) -> CallFormatter:
    return partial(format_function_call, is_distributed=is_distributed)


@cache
def _load_table_function(name: str) -> TableFunction:
    functions: list[TableFunction] = []
    _render_template(name, True, functions.append)
    return functions[0]


def _render_template(name: str, is_distributed: bool, handle_function: Callable[[TableFunction], str | None]) -> str:
    return _compile_template(read_sql_files()[name]).render(
        tb=_Schema("tb", is_distributed),
        inlined={"tb": _Schema("tb", is_distributed=True)},  # Renders a call as its query on every server.
        tb_private=_Schema("tb_private", is_distributed),
        import_compiler=lambda module: import_module(f"tbstore.db.compiler.{module}"),
        coalesce=lambda *expressions: f"coalesce({', '.join(expressions)})",
        create_table_function=lambda **fields: handle_function(TableFunction(name, **fields)) or "",
    )


@cache
def _compile_template(template: str) -> jinja2.Template:
    import jinja2

    return jinja2.Template(template, undefined=jinja2.StrictUndefined, keep_trailing_newline=True)
