"""Converts JSON arrays and indented JSON objects to JSON Lines, one record at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from tbstore.errors import LoadError
from tbstore.events.readers.text import MAX_JSON_RECORD_BYTES
from tbstore.events.scratch import generate_scratch_path

BLOCK_LENGTH = 1 << 20
# An array of objects, or an object that continues on the next line.
DOCUMENT_PATTERN = re.compile(rb"\[\s*(\{|\]\s*(\[|\Z))|\{([^\n]*[,{\[])?[ \t\r]*\n(?!\{)")
DELIMITER_PATTERN = re.compile(r"[\s,\ufeff]*")


def is_json_document(head: bytes) -> bool:
    return bool(DOCUMENT_PATTERN.match(head))


def _iterate_records(stream: IO[str]) -> Iterator[str]:
    """Yield the text of each top-level object and array element. Raise ValueError if one is malformed or too long."""
    decoder = json.JSONDecoder(parse_int=str, parse_float=str)
    buffer = ""
    position = 0
    is_in_array = False
    while True:
        position = DELIMITER_PATTERN.match(buffer, position).end()  # type: ignore[union-attr]
        if buffer.startswith("]" if is_in_array else "[", position):
            is_in_array = not is_in_array
            position += 1
            continue
        try:
            _, end = decoder.raw_decode(buffer, position)
        except json.JSONDecodeError as error:
            buffer = buffer[position:]
            position = 0
            if len(buffer) > MAX_JSON_RECORD_BYTES:
                raise ValueError(f"it is malformed, or over {MAX_JSON_RECORD_BYTES:,} bytes long") from None
            block = stream.read(max(BLOCK_LENGTH, len(buffer)))
            if block:
                buffer += block
            elif buffer or is_in_array:
                raise ValueError(f"it is malformed, or the file is truncated ({error.msg})") from None
            else:
                return
        else:
            yield buffer[position:end]
            position = end


def convert_to_json_lines(file_name: str, path: Path, scratch_directory: Path) -> Path:
    """Copy each record of `path` to one line. Its text is otherwise unchanged, so numbers keep their digits."""
    output_path = generate_scratch_path(scratch_directory)
    record_count = 0
    with path.open(encoding="utf-8") as stream, output_path.open("w", encoding="utf-8") as output:
        try:
            for record in _iterate_records(stream):
                output.write(record.replace("\n", " ") + "\n")
                record_count += 1
        except (ValueError, RecursionError) as error:
            raise LoadError(f"{file_name}, record {record_count + 1} cannot be read as JSON: {error}.") from None
    return output_path
