"""Generation of typer commands, with their options and help, from the option records."""

import inspect
from collections.abc import Callable
from dataclasses import MISSING
from typing import Annotated, Any, cast

import typer
from typer.core import TyperArgument, TyperCommand

from groupfit.config.declaration import Option, get_declared_options

MIN_OPTIONS_FOR_SECTIONS = 20
# The heading of each section of a long help, by the section's first option.
SECTION_HEADINGS = {
    "x": "Model",
    "se": "Standard errors and intervals",
    "test": "Tests and validation",
    "time_unit": "Time",
    "out": "Output",
    "separator": "Reading",
    "join": "Lookup tables",
    "unique": "Corrections",
    "memory_limit": "Execution",
}

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)


def register_command(record_type: type, *examples: str, required: str = "") -> Callable[[Callable[..., None]], None]:
    """Return a decorator that adds a command to `app`, with the options of `record_type` as its ** parameter.

    `required` names an option that is mandatory on the command line only.
    """

    def register_function(function: Callable[..., None]) -> None:
        *explicit, _ = inspect.signature(function).parameters.values()
        generated = [_build_parameter(option, required) for option in get_declared_options(record_type).values()]
        positional = [parameter for parameter in explicit if parameter.kind != parameter.KEYWORD_ONLY]
        signature = inspect.Signature([*positional, *generated, *explicit[len(positional) :]])
        cast(Any, function).__signature__ = signature
        function.__annotations__ = {name: parameter.annotation for name, parameter in signature.parameters.items()}
        lines = "".join(f"\n  groupfit {function.__name__} {example}" for example in examples)
        app.command(cls=_SectionedCommand, epilog=f"\b\nExamples:{lines}")(function)

    return register_function


class _IdentityCoercion:
    """Replaces typer's validation of a parameter, which imports pydantic. `parse_options` validates every value."""

    def coerce(self, value: Any, **_: Any) -> Any:
        return list(value) if isinstance(value, tuple) else value


class _SectionedCommand(TyperCommand):
    """A command whose help has sections, and shows each argument as its metavar, without typer's braces and type."""

    def get_params(self, ctx: Any) -> list[Any]:
        parameters = super().get_params(ctx)
        for parameter in parameters:
            cast(Any, parameter).get_runtime_param = _IdentityCoercion
        return parameters

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(str(item.metavar) for item in self.params if isinstance(item, TyperArgument))]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        headings = SECTION_HEADINGS if len(self.params) >= MIN_OPTIONS_FOR_SECTIONS else {}
        sections: dict[str, list[tuple[str, str]]] = {}
        heading = "Options"
        for parameter in self.get_params(ctx):
            if not (record := parameter.get_help_record(ctx)):
                continue
            if isinstance(parameter, TyperArgument):
                sections.setdefault("Arguments", []).append((str(parameter.metavar), record[1]))
            else:
                heading = headings.get(parameter.name or "", heading)
                sections.setdefault(heading, []).append(record)
        for heading, records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(records)


def _build_parameter(option: Option, required: str) -> inspect.Parameter:
    """Return the keyword parameter from which typer generates `option`."""
    kind, description = option.value_type, option.help
    if kind is list:
        kind = list[str]
    elif isinstance(kind, tuple):
        description += f" One of: {' '.join(kind)}"
        kind = str
    parser = _make_number_parser(kind) if kind in (int, float) else None
    typer_option = typer.Option(option.flag, metavar=option.metavar or None, description=description, callback=parser)
    default = None if option.default == () else option.default
    if option.name == required or default is MISSING:
        default = inspect.Parameter.empty
    return inspect.Parameter(
        option.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, typer_option]
    )


def _make_number_parser(number_type: type) -> Callable[[str | None], Any]:
    """Return a parser for int or float options. Unlike typer's, its error names the value."""

    def parse_number(text: str | None) -> Any:
        try:
            return None if text is None else number_type(text)
        except ValueError:
            raise typer.BadParameter(f"{text!r} is not {'an integer' if number_type is int else 'a number'}.") from None

    return parse_number
