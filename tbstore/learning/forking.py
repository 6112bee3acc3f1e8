"""Runs tasks in forked processes, which start quickly and share the parent's arrays copy-on-write."""

import ctypes
import gc
import multiprocessing
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from typing import Any, TypeVar

from threadpoolctl import threadpool_limits

from tbstore.errors import TbstoreError

BATCHES_PER_WORKER = 16
_PR_SET_PDEATHSIG = 1  # From linux/prctl.h.

Item = TypeVar("Item")
Result = TypeVar("Result")

_worker_function: Callable[[Any], Any]  # Set only in workers, which inherit it without pickling.


def can_fork() -> bool:
    """Return whether this is the main thread of a non-daemon process on Linux. macOS's libraries are not fork-safe."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    return sys.platform == "linux" and is_main_thread and not multiprocessing.current_process().daemon


def _initialize_worker(function: Callable[[Any], Any]) -> None:
    global _worker_function
    _worker_function = function
    # An orphaned worker would keep the parent's database connections open, and so their locks.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    gc.freeze()  # Garbage collection would copy the parent's pages, and run its objects' finalizers.
    threadpool_limits(1, "openmp")  # OpenMP would wait for the parent's threads, which a fork does not copy.


def _run_task(item: Any) -> Any:
    return _worker_function(item)


@contextmanager
def _defer_sigint() -> Iterator[None]:
    """Deliver SIGINT after the block, because at-fork hooks discard a KeyboardInterrupt."""
    pending_signals: list[int] = []
    previous_handler = signal.signal(signal.SIGINT, lambda signal_number, _: pending_signals.append(signal_number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler or signal.SIG_DFL)
    if pending_signals:
        signal.raise_signal(signal.SIGINT)


def map_forked(function: Callable[[Item], Result], items: Sequence[Item], worker_count: int) -> Generator[Result]:
    """Yield `function(item)` for each of `items`, in order. Only the items and the results are pickled."""
    context = multiprocessing.get_context("fork")
    executor = ProcessPoolExecutor(worker_count, context, _initialize_worker, (function,))
    batch_size = 1 + len(items) // (worker_count * BATCHES_PER_WORKER)
    try:
        # Python warns about the idle threads of Arrow and the progress bar, whose locks the workers never acquire.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning), _defer_sigint():
            results = executor.map(_run_task, items, chunksize=batch_size)
        yield from results
    except BrokenProcessPool as error:
        raise TbstoreError("A worker process was killed, possibly by the out-of-memory killer.") from error
    finally:
        executor.shutdown(cancel_futures=True)
