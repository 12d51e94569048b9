"""The reader for Arrow IPC, in the file or the stream format, one record batch at a time."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import polars as pl
import pyarrow as pa

from groupfit.errors import DataError, summarize_error
from groupfit.sources.columns import Schema
from groupfit.sources.files import SourceFile
from groupfit.sources.reader import BATCH_ROWS, FileFormat, FrameLoader, Reader
from groupfit.sources.readers.arrow_types import convert_arrow_table, validate_not_period
from groupfit.sources.readers.categories import is_declared_category, read_field_traits
from groupfit.sources.readers.sequential import SequentialReader
from groupfit.sources.requirements import ColumnMatch, Header
from groupfit.sources.schema.column_traits import merge_traits


class ArrowFormat(FileFormat):
    extensions = (".arrow", ".arrows", ".feather")
    magic_bytes = b"ARROW1"

    def create_readers(self, entries: list[tuple[SourceFile, SourceFile]]) -> Iterator[tuple[Reader, ColumnMatch]]:
        for file, _ in entries:
            with _open_ipc(file) as ipc_reader:
                schema = ipc_reader.schema
                match = self.requirements.match_header(Header(schema.names, file.partitions), file.display_path)
                for use, index in match.columns:
                    validate_not_period(file, use, schema.field(index))
                required_schema = pa.schema([(use.name, schema.types[index]) for use, index in match.columns])
                dtypes = convert_arrow_table(required_schema.empty_table()).schema
            types = {use: dtypes[use.name] for use, _ in match.columns}
            traits = merge_traits(
                read_field_traits(file, use, schema.field(index), partial(_read_first_dictionary, file, index))
                for use, index in match.columns
                if is_declared_category(schema.field(index), schema.metadata)
            )
            yield ArrowReader([file], types, file.size // (8 * len(schema)), match, declared_traits=traits), match


@dataclass
class ArrowReader(SequentialReader):
    match: ColumnMatch

    def stream_loaders(self, head_only: bool, numeric_types: Schema) -> Iterator[FrameLoader]:
        indexes = sorted({index for _, index in self.match.columns})
        with _open_ipc(self.files[0], indexes) as ipc_reader:
            for batch in _iter_batches(ipc_reader):
                table = pa.table({use.name: batch.column(indexes.index(index)) for use, index in self.match.columns})
                for frame in convert_arrow_table(table).iter_slices(BATCH_ROWS):
                    yield frame.clone


def _iter_batches(ipc_reader: Any) -> Iterator[pa.RecordBatch]:
    """Yield the validated record batches of an open IPC file or stream."""
    is_file = isinstance(ipc_reader, pa.ipc.RecordBatchFileReader)
    for batch in map(ipc_reader.get_batch, range(ipc_reader.num_record_batches)) if is_file else ipc_reader:
        batch.validate(full=True)  # the format has no checksums, and polars trusts its offsets
        yield batch


def _read_first_dictionary(file: SourceFile, column_index: int) -> list[pa.Array]:
    """Return the dictionary of a column in the first batch, as a list that is empty if the file has no batch."""
    with _open_ipc(file, [column_index]) as ipc_reader:
        return [batch.column(0).dictionary for batch in islice(_iter_batches(ipc_reader), 1)]


@contextmanager
def _open_ipc(file: SourceFile, column_indexes: list[int] | None = None) -> Generator[Any]:
    """Open pyarrow's reader for the columns at `column_indexes`, or for all. Its errors become DataError."""
    # Not memory-mapped: rewriting the file would crash the process, or alter the rows of an earlier prediction.
    with file.open() if file.is_remote else pa.OSFile(file.path) as stream:
        is_file_format = stream.read(len(ArrowFormat.magic_bytes)) == ArrowFormat.magic_bytes
        open_reader = pa.ipc.open_file if is_file_format else pa.ipc.open_stream
        stream.seek(0)
        try:
            yield open_reader(stream, options=pa.ipc.IpcReadOptions(included_fields=column_indexes))
        except (pa.ArrowException, OSError, pl.exceptions.PolarsError) as error:
            raise DataError(
                f"{file.display_path} is truncated, corrupt or not Arrow: {summarize_error(error)}."
            ) from None
