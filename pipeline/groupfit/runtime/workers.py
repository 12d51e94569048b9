"""A parallel map over worker processes, for work that holds the GIL.

multiprocessing would import the caller's main module again, which reruns a script that has no __main__ guard.
"""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from groupfit.errors import DataError
from groupfit.runtime.imports import reduce_startup_time

# Only the parent handles SIGINT, which a terminal sends to the whole process group.
WORKER_CODE = (
    "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); sys.path[:] = sys.argv[1:]; "
    f"from {__name__} import serve_calls; serve_calls()"
)
WORKER_ENVIRONMENT = dict.fromkeys(["OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "POLARS_MAX_THREADS"], "1")
PENDING_CALLS_PER_WORKER = 4
EXIT_TIMEOUT_SECONDS = 30


class _Worker:
    """A process that runs one call at a time, and is replaced if it dies."""

    def __init__(self) -> None:
        self._is_stopped = False
        self._process = self._start_process()

    @staticmethod
    def _start_process() -> subprocess.Popen[bytes]:
        command = [sys.executable, "-P", "-c", WORKER_CODE, *map(str, sys.path)]
        environment = os.environ | WORKER_ENVIRONMENT
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)

    def call_function(self, function: Callable[[Any], Any], item: object) -> Any:
        """Return `function(item)`, or a DataError if the process exits first."""
        process = self._process
        assert process.stdin and process.stdout
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            pickle.dump((function, item), process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)
        self.wait_for_exit()
        if not self._is_stopped:
            self._process = self._start_process()
        cause = f"signal {-process.returncode}" if process.returncode < 0 else f"exit code {process.returncode}"
        return DataError(f"The worker process ended with {cause}. If it ran out of memory, lower --threads.")

    def request_stop(self) -> None:
        """Interrupt the current call, which then cleans up."""
        self._is_stopped = True
        self._process.terminate()

    def wait_for_exit(self) -> None:
        """Close the pipes and wait for the process, killing it after a timeout."""
        for pipe in (self._process.stdin, self._process.stdout):
            with suppress(OSError):
                assert pipe
                pipe.close()
        try:
            self._process.wait(EXIT_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


def map_in_processes[A, B](
    function: Callable[[A], B], items: Iterable[A], worker_count: int
) -> Generator[B | DataError]:
    """Yield `function(item)` for each item in order, or a DataError if its worker died. `function` must not raise.

    Closing the generator interrupts the running calls, and waits for their processes to exit.
    """
    workers: list[_Worker] = []
    idle_workers: SimpleQueue[_Worker] = SimpleQueue()

    def call_in_worker(item: A) -> Any:
        worker = idle_workers.get()
        try:
            return worker.call_function(function, item)
        finally:
            idle_workers.put(worker)

    executor = ThreadPoolExecutor(worker_count)
    try:
        for _ in range(worker_count):
            workers.append(_Worker())
            idle_workers.put(workers[-1])
        yield from executor.map(call_in_worker, items, buffersize=worker_count * PENDING_CALLS_PER_WORKER)
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.request_stop()
        executor.shutdown()
        for worker in workers:
            worker.wait_for_exit()


def serve_calls() -> None:
    """In a worker, answer the calls on standard input until SIGTERM or until the parent closes it."""

    def handle_signal(signal_number: int, frame: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a second signal must not interrupt the cleanup
        raise KeyboardInterrupt

    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # a library's output would corrupt the replies
    reduce_startup_time()
    with suppress(KeyboardInterrupt, EOFError, BrokenPipeError):
        signal.signal(signal.SIGTERM, handle_signal)
        while signal.getsignal(signal.SIGTERM) is handle_signal:  # a library may have swallowed the interrupt
            function, item = pickle.load(sys.stdin.buffer)
            pickle.dump(function(item), replies)
            replies.flush()
    os._exit(0)  # every call has cleaned up, and unloading the libraries is slow
