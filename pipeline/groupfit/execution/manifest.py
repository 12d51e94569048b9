"""The manifest, inputs.json: a run's input files, their batches, and the stored files that a later run may reuse."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import polars as pl
import pyarrow as pa

from groupfit.config.options import Address
from groupfit.errors import UsageError
from groupfit.results.result_set import ResultSet
from groupfit.runtime.frames import to_arrow
from groupfit.scan.batches import FileBatch, StoredFile, StoredKeys
from groupfit.scan.unmatched import UnmatchedRows
from groupfit.sources.columns import ColumnUse, Schema
from groupfit.sources.files import SourceFile
from groupfit.sources.schema.column_traits import ColumnTraits, ExampleValue
from groupfit.sources.schema.unified_schema import SourceProfile, UnifiedSchema
from groupfit.storage.interface import Storage
from groupfit.storage.runs import add_checksum

# Files that are aggregated together, and reread together if one changes. A batch without cells has no stored file.
type StoredBatch = FileBatch[StoredFile]


@dataclass(frozen=True)
class Manifest:
    """The inputs of one run, and the checksums of its tables."""

    cache_key: str | None  # all that the statistics depend on besides the data; None if they cannot be reused
    batches: list[StoredBatch]
    checksums: dict[str, str | None]  # by table
    in_memory_run_ids: list[str]  # the runs over in-memory data whose rows are in this result
    lookup_checksums: Sequence[str] = ()  # by lookup table
    lookup_rows: StoredFile | None = None  # a hash of each lookup row, to distinguish added rows from changed ones

    @classmethod
    def from_dict(cls, content: dict[str, Any] | None) -> Self | None:
        """Build the manifest from parsed JSON. Return None for None, which stands for a missing or damaged file."""
        if content is None:
            return None
        return cls(
            content["recipe"],
            list(map(_decode_batch, content["batches"])),
            content["checksums"],
            content["origins"],
            content.get("lookup_checksums", []),
            StoredFile(*content["lookup_rows"]) if content.get("lookup_rows") else None,
        )

    def to_bytes(self) -> bytes:
        """Return the content of inputs.json, which includes its own checksum."""
        content = {
            "recipe": self.cache_key,
            "batches": list(map(_encode_batch, self.batches)),
            "checksums": self.checksums,
            "origins": self.in_memory_run_ids,
            "lookup_checksums": self.lookup_checksums,
            "lookup_rows": self.lookup_rows,
        }
        return json.dumps(add_checksum(content)).encode()

    @property
    def files(self) -> list[SourceFile]:
        return [file for batch in self.batches for file in batch.files]

    @property
    def reusable_names(self) -> list[str]:
        """The names of the stored files that a later run may need."""
        other_files = [self.lookup_rows, *(batch.keys.file for batch in self.batches if batch.keys)]
        return [*list_stats_names(self.batches), *(file.name for file in other_files if file)]

    def select_unchanged_batches(self, files: Iterable[SourceFile]) -> list[StoredBatch]:
        """Return the batches whose files are all in `files`, with the same sizes and signatures."""
        current_files = set(files)
        return [batch for batch in self.batches if current_files.issuperset(batch.files)]


def has_valid_checksum(file: StoredFile | None, storage: Storage) -> bool:
    """Return whether a stored file has its recorded checksum. None, a batch without a file, is valid."""
    return file is None or storage.get_checksum(file.name) == file.checksum


def list_stats_names(batches: Iterable[StoredBatch]) -> list[str]:
    """Return the names of the files that store the statistics of `batches`."""
    return [batch.result.name for batch in batches if batch.result]


def list_input_files(result_set: ResultSet) -> list[SourceFile]:
    """Return the source files of a result, or none if its manifest is unreadable."""
    manifest = Manifest.from_dict(result_set.load_input_record())
    return manifest.files if manifest else []


def validate_output_address(address: Address, source_files: Iterable[SourceFile]) -> None:
    """Raise a UsageError if writing to `address` would overwrite one of `source_files`."""
    paths = (os.fspath(address), os.path.realpath(os.path.expanduser(address)))
    if any(file.real_path in paths for file in source_files):
        raise UsageError(f"--out {address} is one of the sources. Specify another file.")


def _encode_batch(batch: StoredBatch) -> dict[str, Any]:
    """Return a batch as a JSON object. A file without a reliable signature gets "", so it is never reused."""
    return {
        "files": [
            [file.path, file.label, file.real_path, file.size, file.signature if file.has_reliable_signature else ""]
            for file in batch.files
        ],
        "types": _encode_schema(batch.profile.types),
        "evidence": _encode_traits(batch.profile.traits),
        "total_rows": batch.profile.total_row_count,
        "without_match": batch.unmatched,
        "read_as": _encode_schema(batch.read_schema.types if batch.read_schema else {}),
        "zone": batch.read_schema and batch.read_schema.time_zone,
        "state": batch.result and batch.result.name,
        "checksum": batch.result and batch.result.checksum,
        "keys": batch.keys and batch.keys._asdict() | {"traits": _encode_traits(batch.keys.traits)},
    }


def _decode_batch(item: dict[str, Any]) -> StoredBatch:
    """Invert `_encode_batch`, with defaults for the keys that older formats lack."""
    files = [SourceFile(path, path, *attributes) for path, *attributes in item["files"]]
    traits = _decode_traits(item.get("evidence", ()))
    source_name = files[0].display_path if files else ""
    profile = SourceProfile(source_name, _decode_schema(item["types"]), traits, item.get("total_rows", 0))
    read_schema = UnifiedSchema(_decode_schema(item["read_as"]), item.get("zone", "UTC"))
    stored_file = item["state"] and StoredFile(item["state"], item["checksum"])
    unmatched = [UnmatchedRows(*values) for values in item.get("without_match", ())]
    if keys := item.get("keys"):
        key_file = keys["file"] and StoredFile(*keys["file"])
        keys = StoredKeys(**keys | {"file": key_file, "traits": _decode_traits(keys["traits"])})
    return FileBatch(files, profile, None, read_schema, stored_file, unmatched, keys)


def _encode_traits(traits: ColumnTraits) -> list[list[str]]:
    return [[*use, trait, *example] for (use, trait), example in traits.items()]


def _decode_traits(items: Iterable[list[Any]]) -> ColumnTraits:
    return {(ColumnUse(column, role), trait): ExampleValue(*example) for column, role, trait, *example in items}


def _encode_schema(schema: Schema) -> str:
    """Return `schema` as a hex-encoded Arrow IPC schema whose field names are JSON."""
    frame = pl.DataFrame(schema={json.dumps(use): dtype for use, dtype in schema.items()})
    return str(to_arrow(frame).schema.serialize().to_pybytes().hex())


def _decode_schema(text: str) -> Schema:
    """Invert `_encode_schema`."""
    schema = pl.Schema(pa.ipc.read_schema(pa.py_buffer(bytes.fromhex(text))))
    return {ColumnUse(*json.loads(name)): dtype for name, dtype in schema.items()}
