"""Compiles an audience's condition on user attributes."""

from tbstore.db.compiler.terms import Term, extract_json_field
from tbstore.db.connection import Connection
from tbstore.db.queries.features.user_attributes import read_attribute_types
from tbstore.errors import DefinitionError


def compile_attribute_condition(connection: Connection, text: str) -> str:
    """Return the condition `text` as SQL over `a.attributes`."""
    from tbstore.db.compiler.expressions import compile_condition

    types = read_attribute_types(connection)

    def resolve_column(column: str) -> Term:
        name = column.removeprefix("user.")  # As in a declared view.
        if name not in types:
            hint = f"The attributes are: {', '.join(types)}." if types else "Load some with `tbstore users load`."
            raise DefinitionError(f"there is no user attribute {name!r}. {hint}")
        return extract_json_field("a.attributes", name, types[name])

    try:
        return f"({compile_condition(text, resolve_column)})"
    except DefinitionError as error:
        raise DefinitionError(f"--where: {error}") from None
