"""Detects a text file's encoding, and transcodes it to UTF-8 for DuckDB."""

import codecs
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tbstore.errors import LoadError
from tbstore.events.scratch import generate_scratch_path
from tbstore.utils.progress import log

MAX_LINE_BYTES = 2_000_000
MAX_JSON_RECORD_BYTES = 16_000_000  # Within DuckDB's maximum JSON object size.
# With further code pages as candidates, chardet misreads short Windows-1252 text.
DETECTED_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# Nearly any bytes are valid cp1252. These mark a word with no ASCII letter, kana in Shift JIS, and damaged UTF-8.
NOT_WESTERN_TEXT = re.compile(rb"(?<![A-Za-z\x80-\xff])[\xb0-\xff][\xa1-\xff]{2}|[\x82\x83].[\x82\x83]|\xc3[\x80-\xbf]")
ENCODING_HINT = "Name its encoding with --encoding, or save it as UTF-8."


def count_lines(path: Path) -> int:
    """Return the number of lines in `path`, excluding trailing empty lines."""
    newline_count = 0
    last_block = b""
    with path.open("rb") as stream:
        while block := stream.read(1 << 18):
            newline_count += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
            last_block = block
    trailing_newline_count = last_block.count(b"\n", len(last_block.rstrip(b"\r\n")))
    return newline_count - trailing_newline_count + 1


def _has_line_with_names(block: bytes, names: Sequence[bytes]) -> bool:
    if not names or not all(name in block for name in names):
        return False
    return any(all(name in line for name in names) for line in block.splitlines() if names[0] in line)


def has_irregular_line(path: Path, column_names: Sequence[str]) -> bool:
    """Return whether line 1 is followed by a byte order mark, another header, or a line far over MAX_LINE_BYTES."""
    # The longest name is the fastest to search for, and the least likely to occur in a value.
    names = sorted((name.strip().encode() for name in column_names), key=len, reverse=True)
    with path.open("rb") as stream:
        stream.readline(MAX_LINE_BYTES)
        while block := stream.read(1 << 18) + stream.readline(MAX_LINE_BYTES):
            if len(block) > MAX_LINE_BYTES:
                return True
            # The search for one byte is many times faster.
            if (b"\xef" in block and codecs.BOM_UTF8 in block) or _has_line_with_names(block, names):
                return True
    return False


def read_last_lines(path: Path, line_count: int) -> list[str]:
    """Return at most `line_count` of the last non-blank lines of `path`. The first may be incomplete."""
    with path.open("rb") as stream:
        stream.seek(max(0, path.stat().st_size - (1 << 14)))
        lines = stream.read().decode(errors="replace").splitlines()
    return [line for line in lines if line.strip()][-line_count:]


def _read_encoding_sample(path: Path) -> bytes:
    """Return two blocks of `path` from the first that is not plain ASCII, or b"" if there is none."""
    with path.open("rb") as stream:
        while block := stream.read(1 << 16):
            if not block.isascii() or b"\0" in block[:16]:  # UTF-16 encodes ASCII characters with a NUL byte.
                return block + stream.read(1 << 16)
    return b""


def detect_encoding(file_name: str, path: Path) -> str:
    """Return the one of DETECTED_ENCODINGS that `path` has. Raise LoadError if it has none of them."""
    sample = _read_encoding_sample(path)
    if not sample:
        return "ascii"
    import chardet  # Importing it takes longer than reading a small file.

    encoding = chardet.detect(
        sample, max_bytes=len(sample), include_encodings=DETECTED_ENCODINGS, no_match_encoding=None, compat_names=False
    )["encoding"]
    if encoding is None or (encoding == "cp1252" and NOT_WESTERN_TEXT.search(sample)):
        raise LoadError(
            f"{file_name} is not UTF-8, UTF-16 or Windows-1252 text. "
            f"Check that it is CSV, JSON Lines, Parquet or a workbook. {ENCODING_HINT}"
        )
    if encoding == "cp1252":
        log.warning("%s is not UTF-8, and is read as cp1252 (Western European). %s", file_name, ENCODING_HINT)
    return encoding


def convert_to_utf8(file_name: str, path: Path, scratch_directory: Path, encoding: str) -> Path:
    """Copy `path` from `encoding` to UTF-8, with LF line endings and no byte order mark."""
    output_path = generate_scratch_path(scratch_directory)
    try:
        with path.open(encoding=encoding) as source, output_path.open("w", encoding="utf-8", newline="") as output:
            output.write(source.read(1).removeprefix("\ufeff"))
            shutil.copyfileobj(source, output, 1 << 20)
    except LookupError:
        raise LoadError(f"--encoding {encoding!r} is not an encoding. Use a name such as utf-16 or cp1252.") from None
    except UnicodeError as error:
        raise LoadError(
            f"{file_name} is not {encoding} text ({error}). Check that it is CSV, JSON Lines, Parquet or a workbook. "
            f"{ENCODING_HINT}"
        ) from error
    return output_path
