"""In-memory migration of results that earlier releases stored. Their files are never modified."""

import re
from dataclasses import replace

from groupfit.aggregation.totals import LOG_WEIGHTS, UNDEFINED
from groupfit.config.aggregation_plan import BUCKET_KEY, DECAY_KEY, TIME_KEY
from groupfit.formula.r_syntax import mask_nested_text
from groupfit.storage.metadata import RunMetadata

NAN_SQL = "'NaN'::DOUBLE"


def upgrade_metadata(metadata: RunMetadata) -> RunMetadata:
    """Return `metadata` with the totals of format 3, and the model rewritten to keep its original meaning."""
    half_life = metadata.model.get("half_life")
    if metadata.format_version < 4 and half_life and not str(half_life).endswith("obs"):
        metadata = replace(metadata, decays_by_bucket=True)
    if metadata.format_version >= 3:
        return metadata
    model, totals = dict(metadata.model), []
    for option in ("absorb", "cluster_by"):  # before format 3, a^b was a power and not an interaction
        model[option] = [f"({term})" if "^" in mask_nested_text(term) else term for term in model.get(option, ())]
    if str(model.get("window")).endswith("obs") and str(metadata.time_type).startswith("timestamp"):
        model["every"] = model.get("every") or "1d"  # an observation was a bucket, by default a day
    if any(re.search(r"(?i)\b(ln|log|log2|log10|sqrt)\s*\(", y) for y in model["y"]):
        totals.append(UNDEFINED)
    if model.get("weights"):
        totals.append(LOG_WEIGHTS)
    return replace(metadata, model=model, totals=metadata.totals or totals)


def get_missing_column_sql(format_version: int, has_observations: bool) -> dict[str, str]:
    """Return a substitute SQL expression for each column that `stats` lacks in `format_version`."""
    columns = {DECAY_KEY: BUCKET_KEY} if format_version < 4 else {}
    if format_version >= 3:
        return columns
    columns |= {UNDEFINED: NAN_SQL, LOG_WEIGHTS: NAN_SQL}
    return columns | {TIME_KEY: "bucket_start"} if has_observations else columns
