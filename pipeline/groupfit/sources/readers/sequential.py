"""The base class of readers for a single file that can only be read from its start."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from groupfit.sources.columns import Schema, add_file_index, to_frame_schema
from groupfit.sources.reader import HEAD_ROWS, FrameLoader, Reader


@dataclass
class SequentialReader(Reader):
    """Implements Reader on top of `stream_loaders`."""

    row_estimate: int

    def stream_loaders(self, head_only: bool, numeric_types: Schema) -> Iterator[FrameLoader]:
        """Yield loaders like `iter_loaders`, but without FILE_INDEX_COLUMN. With `head_only`, a few rows suffice."""
        raise NotImplementedError

    @cached_property
    def _head(self) -> pl.DataFrame:
        frames = (load_frame() for load_frame in self.stream_loaders(True, {}))
        first_frame = next((frame for frame in frames if len(frame)), pl.DataFrame(schema=to_frame_schema(self.types)))
        return add_file_index(first_frame.head(HEAD_ROWS))

    def read_head(self) -> pl.DataFrame:
        return self._head

    def iter_loaders(self, numeric_types: Schema) -> Iterator[FrameLoader]:
        def wrap_loader(load_frame: FrameLoader) -> FrameLoader:
            return lambda: add_file_index(load_frame())

        return map(wrap_loader, self.stream_loaders(False, numeric_types))

    def estimate_row_count(self) -> int:
        return self.row_estimate

    def select_files(self, indexes: list[int]) -> Reader:
        return self
