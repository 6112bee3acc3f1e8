"""Converts the NumPy and pandas values that a notebook passes as arguments."""

from numbers import Integral
from typing import Any

from tbstore.errors import TbstoreError


def convert_scalar_fields(options: Any, *integer_names: str) -> None:
    """Replace the NumPy scalars in the frozen dataclass `options`, and require integers or None in `integer_names`."""
    for name, value in vars(options).items():
        if name in integer_names and not isinstance(value, Integral | None):
            raise TbstoreError(f"{name} must be a whole number; got {value!r}.")
        if getattr(value, "shape", None) == ():
            object.__setattr__(options, name, value.item())
