"""Aggregation on a Dask cluster. Each worker scans, aggregates and merges its shards as a local run would."""

import io
import math
import operator
import os
import ssl
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import polars as pl
lazy from distributed import Client, get_worker
lazy from distributed.comm.core import CommClosedError

from groupfit.aggregation.aggregate import aggregate_rows
from groupfit.aggregation.sufficient_stats import KeyedStats
from groupfit.config.options import MIN_MEMORY_BYTES, FitOptions, ResourceOptions
from groupfit.errors import DataError, GroupfitError, require_extra, summarize_error
from groupfit.execution.batch_aggregation import ScanAggregator, build_result_schema
from groupfit.expressions.parsed_model import ParsedModel
from groupfit.results import stats_files
from groupfit.results.schema import ResultSchema
from groupfit.runtime.disk import wrap_temporary_write_errors
from groupfit.runtime.engine import start_engine
from groupfit.runtime.progress import progress
from groupfit.scan.relation import Scan
from groupfit.sources.files import SourceFile
from groupfit.sources.schema.file_groups import FileGroup
from groupfit.sources.schema.unified_schema import UnifiedSchema
from groupfit.version import VERSION

CONNECT_TIMEOUT_SECONDS = 5
NO_WORKER_TIMEOUT_SECONDS = 600  # a cloud provider needs minutes to start a machine
DEFAULT_SLOT_COUNT = 16  # assumed for a cluster without workers, which scales with its pending tasks
MAX_SHARD_BYTES = 1 << 30
CELLS_PER_BUCKET = 1 << 20

type SerializedStats = tuple[int, bytes]  # the number of cells, and their Parquet file


