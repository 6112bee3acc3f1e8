"""The limits on declared views that depend on the store. The resolver checks those on one definition."""

from tbstore.db.compiler.functions import FUNCTIONS
from tbstore.db.compiler.parsing import locate_errors
from tbstore.db.compiler.rollups import Rollup
from tbstore.db.compiler.series import get_axis
from tbstore.db.connection import Transaction, fetch_scalar
from tbstore.errors import DefinitionError

MAX_VIEW_COUNT = 50
MAX_ELEMENT_COUNT = 5_000_000  # Of one entity's array, which Postgres limits to 1 GB.


def check_element_counts(transaction: Transaction, rollup: Rollup) -> None:
    """Refuse a filled `rollup` in which one entity has over MAX_ELEMENT_COUNT pairs of a day and a value."""
    for array_name, (series, quantity) in rollup.arrays.items():
        if series.value is None or quantity != get_axis(rollup.spec.zone):
            continue
        element_count = fetch_scalar(transaction, f"SELECT max(cardinality({array_name})) FROM {rollup.table}") or 0
        if element_count <= MAX_ELEMENT_COUNT:
            continue
        for column in rollup.spec.columns.values():
            aggregate = column.aggregate
            if aggregate and FUNCTIONS[aggregate.function].needs_each_value and aggregate.condition == series.condition:
                with locate_errors(rollup.spec.name, "features", column.feature, "column"):
                    raise DefinitionError(
                        f"one entity has {element_count:,} pairs of a day and a value of {column.parameters['column']}"
                        f", and the limit is {MAX_ELEMENT_COUNT:,}. Narrow the feature with event_type or where"
                    )
