"""Runs tasks in parallel: on threads or forked processes, unless `joblib.parallel_config` selects another backend."""

import ctypes
import platform
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

import joblib
from joblib.parallel import ThreadingBackend, get_active_backend
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits

from tbstore.errors import TbstoreError
from tbstore.learning.forking import can_fork, map_forked
from tbstore.utils.progress import ProgressCallback

MAX_THREADS = 4  # Each holds a chunk of users and a connection.
MIN_TASKS_TO_FORK = 16  # With fewer tasks, starting the processes costs more than it saves.

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(eq=False)
class _BroadcastFunction(Generic[Item, Result]):
    """Wraps a function so that joblib's Dask backend sends it, with its data, once instead of with every task."""

    function: Callable[[Item], Result]

    def __sizeof__(self) -> int:
        return 10_000  # The backend scatters only arguments of over 1 kB.

    def __call__(self, item: Item) -> Result:
        return self.function(item)


def get_worker_count() -> int:
    _, configured_jobs = get_active_backend()
    backend, _ = get_active_backend(prefer="threads")
    default_jobs = min(joblib.cpu_count(), MAX_THREADS) if isinstance(backend, ThreadingBackend) else -1
    return backend.effective_n_jobs(configured_jobs or default_jobs)


def _is_default_backend() -> bool:
    """Return whether the caller has selected no joblib backend. Only then does `prefer` have an effect."""
    backend, _ = get_active_backend()
    preferred_backend, _ = get_active_backend(prefer="threads")
    return type(preferred_backend) is not type(backend)


def _release_freed_memory() -> None:
    """Trim glibc's per-thread arenas, whose freed memory would otherwise add to the peak of other threads."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def map_parallel(
    function: Callable[[Item], Result],
    items: Sequence[Item],
    report_progress: ProgressCallback = lambda fraction: None,
    *,
    fork: bool = False,
) -> list[Result]:
    """Return `function(item)` for each of `items`, in order. `function` must be picklable, and not mutate shared data.

    Set `fork` if `function` uses no database connection, and its many small NumPy calls would contend for the GIL.
    """
    worker_count = get_worker_count() if len(items) > 1 else 1
    should_fork = fork and worker_count > 1 and len(items) >= MIN_TASKS_TO_FORK and _is_default_backend() and can_fork()
    map_items = map_forked if should_fork else _map_with_joblib
    results = []
    with (
        threadpool_limits(1, "blas"),  # BLAS threads would oversubscribe the cores.
        warnings.catch_warnings(action="ignore", category=ConvergenceWarning),  # Not thread-safe within the tasks.
        closing(map_items(function, items, worker_count)) as result_iterator,
    ):
        for result in result_iterator:
            results.append(result)
            report_progress(len(results) / len(items))
    return results


def _map_with_joblib(function: Callable[[Item], Result], items: Sequence[Item], worker_count: int) -> Generator[Result]:
    _release_freed_memory()
    broadcast_function = _BroadcastFunction(function)
    parallel = joblib.Parallel(worker_count, prefer="threads", return_as="generator")
    yield from parallel(joblib.delayed(_BroadcastFunction.__call__)(broadcast_function, item) for item in items)
    _release_freed_memory()


@contextmanager
def use_dask_cluster(scheduler: str) -> Iterator[None]:
    """Run the block's `map_parallel` calls on the workers of the Dask scheduler at the address `scheduler`."""
    try:
        from distributed import Client
    except ImportError as error:
        raise TbstoreError(f"scheduler={scheduler!r} needs Dask: pip install 'tbstore[dask]'.") from error
    try:
        client = Client(scheduler, set_as_default=False)
    except (OSError, ValueError) as error:
        raise TbstoreError(f"There is no Dask scheduler at {scheduler!r}: {error}") from error
    with client:
        if not client.nthreads():
            raise TbstoreError(f"The Dask scheduler at {scheduler!r} has no workers. Start some with `dask worker`.")
        with joblib.parallel_config(backend="dask", client=client):
            yield
