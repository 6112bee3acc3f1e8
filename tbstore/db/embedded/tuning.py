"""The embedded server's settings, sized for the machine."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

CGROUP_ROOT = Path("/sys/fs/cgroup")
SHARED_MEMORY_DIRECTORY = Path("/dev/shm")
MB = 2**20


def compute_default_settings() -> dict[str, object]:
    """Return settings for bulk loads and analytic queries, leaving memory for clients on the same machine."""
    import psutil

    memory_bytes = min([psutil.virtual_memory().total, *_read_cgroup_memory_limits()])

    def allocate_memory(divisor: int, min_mb: int, max_mb: int) -> str:
        size_mb = memory_bytes // MB // divisor
        return f"{max(min_mb, min(size_mb, max_mb))}MB"

    settings: dict[str, object] = {
        "unix_socket_permissions": "0700",
        "shared_buffers": allocate_memory(divisor=8, min_mb=32, max_mb=4096),
        "work_mem": allocate_memory(divisor=64, min_mb=4, max_mb=256),
        "maintenance_work_mem": allocate_memory(divisor=16, min_mb=16, max_mb=1024),
        "effective_cache_size": allocate_memory(divisor=2, min_mb=64, max_mb=2**20),
        "wal_buffers": allocate_memory(divisor=256, min_mb=4, max_mb=64),
        "wal_writer_delay": "4ms",  # Write the WAL during a load, instead of all at its commit.
        "max_wal_size": "4GB",
        "wal_level": "minimal",
        "max_wal_senders": 0,
        "jit": "off",
        "random_page_cost": 1.1,
        "max_locks_per_transaction": 256,
        "timezone": "UTC",
        "log_timezone": "UTC",
        # Errors quote users' values, and their details quote statements. "log" ranks above "error".
        "log_min_messages": "log",
        "log_min_error_statement": "panic",
        "log_error_verbosity": "terse",
        "log_checkpoints": "off",
        # One file for each weekday, overwritten a week later.
        "logging_collector": "on",
        "log_directory": "../log",
        "log_filename": "server-%a.log",
        "log_truncate_on_rotation": "on",
        "log_rotation_size": 0,
    }
    # Parallel queries share memory through /dev/shm, where a container has just 64 MB.
    if SHARED_MEMORY_DIRECTORY.is_dir() and shutil.disk_usage(SHARED_MEMORY_DIRECTORY).total < memory_bytes // 4:
        settings["dynamic_shared_memory_type"] = "sysv"
    return settings


def _read_cgroup_memory_limits() -> Iterator[int]:
    """Yield the memory limits, in bytes, of this process's cgroup and its ancestors, for cgroup v1 and v2."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, path = line.split(":", 2)
            if controller not in ("", "memory"):
                continue
            cgroup = Path(path.lstrip("/"))
            for ancestor in (cgroup, *cgroup.parents):
                for file in (ancestor / "memory.max", "memory" / ancestor / "memory.limit_in_bytes"):
                    with suppress(OSError, ValueError):  # The file contains "max" if there is no limit.
                        yield int((CGROUP_ROOT / file).read_text())
