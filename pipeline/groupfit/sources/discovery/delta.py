"""Listing of the Parquet files in the latest version of a Delta table."""

import os
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
lazy from deltalake import DeltaTable

from groupfit.errors import DataError, require_extra, summarize_error
from groupfit.runtime import s3
from groupfit.sources.files import DeltaLogEntry

# These need at most a cast to the table's types.
SUPPORTED_FEATURES = {"timestampNtz", "v2Checkpoint", "vacuumProtocolCheck", "typeWidening", "variantType"}
FEATURES_ALLOWED_IF_UNUSED = {"deletionVectors", "columnMapping"}
TYPE_CHANGES_KEY = b"delta.typeChanges"  # in the metadata of a field whose type was widened


def list_live_files(directory: str) -> dict[str, DeltaLogEntry]:
    """Return the log entry of each file in the table's latest version, by path relative to `directory`."""
    require_extra("delta", f"Reading the Delta table {directory}", "deltalake")
    options, secrets = _get_storage_options(directory) if s3.is_s3_url(directory) else ({}, {})
    try:
        uri = directory if options else os.path.abspath(directory)
        table = DeltaTable(uri, storage_options=options | secrets or None)
        unsupported_feature = _find_unsupported_feature(table)
        actions = [] if unsupported_feature else _list_add_actions(table)
        schema = pa.schema(table.schema().to_arrow())
    except Exception as error:  # deltalake also raises bare Exceptions
        message = str(error)
        for secret in secrets.values():
            message = message.replace(secret, "…")
        raise DataError(f"Can't read the Delta table {directory}: {summarize_error(Exception(message))}.") from None
    if any(":/" in action["path"] or action["path"].startswith("/") for action in actions):
        unsupported_feature = "files outside its directory, as a shallow clone does"
    if unsupported_feature:
        raise DataError(
            f"The Delta table {directory} uses {unsupported_feature}, which groupfit can't read. In Python, try "
            f'groupfit.fit(deltalake.QueryBuilder().register("t", deltalake.DeltaTable({directory!r}))'
            '.execute("SELECT * FROM t"), …).'
        )
    if not actions:
        raise DataError(f"The Delta table {directory} has no rows.")
    widened_types = tuple(
        f"{field.name}: {field.type}" for field in schema if TYPE_CHANGES_KEY in (field.metadata or {})
    )
    entries = {}
    for action in sorted(actions, key=lambda action: action["path"]):
        path = unquote(action.pop("path"))
        partitions = {name.removeprefix("partition."): value for name, value in action.items()}
        entries[path] = DeltaLogEntry(directory, schema, partitions, widened_types)
    return entries


def _list_add_actions(table: Any) -> list[dict[str, Any]]:
    """Return the path and the partition values of each live file."""
    columns = ["path", *(f"partition.{name}" for name in table.metadata().partition_columns)]
    actions = pa.table(table.get_add_actions(flatten=True))
    return list(actions.select(columns).to_pylist()) if len(actions) else []


def _find_unsupported_feature(table: Any) -> str | None:
    """Return the name of a feature in use that makes the files' rows differ from the table's, or None."""
    features = set(table.protocol().reader_features or ())
    if table.metadata().configuration.get("delta.columnMapping.mode", "none").lower() != "none":
        return "column mapping"
    if unknown_features := features - SUPPORTED_FEATURES - FEATURES_ALLOWED_IF_UNUSED:
        return ", ".join(sorted(unknown_features))
    if "deletionVectors" in features:
        try:
            has_deletions = any(batch.num_rows for batch in table.deletion_vectors())
        except Exception:  # if they can't be listed, assume that some exist
            has_deletions = True
        return "deletion vectors" if has_deletions else None
    return None


def _get_storage_options(directory: str) -> tuple[dict[str, str], dict[str, str]]:
    """Return boto3's (endpoint settings, credentials) in the form of deltalake's `storage_options`."""
    settings = s3.build_polars_options(directory.rstrip("/") + "/")
    provider = settings.get("credential_provider")
    options = {name: value for name, value in settings["storage_options"].items() if name.startswith("aws_")}
    return options, provider()[0] if callable(provider) else {}
