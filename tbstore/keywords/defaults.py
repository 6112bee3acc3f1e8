"""Defaults and range checks of the options. It imports no library, so that --help stays fast."""

from tbstore.errors import TbstoreError

LEARNERS = ("logistic", "trees", "perceptron")
PROFILE_SIZE = 20
HORIZON_DAYS = 7
CUTOFFS = 12
EVALUATION_SIZES = (5, 10, PROFILE_SIZE, 40)
EVALUATION_CACHE_SIZES = (0, 10, 25, 50, 100)
EVALUATION_USER_COUNT = 2000
EVALUATION_INCREMENT = 0.25
KEYS_VARIABLE = "TBSTORE_COOKIE_KEYS"


def check_minimum(minimum: int, **values_by_option: float | None) -> None:
    """Raise an error that names the command-line option if a value is NaN or below `minimum`. None passes."""
    for option, value in values_by_option.items():
        if value is not None and not value >= minimum:
            raise TbstoreError(f"--{option.replace('_', '-')} is {value}, and must be {minimum} or more.")
