"""Decompresses files and zip archives to the scratch directory, within limits that stop a decompression bomb."""

import bz2
import gzip
import lzma
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from tbstore.events.scratch import generate_scratch_path

ZIP_MAGIC = b"PK\x03\x04"
DECOMPRESSORS_BY_MAGIC: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda stream: pa.input_stream(stream, compression="zstd"),
    b"\x04\x22\x4d\x18": lambda stream: pa.input_stream(stream, compression="lz4"),
}
MAX_COMPRESSION_RATIO = 500  # Event logs reach 5 to 100.
RATIO_EXEMPT_BYTES = 256_000_000
MAX_NESTING_DEPTH = 4


class Extractor:
    """Extracts one input file of `input_bytes`, and the archives in it. Raises ValueError at a limit."""

    def __init__(self, scratch_directory: Path, input_bytes: int) -> None:
        self._scratch_directory = scratch_directory
        self._input_bytes = input_bytes
        self._output_bytes = 0

    def _check_ratio(self, input_bytes: int, output_bytes: int) -> None:
        if output_bytes > max(RATIO_EXEMPT_BYTES, MAX_COMPRESSION_RATIO * input_bytes):
            raise ValueError(
                f"it expands to over {RATIO_EXEMPT_BYTES:,} bytes and over {MAX_COMPRESSION_RATIO} times its size. "
                "If that is expected, decompress it before loading"
            )

    def _count_output(self, byte_count: int) -> None:
        self._output_bytes += byte_count
        self._check_ratio(self._input_bytes, self._output_bytes)

    def count_members(self, path: Path) -> None:
        """Count the declared sizes in the zip archive `path` towards the limit. `zipfile` reads no more than those."""
        with zipfile.ZipFile(path) as archive:
            self._count_output(sum(member.file_size for member in archive.infolist()))

    def extract_zip(self, path: Path) -> Path:
        """Return a directory with the members of `path`."""
        self.count_members(path)
        output_directory = generate_scratch_path(self._scratch_directory)
        output_directory.mkdir()
        with zipfile.ZipFile(path) as archive:
            archive.extractall(output_directory)  # It removes ".." and leading slashes from the names.
        return output_directory

    def decompress_file(self, path: Path, head: bytes) -> Path | None:
        """Return a decompressed copy of `path`, which begins with `head`, or None if it is not compressed."""
        magic = next((magic for magic in DECOMPRESSORS_BY_MAGIC if head.startswith(magic)), None)
        if magic is None:
            return None
        output_path = generate_scratch_path(self._scratch_directory)
        with (
            path.open("rb") as source,
            DECOMPRESSORS_BY_MAGIC[magic](source) as stream,
            output_path.open("wb") as output,
        ):
            while block := stream.read(1 << 20):
                output.write(block)
                self._count_output(len(block))
                self._check_ratio(source.tell(), output.tell())  # Stops a large bomb long before its end.
        return output_path
