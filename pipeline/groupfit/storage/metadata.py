"""The content of run.json, as a typed record."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self, TypedDict

FORMAT_VERSION = 4
NULLABLE_KEYS = ("time_type", "since_last_run")  # written as null; any other key is omitted if its value is None


class UnmatchedSummary(TypedDict):
    """The rows that had no match in one lookup table."""

    lookup: str
    rows: int
    example: str | None


class RunDelta(TypedDict):
    """The differences between the counts of a run and those of the previous run."""

    files: int
    rows_used: int
    rows_dropped: int
    groups: int


@dataclass(kw_only=True)
class RunMetadata:
    """The description of one run. The fields are the keys of run.json, in order; older formats lack some of them."""

    # The model, and the types that the data gave it. See ResultSchema.
    format_version: int
    model: Mapping[str, Any]
    has_adaptive_se: bool = False  # the data chose the model's `se`
    has_holdout_x_keys: bool = False  # see Model
    x_types: Sequence[str]
    time_type: str | None
    time_zone: str = "UTC"
    totals: Sequence[str] = ()
    level_orders: Mapping[str, Sequence[str]] = field(default_factory=dict)
    scaled_terms: Sequence[str] = ()  # releases before 0.4.0 scaled none
    decays_by_bucket: bool | None = None  # a half-life from before 0.4.0, or a roll-up of one
    keys: Sequence[str]

    # The tables.
    run_id: str
    groups: int
    groups_by_status: dict[str, int]
    rows_used: int
    rows_dropped: int
    rows_undefined: int = 0
    rows_held_out: int = 0
    rows_unscored: int = 0  # of a holdout or a back-test

    # The inputs. A roll-up has `rolled_up_from`, and none of the fields after `files_ignored`.
    sources: Sequence[str] = ()
    reading: dict[str, Any] = field(default_factory=dict)  # the values of ReadOptions
    row_key: dict[str, Any] | None = None  # the values of RowKeyOptions, with --unique
    empty_text_is_missing: bool = False  # releases before 0.4.0 read an empty string as a value
    rolled_up_from: list[str] | None = None  # run ids
    files_read: int = 0
    files_reused: int = 0
    files_ignored: int = 0
    first_ignored: list[str] | None = None
    total_rows: int | None = None  # the number of skipped rows that hold a table's totals
    rows_replaced: int | None = None  # by a later row with the same --unique key
    keys_differing_in_case: dict[str, int] | None = None
    unmatched: list[UnmatchedSummary] | None = None

    # The execution.
    started_at: str = "epoch"
    finished_at: str = "epoch"
    seconds: float = 0
    versions: dict[str, str] = field(default_factory=dict)
    since_last_run: RunDelta | None = None
    skipped_rules: list[str] | None = None  # the rules that --skip-rules overrode
    earlier_runs: list[str] | None = None  # the directories of the retained runs, newest first; None if unpublished

    _stored: dict[str, Any] | None = field(default=None, init=False, repr=False, compare=False)  # `replace` resets it

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> Self:
        """Build the record from parsed JSON. Raise a TypeError if a key that every format has is missing."""
        metadata = cls(**{key: content[key] for key in JSON_KEYS if key in content})
        metadata._stored = content
        return metadata

    def to_dict(self) -> dict[str, Any]:
        """Return the content of run.json in JSON types. A loaded record returns exactly the keys that it had."""
        if self._stored is not None:
            return self._stored
        content = {key: value for key in JSON_KEYS if (value := getattr(self, key)) is not None or key in NULLABLE_KEYS}
        return dict(json.loads(json.dumps(content)))

    @property
    def file_count(self) -> int:
        """The number of input files whose rows are in the result."""
        return self.files_read + self.files_reused


JSON_KEYS = [item.name for item in fields(RunMetadata) if item.init]
