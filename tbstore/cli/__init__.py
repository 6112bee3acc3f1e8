"""The command line: argument parsing and printing, nothing else. Importing a module registers its commands."""

from tbstore.cli import (  # noqa: F401
    admin,
    analysis,
    demo,
    features,
    keywords,
    loading,
    operations,
    simulation,
    targeting,
    users,
)
from tbstore.cli.root import main

__all__ = ["main"]
