"""DuckDB instances configured for unattended runs: bounded memory, no extension downloads, no local time zone."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import duckdb

from groupfit.config.options import parse_memory_limit
from groupfit.runtime.sql import render_sql

DUCKDB_CONFIG: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "python_enable_replacements": False,
    "enable_external_file_cache": False,  # it would retain every byte read
    "parquet_can_have_nan": True,  # footer statistics exclude NaN
    "parquet_use_page_index": False,  # some writers mark full pages as all null, which a filter would then skip
    # DuckDB reads only local files, for which prefetching just adds a copy.
    "disable_parquet_prefetching": True,
    "async_threads": 0,
    # A stream has no known size, so DuckDB would make it a join's build side. Our joins put that side on the right.
    # Pushing aggregates below a join takes time exponential in the depth of the projections between them.
    "disabled_optimizers": "join_order,build_side_probe_side,partial_aggregate_pushdown",
}
CGROUP_MEMORY_LIMIT_PATHS = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"]


class Database:
    """A DuckDB instance, with the default memory and thread budgets of this machine."""

    def __init__(self) -> None:
        self.connection = duckdb.connect(config=DUCKDB_CONFIG)
        # DuckDB's defaults respect most containers' limits. It would use 80% of the memory; we use half.
        [(memory_limit, self.default_thread_count)] = self.connection.sql(
            "SELECT current_setting('memory_limit'), current_setting('threads')"
        ).fetchall()
        self.default_memory_bytes = min([parse_memory_limit(memory_limit) * 5 // 4, *_read_cgroup_limits()]) // 2
        self.connection.execute("SET GLOBAL error_on_division_by_zero = false")  # a % 0 is missing, as a / 0 is
        self.connection.execute("SET GLOBAL TimeZone = 'UTC'; SET GLOBAL Calendar = 'gregorian'")
        self.column_type_cache: dict[str, dict[str, Any]] = {}
        self._limits: tuple[str, int] | None = None

    def set_limits(self, memory_bytes: int, thread_count: int) -> None:
        """Set DuckDB's memory limit and thread count, unless they already have these values."""
        memory_limit = f"{memory_bytes}B"
        if self._limits != (memory_limit, thread_count):
            self.connection.execute(render_sql(t"SET memory_limit = {memory_limit}; SET threads = {thread_count}"))
            self._limits = memory_limit, thread_count


# Starting an instance takes as long as a small fit, so at most one is kept for the next run.
_idle_databases: list[Database] = []


@contextmanager
def open_database(spill_directory: Path, is_private: bool) -> Generator[Database]:
    """Yield a database that spills to `spill_directory`. A private one is new, and is never reused."""
    try:
        database = Database() if is_private else _idle_databases.pop()
    except IndexError:
        database = Database()
    with ExitStack() as cleanup:
        cleanup.callback(database.connection.close)
        if is_private:  # users' own queries need every optimizer
            database.connection.execute("RESET disabled_optimizers")
        database.connection.execute(render_sql(t"SET temp_directory = {str(spill_directory)}"))
        yield database
        # An instance that has spilled can't change its spill directory.
        if not is_private and not spill_directory.exists():
            cleanup.pop_all()
            _idle_databases[:] = [database]


def _read_cgroup_limits() -> Iterator[int]:
    """Yield the memory limits of this process's container, in bytes. DuckDB misses them in some Kubernetes pods."""
    for path in CGROUP_MEMORY_LIMIT_PATHS:
        with suppress(OSError, ValueError):
            yield int(Path(path).read_text())
