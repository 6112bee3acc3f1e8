"""Resolves the column names in a definition, and records which of the store's inputs it uses."""

from collections import Counter
from collections.abc import Mapping, Sequence

from tbstore.db.compiler.definitions import ViewDefinition, list_keys
from tbstore.db.compiler.specs import Dependency, EventColumn, Input
from tbstore.db.compiler.terms import DataType, Term, extract_json_field, quote_literal
from tbstore.errors import DefinitionError
from tbstore.utils.ids import NO_ITEM
from tbstore.utils.validation import suggest_choice

ATTRIBUTE_PREFIX = "user."
EVENT_PREFIX = "event."
STANDARD_COLUMNS = {
    "value": EventColumn(Term("(e.value / e.events)", "float8"), "e.value"),
    "item": EventColumn(Term(f"nullif(e.item, {quote_literal(NO_ITEM)})", "text")),
    "category": EventColumn(Term("e.category", "text")),
    "event_type": EventColumn(Term("e.event_type", "text")),
}


def index_inputs(inputs: Sequence[Input]) -> dict[str, Input]:
    """Return `inputs` as user.NAME or event.NAME, and also as NAME if only one has that."""
    name_counts = Counter(item.name for item in inputs)
    unambiguous = {item.name: item for item in inputs if name_counts[item.name] == 1}
    return unambiguous | {
        (ATTRIBUTE_PREFIX if item.kind == "attribute" else EVENT_PREFIX) + item.name: item for item in inputs
    }


def build_dimension_sql(dimension: str) -> str:
    """Return the key other than the user for a row of `e`."""
    is_property = dimension not in ("item", "category")
    return extract_json_field("e.attributes", dimension, "text").sql if is_property else f"e.{dimension}"


class NameResolver:
    def __init__(self, definition: ViewDefinition, inputs: Mapping[str, Input]) -> None:
        self._definition = definition
        self._inputs = inputs
        self.used_inputs: dict[str, Input] = {}
        self.dependencies: set[Dependency] = {"details"} if definition.realtime else set()

    def resolve_dimension(self, name: str) -> None:
        properties = sorted({item.name for item in self._inputs.values() if item.kind == "property"})
        choices = ["user", "item", "category", *properties]
        if name not in choices:
            raise DefinitionError(
                f"there is no entity or property {name!r}. {suggest_choice(name, choices, 'entities')}"
            )
        self.resolve_event_column(name if name in STANDARD_COLUMNS else EVENT_PREFIX + name)

    def resolve_event_column(self, name: str, *, needs_each_event: bool = True) -> EventColumn:
        """Without `needs_each_event`, the caller uses only the total of value, which the daily counts have."""
        if name in STANDARD_COLUMNS:
            if name == "category":
                self.dependencies.add("catalogue")
            elif name == "value" and needs_each_event:
                self.dependencies.add("details")
            return STANDARD_COLUMNS[name]
        if name not in self._inputs:
            if EVENT_PREFIX + name in self._inputs and ATTRIBUTE_PREFIX + name in self._inputs:
                raise DefinitionError(f"both events and users have a {name}. Write event.{name} or user.{name}")
            choices = [*STANDARD_COLUMNS, *(choice for choice in self._inputs if "." not in choice or "." in name)]
            raise DefinitionError(
                f"there is no column {name!r}. A load stores a further one with --property or --measure. "
                + suggest_choice(name, choices, "columns")
            )
        item = self.used_inputs[name] = self._inputs[name]
        if item.kind == "attribute":
            self.dependencies.add("attributes")
            field = extract_json_field("e.user_attributes", item.name, item.data_type)
            return EventColumn(field, f"({field.sql} * e.events)" if item.data_type == "float8" else None)
        self.dependencies.add("details")
        field = extract_json_field("e.attributes", item.name, item.data_type)
        if item.kind == "property":
            return EventColumn(field)
        return EventColumn(Term(f"({field.sql} / e.events)", "float8"), field.sql)

    def resolve_filter_column(self, name: str) -> Term:
        return self.resolve_event_column(name).term

    def resolve_context_type(self, name: str, column_names: Sequence[str]) -> DataType:
        """Return the type of an expression's operand that is not one of the view's `column_names`."""
        keys = list_keys(self._definition.entities)
        if name == "as_of":
            return "date"
        if name in keys:
            return "text"
        qualified_name = ATTRIBUTE_PREFIX + name.removeprefix(ATTRIBUTE_PREFIX)
        if qualified_name not in self._inputs:
            attributes = [item.name for item in self._inputs.values() if item.kind == "attribute"]
            choices = list(dict.fromkeys([*column_names, *attributes]))
            raise DefinitionError(f"the view has no column {name!r}. {suggest_choice(name, choices, 'columns')}")
        if "user_id" not in keys:
            raise DefinitionError(f"{name} is a user attribute, and the view's rows are items. Use it in `where`")
        self.used_inputs[qualified_name] = self._inputs[qualified_name]
        return self._inputs[qualified_name].data_type
