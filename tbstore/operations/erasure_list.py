"""The file that carries erasures to a restored backup. It omits the salt, so no id can be tested against its keys."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from tbstore.db.queries.operations.privacy import ErasedUser
from tbstore.errors import TbstoreError


class ErasureList(BaseModel):
    format: Literal["tbstore erasure list 1"] = "tbstore erasure list 1"
    salt_fingerprint: str
    users: list[ErasedUser]


def read_erasure_list(path: Path) -> ErasureList:
    try:
        return ErasureList.model_validate_json(path.read_bytes())
    except OSError as error:
        raise TbstoreError(f"{path} cannot be read: {error.strerror}.") from error
    except ValidationError as error:
        raise TbstoreError(
            f"{path} is not a complete list from `tbstore export-erasures`. For a list of ids, use `erase --file`."
        ) from error


def write_erasure_list(path: Path, erasure_list: ErasureList) -> None:
    """Write `erasure_list`. An existing file is replaced only if it is a list with no further users."""
    if path.exists() and path.stat().st_size:
        previous_keys = {user.user_key for user in read_erasure_list(path).users}
        # A scheduled export from a restored store would otherwise destroy the only record of later erasures.
        if previous_keys - {user.user_key for user in erasure_list.users}:
            raise TbstoreError(
                f"{path} has users that this store has not erased, and was not overwritten. "
                f"Run `tbstore apply-erasures {path}` first, or name another file."
            )
    temporary_path = path.with_name(f".{path.name}.tmp")
    try:
        temporary_path.write_text(erasure_list.model_dump_json() + "\n", "utf-8")
        temporary_path.replace(path)
    except OSError as error:
        raise TbstoreError(f"{path} cannot be written: {error.strerror}.") from error
