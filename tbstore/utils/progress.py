"""Messages and progress. Both go to the `tbstore` logger, and a terminal gets a progress bar."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger("tbstore")

LOG_INTERVAL_SECONDS = 5

ProgressCallback = Callable[[float], None]


@contextmanager
def track_progress(description: str) -> Iterator[ProgressCallback]:
    """Show a stage of work, and yield a callback that takes the completed fraction, from 0 to 1."""
    if log.isEnabledFor(logging.INFO) and sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
            task = progress.add_task(description, total=None)
            yield lambda fraction: progress.update(task, total=1, completed=fraction)
        return

    log.info("%s...", description)
    last_logged_at = time.monotonic()

    def log_progress(fraction: float) -> None:
        nonlocal last_logged_at
        if time.monotonic() - last_logged_at >= LOG_INTERVAL_SECONDS:
            last_logged_at = time.monotonic()
            log.info("%s: %.0f%%", description, 100 * fraction)

    yield log_progress


def scale_progress(report_progress: ProgressCallback, part_index: int, part_count: int) -> ProgressCallback:
    """Return a callback for the part at `part_index` of `part_count` equal parts."""
    return lambda fraction: report_progress((part_index + fraction) / part_count)


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
