"""Column properties that must be validated across all files of a source, such as a unit or a decimal mark.

The manifest stores them per batch of files, so a refresh validates the source as a full run would, without reading it.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from groupfit.errors import DataError
from groupfit.sources.columns import ColumnUse
from groupfit.sources.schema.value_formats import CURRENCIES


class ExampleValue(NamedTuple):
    """The file and value in which a trait was first found, for messages."""

    file: str
    value: str = ""


# The first example of each (use, trait). Manifests store these trait names:
#   "guessed"            the format was guessed from the first rows, and reading verifies it
#   "comma"              it has decimal commas
#   "point by default"   nothing in its file shows whether 1.150 means 1150
#   "%", "no %", "$", …  its unit
#   "coded", "uncoded"   all of a file's values parse as YYYYMMDD or YYYYMM, or not
#   "decade 196", …      it has two-digit years in that decade
#   "offset", "zone …"   it has times with a nonzero UTC offset, or a stored time zone
#   "spelt"              a key or level that a file stores as text, whatever type that text was parsed as
#   "not text"           a key or level that a file stores in a type which can't be compared with text
#   "category"           its writer declared it categorical
#   "levels […]"         its writer declared this order of the levels
#   "single precision"   it is stored as float32 or float16
type ColumnTraits = dict[tuple[ColumnUse, str], ExampleValue]
DECADES = range(196, 207)
PIVOT_DECADE = 200  # the first decade in which a two-digit year is parsed as 20xx


def merge_traits(all_traits: Iterable[ColumnTraits]) -> ColumnTraits:
    """Return the union of `all_traits`. Each trait keeps its first example."""
    merged: ColumnTraits = {}
    for traits in all_traits:
        merged = traits | merged
    return merged


def has_guessed_format(traits: ColumnTraits) -> bool:
    """Return whether the format of any column was guessed from its first rows."""
    return any(trait == "guessed" for _, trait in traits)


def needs_full_inference(traits: ColumnTraits) -> bool:
    """Return whether there are decimal commas or percentages, which invalidate the guessed formats of other files."""
    return any(trait in ("comma", "%") for _, trait in traits)


def select_uses_with_trait(traits: ColumnTraits, trait: str) -> set[ColumnUse]:
    """Return the uses that have `trait`."""
    return {use for use, name in traits if name == trait}


def select_text_fallback_uses(traits: ColumnTraits) -> set[ColumnUse]:
    """Return the keys and levels that can be reread as text if they parse as numbers in only some files."""
    return select_uses_with_trait(traits, "spelt") - select_uses_with_trait(traits, "not text")


def find_mixed_units[T](examples: Mapping[str, T]) -> Iterator[tuple[T, T]]:
    """Return pairs of examples with different units, given one column's `examples` by trait."""
    units = [examples[symbol] for symbol in (*CURRENCIES, "%") if symbol in examples]
    if "%" in examples and "no %" in examples:
        units = [examples["%"], examples["no %"]]
    return ((units[0], other) for other in units[1:])


def validate_traits(traits: ColumnTraits) -> None:
    """Raise DataError if files disagree on a decimal mark or a unit, or if a column's dates are ambiguous."""
    comma = next((example for (_, trait), example in traits.items() if trait == "comma"), None)
    examples_by_use: dict[ColumnUse, dict[str, ExampleValue]] = {}
    for (use, trait), example in traits.items():
        examples_by_use.setdefault(use, {})[trait] = example
    for use, examples in examples_by_use.items():
        if comma and "point by default" in examples:
            reason = f"whose mark may be for decimals or thousands, since {comma.file} has decimal commas."
            raise _make_value_error(use, examples["point by default"], f"{reason} Give --decimal . or --decimal ,")
        for first, other in find_mixed_units(examples):
            raise _make_value_error(use, other, f'but {first.file} has "{first.value}". Give the column one unit.')
        if "coded" in examples and "uncoded" not in examples:
            date_format = "%Y%m%d" if len(examples["coded"].value.partition(".")[0].strip()) > 6 else "%Y%m"
            expression = f"{use.column} + 0" if use.column.isidentifier() else f'\\"{use.column}\\" + 0'
            reason = (
                f"and all its values parse as dates. Give --date-format {date_format} if they are, "
                f'or "{expression}" if they are plain numbers.'
            )
            raise _make_value_error(use, examples["coded"], reason)
        # 95 to 05 parses as 1995 to 2005, which is plausible. 65 to 75 would span 1969 to 2068, which is not.
        decades = [decade for decade in DECADES if f"decade {decade}" in examples]
        if decades and decades[0] < PIVOT_DECADE <= decades[-1] and decades[-1] - decades[0] >= 5:
            first, last = (examples[f"decade {decade}"] for decade in (decades[0], decades[-1]))
            reason = (
                f'which would be in the {decades[-1]}0s, while "{first.value}" in {first.file} would be in the '
                f"{decades[0]}0s. Write years with four digits, or choose the century in an expression with strptime()."
            )
            raise _make_value_error(use, last, reason)


def infer_time_zone(traits: ColumnTraits, uses: Collection[ColumnUse]) -> str:
    """Return the stored time zone of `uses`, else UTC. Raise DataError for UTC offsets or for several zones."""
    use_traits = [(use, trait, example) for (use, trait), example in traits.items() if use in uses]
    hint = "Give the time zone, as in --time-zone Europe/Berlin or --time-zone UTC."
    for use, trait, example in use_traits:
        if trait == "offset":
            raise _make_value_error(use, example, f"whose offset doesn't identify a time zone. {hint}")
    zones = {trait.removeprefix("zone "): example for _, trait, example in use_traits if trait.startswith("zone ")}
    if len(zones) > 1:
        conflict = " and in ".join(f"{zone} in {example.file}" for zone, example in list(zones.items())[:2])
        raise DataError(f"The source has times in {conflict}. {hint}")
    return next(iter(zones), "UTC")


def _make_value_error(use: ColumnUse, example: ExampleValue, reason: str) -> DataError:
    """Return an error that names the file, column and value of `example`, followed by `reason`."""
    value = f'"{example.value[:80]}"' if example.value else "plain numbers"
    return DataError(f'{example.file}: column "{use.column}" holds {value}, {reason}')
