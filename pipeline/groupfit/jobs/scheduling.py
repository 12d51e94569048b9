"""Division of a job's fits into stages. Many small fits share the cores; any other fit has the whole budget."""

import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from groupfit.config.addresses import STDIN, is_s3_url
from groupfit.config.options import FitOptions
from groupfit.errors import GroupfitError
from groupfit.runtime.engine import start_engine
from groupfit.runtime.s3 import MAX_CONCURRENT_REQUESTS
from groupfit.runtime.streams import map_in_threads
from groupfit.sources.discovery.listing import discover_files, get_source_paths
from groupfit.sources.readers.registry import is_persistent

MIN_STAGE_FITS = 64  # fewer small fits take less time than starting the workers
MIN_FITS_PER_WORKER = 32
MAX_SMALL_FIT_BYTES = 4 << 20
PROCESS_MEMORY_BYTES = 200 * 10**6  # what the libraries occupy in each process
MIN_WORKER_MEMORY_BYTES = 400 * 10**6


class Stage(NamedTuple):
    """Consecutive fits of a job. With a `worker_count` of 1, they run in this process."""

    fits: dict[str, FitOptions]
    is_small: bool = False
    worker_count: int = 1


def plan_stages(fits: Mapping[str, FitOptions], output_directory: str) -> Iterator[Stage]:
    """Yield the stages in the order of `fits`."""
    if len(fits) < MIN_STAGE_FITS:
        yield Stage(dict(fits))
        return
    is_remote = any(map(is_s3_url, _list_addresses(next(iter(fits.values())))))
    flags = map_in_threads(
        lambda fit: _is_small_fit(fit, output_directory), fits.values(), MAX_CONCURRENT_REQUESTS if is_remote else 1
    )
    keys = {name: (flag, fit.threads, fit.memory_limit) for (name, fit), flag in zip(fits.items(), flags, strict=True)}
    for (is_small, _, _), names in groupby(keys, keys.__getitem__):
        stage_fits = {name: fits[name] for name in names}
        yield _share_budget(stage_fits) if is_small else Stage(stage_fits)


def _list_addresses(fit: FitOptions) -> list[str]:
    return [*(get_source_paths(fit.source) or ()), *map(str, fit.join)]


def _is_small_fit(fit: FitOptions, output_directory: str) -> bool:
    """Return whether `fit` has little input, none of which can be another fit's result."""
    addresses = _list_addresses(fit)
    if fit.cluster or fit.show_sql or STDIN in addresses:
        return False
    output_prefix, *prefixes = (
        (address if is_s3_url(address) else os.path.realpath(address).replace(os.sep, "/")).rstrip("/") + "/"
        for address in (output_directory, *addresses)
    )
    if any(prefix.startswith(output_prefix) for prefix in prefixes):
        return False
    try:
        files = discover_files(addresses).files
    except GroupfitError, OSError:
        return True  # the fit itself reports the error
    return all(map(is_persistent, files)) and sum(file.size for file in files) <= MAX_SMALL_FIT_BYTES


def _share_budget(fits: dict[str, FitOptions]) -> Stage:
    """Return a stage of small fits, each limited to one worker's share of the threads and the memory."""
    try:
        with start_engine(next(iter(fits.values()))) as engine:
            thread_count, memory_bytes = engine.thread_count, engine.memory_bytes - PROCESS_MEMORY_BYTES
    except GroupfitError:
        return Stage(fits)  # each fit reports the error
    worker_count = min(thread_count, memory_bytes // MIN_WORKER_MEMORY_BYTES, len(fits) // MIN_FITS_PER_WORKER)
    if worker_count < 2 or not sys.executable:
        return Stage(fits, is_small=True)
    memory_limit = f"{memory_bytes // worker_count // 10**6}MB"
    limited_fits = {name: replace(fit, threads=1, memory_limit=memory_limit) for name, fit in fits.items()}
    return Stage(limited_fits, is_small=True, worker_count=worker_count)