@contextmanager
def connect_cluster(options: FitOptions, files: list[SourceFile]) -> Generator[ScanAggregator]:
    """Connect to the scheduler at `options.cluster`, validate its workers, and yield a distributed aggregator."""
    require_extra("dask", "--cluster", "distributed")
    # A client that failed to connect must be closed too: left to the garbage collector, it can deadlock the next one.
    client = Client.__new__(Client)
    try:
        Client.__init__(client, options.cluster, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        with suppress(Exception):
            client.close()
        raise DataError(_describe_connection_error(str(options.cluster), error)) from None
    with client:
        aggregator = _ClusterAggregator(client, options.extract_options(ResourceOptions))
        aggregator.validate_workers(files)
        yield aggregator.aggregate_scan


def _describe_connection_error(address: str, error: BaseException) -> str:
    """Return the message for a failed connection. Dask puts most TLS errors deep in the chain of causes."""
    display_address, is_tls = address.rpartition("@")[2], address.startswith(("tls://", "wss://"))
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    remedy = "Check ca-file, client.cert and client.key under distributed.comm.tls in Dask's settings."
    for cause in reversed(causes):
        if isinstance(cause, ssl.SSLError):
            return f"TLS with the Dask scheduler at {display_address} failed: {summarize_error(cause)}. {remedy}"
    if isinstance(error, RuntimeError) and "encryption required" in str(error):
        return f"Dask's settings require TLS, so --cluster must start with tls://; got {display_address}."
    if is_tls and any(isinstance(cause, TypeError | FileNotFoundError | PermissionError) for cause in causes):
        return f"--cluster {display_address} needs TLS certificates, and none could be read. {remedy}"
    prefix = f"No Dask scheduler responds at {display_address}"
    # If the peer disconnects during the handshake, the exception depends on the pending socket operation.
    if is_tls and not any("ConnectionRefused" in repr(cause) for cause in causes):
        return f"{prefix} over TLS. It may have rejected the client certificate. {remedy}"
    if not is_tls and isinstance(error, CommClosedError):
        return f"{prefix}: the connection was closed. If the scheduler uses TLS, specify tls://."
    return f"{prefix} ({type(error).__name__})."


class _ClusterAggregator:
    """Submits the tasks of an aggregation to a Dask client, and collects their results."""

    def __init__(self, client: Any, resources: ResourceOptions) -> None:
        self._client, self._resources = client, resources

    def validate_workers(self, files: list[SourceFile]) -> None:
        """Check each current worker's versions, and a sample of `files`. Tasks check the workers that join later."""
        sample = files[:: 1 + len(files) // 8]
        for worker, error in self._client.run(_validate_worker, _get_versions(), sample, on_error="return").items():
            if isinstance(error, GroupfitError):
                raise DataError(f"Worker {worker}: {error}")
            if isinstance(error, BaseException):
                raise DataError(f"Worker {worker}: it can't run groupfit {VERSION}: {summarize_error(error)}.")

    def aggregate_scan(self, scan: Scan) -> Iterator[KeyedStats]:
        """Aggregate shards of `scan`, shuffle their cells into buckets by key hash, and merge the buckets."""
        schema = build_result_schema(scan.parsed_model, scan.unified_schema, scan.engine)
        tasks = _WorkerTasks(scan.parsed_model, scan.unified_schema, schema, self._resources, _get_versions())
        shards = [
            self._submit_task(tasks.aggregate_shard, file_groups)
            for file_groups in _split_into_shards(scan.file_groups, 2 * (self._count_slots() or DEFAULT_SLOT_COUNT))
        ]
        cell_counts = self._gather_results(
            [self._submit_task(operator.getitem, shard, 0) for shard in shards], "Aggregating on the cluster"
        )
        bucket_count = math.ceil(sum(cell_counts) / CELLS_PER_BUCKET)
        splits = [
            self._submit_task(tasks.split_shard, shard, bucket_count)
            for shard, cell_count in zip(shards, cell_counts, strict=True)
            if cell_count
        ]
        merges = [
            self._submit_task(
                tasks.merge_bucket, [self._submit_task(operator.getitem, split, bucket) for split in splits]
            )
            for bucket in range(bucket_count)
        ]
        del shards, splits  # lets the scheduler release their results
        paths: list[Path] = []
        while merges:
            [(cell_count, content)] = self._gather_results([merges.pop()], "Merging on the cluster")
            if cell_count:
                paths.append(scan.engine.scratch_directory / f"bucket-{len(paths)}.parquet")
                with wrap_temporary_write_errors():
                    paths[-1].write_bytes(content)
        return stats_files.merge_stats_files(paths, schema, scan.engine)

    def _count_slots(self) -> int:
        """Return the number of tasks that the current workers can run concurrently."""
        return int(sum(self._client.nthreads().values()))

    def _submit_task(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._client.submit(function, *arguments, pure=False)

    def _gather_results(self, futures: list[Any], stage: str) -> list[Any]:
        """Wait for `futures`. Dask retries a lost task, but has no timeout for a cluster without workers."""
        progress.begin_stage(stage)
        progress.fraction_callback = lambda: sum(future.done() for future in futures) / len(futures)
        results: list[Any] = []
        last_worker_time = time.monotonic()
        try:
            while len(results) < len(futures):
                try:
                    results.append(futures[len(results)].result(timeout=1))
                    last_worker_time = time.monotonic()
                except TimeoutError:
                    if self._count_slots():
                        last_worker_time = time.monotonic()
                    elif time.monotonic() - last_worker_time > NO_WORKER_TIMEOUT_SECONDS:
                        raise DataError(
                            f"The Dask cluster has had no worker for {NO_WORKER_TIMEOUT_SECONDS} seconds."
                        ) from None
        except GroupfitError:
            raise
        except Exception as error:
            raise DataError(f"The Dask cluster failed: {type(error).__name__}: {summarize_error(error)}.") from error
        return results


def _split_into_shards(file_groups: list[FileGroup], shard_count: int) -> Iterator[list[FileGroup]]:
    """Yield shards of similar size: consecutive small files, or consecutive row groups of a large file."""
    total_bytes = sum(file.size for group in file_groups for file in group.reader.files)
    target_bytes = min(MAX_SHARD_BYTES, total_bytes // shard_count + 1)
    for group in file_groups:
        pending_indices: list[int] = []
        pending_bytes = 0
        for index, file in enumerate(group.reader.files):
            max_splits = file.size // target_bytes
            if max_splits > 1 and len(readers := group.reader.split_file(index, max_splits)) > 1:
                yield from ([replace(group.select_files([index]), reader=reader)] for reader in readers)
                continue
            pending_indices.append(index)
            pending_bytes += file.size
            if pending_bytes >= target_bytes:
                yield [group.select_files(pending_indices)]
                pending_indices, pending_bytes = [], 0
        if pending_indices:
            yield [group.select_files(pending_indices)]


def _get_versions() -> dict[str, str]:
    """Return this process's versions of the packages that determine the statistics."""
    return {"groupfit": VERSION, "duckdb": version("duckdb"), "polars": pl.__version__}


def _validate_worker(expected_versions: dict[str, str], files: list[SourceFile]) -> None:
    """On a worker, raise a DataError if a package version or the size of a local file differs from the client's."""
    for name, actual in _get_versions().items():
        if actual != expected_versions[name]:
            raise DataError(
                f"it has version {actual} of {name}, but this run has {expected_versions[name]}. "
                "Install the same version on both."
            )
    for file in files:
        if not file.is_remote and not (os.path.isfile(file.path) and os.path.getsize(file.path) == file.size):
            raise DataError(
                f"{file.path} is missing there, or does not have {file.size:,} bytes. "
                "Workers need the files at the same paths, or on S3."
            )


@dataclass(frozen=True)
class _WorkerTasks:
    """The functions that run on workers, with their shared arguments."""

    parsed_model: ParsedModel
    unified_schema: UnifiedSchema
    schema: ResultSchema
    resources: ResourceOptions
    versions: dict[str, str]

    def aggregate_shard(self, file_groups: list[FileGroup]) -> SerializedStats:
        """Validate this worker, and aggregate the rows of one shard."""
        try:
            _validate_worker(self.versions, [file for group in file_groups for file in group.reader.files])
        except DataError as error:
            raise DataError(f"Worker {get_worker().address}: {error}") from None
        with start_engine(self._get_task_resources()) as engine:
            stats = aggregate_rows(Scan(engine, self.parsed_model, file_groups, self.unified_schema))
            return self._serialize_stats(stats, engine.scratch_directory)

    def split_shard(self, shard: SerializedStats, bucket_count: int) -> list[bytes]:
        """Partition the cells of a shard by the hash of their keys, into one Parquet file per bucket."""
        _, content = shard
        if bucket_count == 1:
            return [content]
        frame = pl.read_parquet(content)
        keys = pl.DataFrame(frame[name] for name in self.schema.group_keys + self.schema.cell_columns)
        buckets = keys.hash_rows() % bucket_count if keys.width else pl.repeat(0, len(frame), eager=True)
        buffers = [io.BytesIO() for _ in range(bucket_count)]
        for bucket, buffer in enumerate(buffers):
            frame.filter(buckets == bucket).write_parquet(buffer, compression="lz4")
        return [buffer.getvalue() for buffer in buffers]

    def merge_bucket(self, contents: list[bytes]) -> SerializedStats:
        """Merge the Parquet files that the shards contributed to one bucket."""
        with start_engine(self._get_task_resources()) as engine:
            paths = [engine.scratch_directory / f"{index}.parquet" for index in range(len(contents))]
            for path, content in zip(paths, contents, strict=True):
                path.write_bytes(content)
            stats = stats_files.merge_stats_files(paths, self.schema, engine)
            return self._serialize_stats(stats, engine.scratch_directory)

    def _serialize_stats(self, stats: Iterator[KeyedStats], scratch_directory: Path) -> SerializedStats:
        path = scratch_directory / "stats.parquet"
        cell_count = stats_files.write_stats(stats, self.schema, path)
        return cell_count, path.read_bytes() if cell_count else b""

    def _get_task_resources(self) -> ResourceOptions:
        """Return the default limits of one task: a worker runs a task on each thread, in half of its memory."""
        worker = get_worker()
        task_bytes = (worker.memory_manager.memory_limit or 0) // (2 * worker.state.nthreads)
        task_limit = f"{max(task_bytes, MIN_MEMORY_BYTES) // 1000}KB" if task_bytes else None
        return ResourceOptions(
            memory_limit=self.resources.memory_limit or task_limit, threads=self.resources.threads or 1
        )
