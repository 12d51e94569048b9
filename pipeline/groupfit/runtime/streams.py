"""Streams of batches: parallel mapping, rebatching, and spooling in bounded memory."""

import os
import pickle
import tempfile
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, groupby, islice
from typing import IO, Protocol, Self

from groupfit.errors import DataError
from groupfit.runtime.disk import wrap_temporary_write_errors


class Sliceable(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, rows: slice, /) -> Self: ...


def map_in_threads[A, B](function: Callable[[A], B], items: Iterable[A], thread_count: int) -> Generator[B]:
    """Yield `function(item)` for each item in order, at most `thread_count` items ahead of the consumer.

    A single item, or a `thread_count` of 1, runs in the calling thread. Closing the generator cancels queued calls.
    """
    remaining_items = iter(items)
    first_items = list(islice(remaining_items, min(thread_count, 2)))
    items = chain(first_items, remaining_items)
    if len(first_items) < 2:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(thread_count) as executor:
        yield from executor.map(function, items, buffersize=thread_count)


def map_small_items_in_threads[A, B](
    function: Callable[[A], B], items: Iterable[A], thread_count: int, is_large: Callable[[A], bool]
) -> Generator[B]:
    """Like `map_in_threads`, but the items for which `is_large` holds run one at a time, to bound the memory."""
    for has_large_items, run in groupby(items, is_large):
        yield from map_in_threads(function, run, 1 if has_large_items else thread_count)


def split_into_runs[A](items: Iterable[A], is_same_run: Callable[[A, A], bool]) -> list[list[A]]:
    """Split `items` into runs of consecutive items, for each of which `is_same_run(first of the run, item)` holds."""
    runs: list[list[A]] = []
    for item in items:
        if runs and is_same_run(runs[-1][0], item):
            runs[-1].append(item)
        else:
            runs.append([item])
    return runs


class Rebatcher[S: Sliceable]:
    """Returns the rows of a stream of batches in batches of any other size."""

    def __init__(self, batches: Iterable[S], concat: Callable[[list[S]], S]) -> None:
        self._batches, self._concat = filter(len, batches), concat
        self._remainder: S | None = None

    def take_at_most(self, row_count: int) -> S | None:
        """Return the next `row_count` rows, fewer at the end of the stream, or None once it is exhausted."""
        slices = []
        while row_count:
            batch = next(self._batches, None) if self._remainder is None else self._remainder
            if batch is None:
                break
            is_consumed = len(batch) <= row_count
            slices.append(batch if is_consumed else batch[:row_count])
            self._remainder = None if is_consumed else batch[row_count:]
            row_count -= len(slices[-1])
        return self._concat(slices) if slices else None

    def take_exactly(self, row_count: int) -> S:
        """Return the next `row_count` rows, to pair with those of an earlier pass over the same source."""
        rows = self.take_at_most(row_count)
        if rows is None or len(rows) < row_count:
            raise DataError(
                "The source returned different rows on a later pass. It must be deterministic, and must not change "
                "during the run."
            )
        return rows

    def iter_batches(self, batch_size: int) -> Iterator[S]:
        """Yield all remaining rows, `batch_size` at a time."""
        while (batch := self.take_at_most(batch_size)) is not None:
            yield batch


def _close_ignoring_errors(file: IO[bytes]) -> None:
    with suppress(OSError):  # closing retries the flush that failed on a full disk
        file.close()


class Spool[A]:
    """An append-only list whose items beyond `budget_bytes` are pickled to an anonymous temporary file."""

    def __init__(self, budget_bytes: int) -> None:
        self._remaining_bytes = budget_bytes
        self._in_memory_items: list[A] = []
        self._file: IO[bytes] | None = None
        self._spilled_ranges: list[tuple[int, int]] = []  # offset and length in the file
        self._file_lock = threading.Lock()  # threads share the file's position

    def append(self, item: A, size_bytes: int) -> None:
        """Append `item`, which takes `size_bytes` of the budget."""
        self._remaining_bytes -= size_bytes
        if self._remaining_bytes >= 0:
            self._in_memory_items.append(item)
            return
        with self._file_lock, wrap_temporary_write_errors():
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115 - closed with the spool
                weakref.finalize(self, _close_ignoring_errors, self._file)
            offset = self._file.seek(0, os.SEEK_END)
            pickle.dump(item, self._file, protocol=5)
            self._file.flush()
            self._spilled_ranges.append((offset, self._file.tell() - offset))

    def __len__(self) -> int:
        return len(self._in_memory_items) + len(self._spilled_ranges)

    def __iter__(self) -> Iterator[A]:
        yield from self._in_memory_items
        if self._file:
            for offset, length in self._spilled_ranges:
                with self._file_lock:
                    self._file.seek(offset)
                    content = self._file.read(length)
                yield pickle.loads(content)
