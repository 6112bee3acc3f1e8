"""Finds the directories that a checkout keeps beside the package, and a wheel inside it."""

from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parents[1]


def get_bundled_directory(name: str) -> Path:
    inside_package = PACKAGE_DIRECTORY / "_bundled" / name
    return inside_package if inside_package.is_dir() else PACKAGE_DIRECTORY.parent / name
