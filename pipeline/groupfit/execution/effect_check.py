"""Disambiguation of fixest's y ~ x | effect and ivreg's y ~ x | instrument, from the values of the term after |."""

import polars as pl

from groupfit.config.model import Model
from groupfit.errors import DataError


class EffectCheck:
    """Rejects an ambiguous effect of a formula whose levels are all numbers, of which some are fractional."""

    def __init__(self, model: Model) -> None:
        # The cell key of each effect whose levels so far are all numbers.
        self._key_names = {term: model.level_keys[term].name for term in model.ambiguous_effects}
        self._fractional_levels: dict[str, object] = {}

    def add_levels(self, keys: pl.DataFrame) -> None:
        """Inspect one batch of cell keys. A numeric column is rejected immediately, before its levels are fitted."""
        for term, key_name in list(self._key_names.items()):
            levels = keys[key_name].drop_nulls()
            is_text = levels.dtype == pl.String
            if not (is_text or levels.dtype.is_float() or levels.dtype.is_decimal()):
                continue
            # A text file's levels may still be unparsed text.
            values = (levels.str.replace(",", ".") if is_text else levels).cast(pl.Float64, strict=False)
            if values.has_nulls():
                del self._key_names[term]
            elif len(fractional := levels.filter(values != values.floor())):
                if not is_text:
                    raise _make_ambiguity_error(term, fractional[0])
                self._fractional_levels.setdefault(term, fractional[0])

    def validate_levels(self) -> None:
        """Raise a DataError for a text column, once every batch has shown that it holds only numbers."""
        for term, level in self._fractional_levels.items():
            if term in self._key_names:
                raise _make_ambiguity_error(term, level)


def _make_ambiguity_error(term: str, level: object) -> DataError:
    return DataError(
        f'--formula: "{term}" after the | has the fractional value {level}, so it could be a fixed effect or, as in '
        "ivreg, an instrument. To instrument x by z, write y ~ 1 | x ~ z, with any other terms instead of the 1. "
        "For an effect in each value of z, write y ~ x | factor(z)."
    )
