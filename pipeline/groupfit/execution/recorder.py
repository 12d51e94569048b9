"""Writing of a run's tables, one batch at a time."""

from collections.abc import Callable, Generator, Mapping
from contextlib import ExitStack, contextmanager

import pyarrow as pa

from groupfit.results.parquet_writer import TableWriter
from groupfit.runtime.streams import Spool
from groupfit.storage.runs import generate_run_id
from groupfit.storage.transaction import Transaction


class TableRecorder:
    """Writes tables to the staged files of a transaction or, without one, to `spools` in this process."""

    def __init__(self, table_names: list[str], transaction: Transaction | None, spool_budget_bytes: int) -> None:
        self._table_names, self._transaction, self._spool_budget_bytes = table_names, transaction, spool_budget_bytes
        self.run_id = transaction.run_id if transaction else generate_run_id()
        self.spools: dict[str, Spool[pa.Table]] = {}
        self._writers: dict[str, Callable[[pa.Table], None]] = {}
        self._started_tables: set[str] = set()

    @contextmanager
    def open_tables(self) -> Generator[None]:
        """Keep the tables open for `write_batch` during the block."""
        with ExitStack() as stack:
            self._writers = {name: self._open_table(name, stack) for name in self._table_names}
            yield

    def write_batch(self, tables: Mapping[str, pa.Table]) -> None:
        """Append rows to each named table."""
        for name, table in tables.items():
            if len(table) or name not in self._started_tables:  # an empty table still needs its columns
                self._started_tables.add(name)
                self._writers[name](table)

    def persist_tables(self) -> dict[str, str | None]:
        """Make the closed files durable, and return their checksums by table."""
        if not (transaction := self._transaction):
            return {}
        checksums = transaction.persist_files(list(map(transaction.get_table_name, self._table_names)))
        return dict(zip(self._table_names, checksums.values(), strict=True))

    def _open_table(self, name: str, stack: ExitStack) -> Callable[[pa.Table], None]:
        """Return a function that appends rows to the table `name`."""
        if transaction := self._transaction:
            path = transaction.stage_file(transaction.get_table_name(name))
            return stack.enter_context(TableWriter(path, nulls_are_rare=name == "stats")).append_table
        spool = self.spools[name] = Spool(self._spool_budget_bytes)
        return lambda batch: spool.append(batch, batch.get_total_buffer_size())
