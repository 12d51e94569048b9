"""The types and the time zone that all files of a source are read with."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from groupfit.sources.columns import ColumnUse, Schema, select_types_affecting_stats, unify_schemas
from groupfit.sources.requirements import ColumnRequirements
from groupfit.sources.schema.column_traits import (
    ColumnTraits,
    infer_time_zone,
    merge_traits,
    select_text_fallback_uses,
    select_uses_with_trait,
    validate_traits,
)
from groupfit.sources.schema.file_groups import FileGroup
from groupfit.sources.schema.level_order import LevelOrder, merge_level_orders


class SourceProfile(NamedTuple):
    """The types and column traits of some files, independent of the source's other files."""

    file: str  # the display path of one of them, for messages
    types: Schema
    traits: ColumnTraits
    total_row_count: int = 0  # the number of totals rows that are excluded

    @classmethod
    def from_profiles(cls, profiles: Sequence[SourceProfile], allow_missing_columns: bool = False) -> Self:
        """Merge `profiles`, promoting their types. Raise DataError if they are incompatible."""
        traits = merge_traits(profile.traits for profile in profiles)
        schemas = ((profile.file, profile.types) for profile in profiles)
        types = unify_schemas(schemas, allow_missing_columns, select_text_fallback_uses(traits))
        return cls(profiles[0].file, types, traits, sum(profile.total_row_count for profile in profiles))

    @classmethod
    def from_file_groups(cls, groups: list[FileGroup], allow_missing_columns: bool = False) -> Self:
        """Return the merged profile of the files of `groups`."""
        profiles = [
            cls(group.reader.files[0].display_path, group.types, group.traits, group.totals_row_count)
            for group in groups
        ]
        return cls.from_profiles(profiles, allow_missing_columns)


class UnifiedSchema(NamedTuple):
    """The types, time zone and level orders that apply to every file of a source."""

    types: Schema
    time_zone: str
    # The declared orders, as text labels. A file without a declaration may add levels.
    level_orders: Mapping[ColumnUse, LevelOrder] = {}
    single_precision_uses: frozenset[ColumnUse] = frozenset()  # stored as float32 or float16 in some file

    @classmethod
    def from_profile(cls, profile: SourceProfile, requirements: ColumnRequirements) -> Self:
        """Return the schema of a whole source. Raise DataError if the traits of its files conflict."""
        types, traits = profile.types, profile.traits
        validate_traits(traits)
        time_zone = requirements.read_options.time_zone or infer_time_zone(traits, requirements.get_calendar_uses())
        single_precision_uses = frozenset(select_uses_with_trait(traits, "single precision"))
        return cls(types, time_zone, merge_level_orders(traits, types), single_precision_uses)

    def restrict_to(self, profile: SourceProfile) -> UnifiedSchema:
        """Return the part of this schema that affects the statistics of the files in `profile`.

        Those statistics can be reused while it is unchanged.
        """
        return UnifiedSchema(select_types_affecting_stats(self.types, profile.types), self.time_zone)
