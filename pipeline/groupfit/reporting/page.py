"""Assembly of the report: one HTML file with the data, the chart specs and the scripts that render them."""

import base64
import json
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2
import polars as pl
import vl_convert
from zlib_ng import zlib_ng

from groupfit.config.options import ReportOptions
from groupfit.execution.manifest import list_input_files, validate_output_address
from groupfit.reporting import charts
from groupfit.reporting.content import build_page_data
from groupfit.results.result_set import open_result_set
from groupfit.runtime.engine import start_engine
from groupfit.storage.atomic_file import write_atomically


def write_report(options: ReportOptions) -> None:
    """Write the report of `options.result` to `options.out`."""
    with start_engine(options, private=True) as engine:
        result_set = open_result_set(options.result)
        validate_output_address(options.out, list_input_files(result_set))
        data = build_page_data(result_set, engine, list(options.group), not options.no_points)
        templates = {"fit": charts.build_fit_chart(data["axes"], 0), "distribution": charts.build_distribution_chart()}
        if result_set.schema.model.has_categories:
            templates["levels_horizontal"] = charts.build_levels_chart(is_horizontal=True)
            templates["levels_vertical"] = charts.build_levels_chart(is_horizontal=False)
        if data["is_rolling"]:
            templates["time"] = charts.build_time_chart(data["time_is_date"])
        specs = {name: chart.to_dict(validate=False) for name, chart in templates.items()}
        page = _load_template().generate(
            data=data,
            metadata=result_set.metadata,
            encoded_data=_encode_page_data(data | {"specs": specs}),
            vega=_load_vega_bundle(),
        )
        with write_atomically(options.out, engine.scratch_directory) as path, path.open("w", encoding="utf-8") as file:
            file.writelines(page)


def _encode_page_data(data: dict[str, Any]) -> Iterator[str]:
    """Yield `data` as gzipped JSON in Base64, which also keeps user text from closing the script element."""
    compressor, pending = zlib_ng.compressobj(level=2, wbits=31), b""
    for text in _serialize_json(data):
        pending += compressor.compress(text.encode())
        length = len(pending) - len(pending) % 3  # Base64 would pad any other length
        yield base64.b64encode(pending[:length]).decode()
        pending = pending[length:]
    yield base64.b64encode(pending + compressor.flush()).decode()


def _serialize_json(members: dict[str, Any]) -> Iterator[str]:
    """Yield a JSON object in chunks. A data frame becomes an object of arrays, with null for non-finite values."""
    yield "{"
    for index, (name, value) in enumerate(members.items()):
        yield f'{"," if index else ""}"{name}":'
        if isinstance(value, pl.DataFrame):
            yield from _serialize_json(value.to_dict())
        elif isinstance(value, pl.Series):
            yield pl.DataFrame({"v": value.implode()}).write_ndjson().removeprefix('{"v":').removesuffix("}\n")
        else:
            yield json.dumps(value, allow_nan=False, separators=(",", ":"))
    yield "}"


@cache
def _load_vega_bundle() -> str:
    """Return the JavaScript of Vega and Vega-Lite, escaped for an inline script element."""
    return vl_convert.javascript_bundle().replace("</script", r"<\/script")  # type: ignore[call-arg,unused-ignore]


def _load_template() -> jinja2.Template:
    def read_asset(name: str) -> str:
        return files("groupfit.reporting").joinpath(name).read_text(encoding="utf-8")

    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(read_asset), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.globals["read_asset"] = read_asset  # scripts and styles are not templates
    return environment.get_template("report.html")
