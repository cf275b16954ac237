"""Flags made from a config class, so that each option is declared once."""

import inspect
import io
import logging
import sys
from collections.abc import Callable
from dataclasses import fields
from typing import Annotated, Any, TypeVar

import typer

from chvit.devices import is_first_process
from chvit.options import Options, base_type, flag

Command = TypeVar("Command", bound=Callable[..., None])
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def options_of(kind: type[Options]) -> Callable[[Command], Command]:
    """Give a command's `**options` a flag for each field of `kind`. A flag that is not passed arrives as None."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        parameters = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        for spec in fields(kind):
            own, name = base_type(spec.type), flag(spec.name)
            metavar = "|".join(spec.metadata.get("choices", ())) or {list: "A,B", dict: "KEY=VALUE"}.get(own)
            details = typer.Option(
                f"{name}/--no-{name[2:]}" if own is bool else name,
                help=spec.metadata["help"] + ("" if spec.default is None else f" Default: {spec.default}."),
                metavar=metavar or ("PATH" if spec.metadata.get("path") else None),
                rich_help_panel=spec.metadata["section"],
                show_default=False,
            )
            parsed: Any = {list: str, dict: list[str]}.get(own, own)
            annotation = Annotated[parsed | None, details]
            parameters.append(
                inspect.Parameter(spec.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            )
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def given(**options: Any) -> dict[str, Any]:
    """The flags that were passed."""
    return {name: value for name, value in options.items() if value is not None and value != []}


class _Stderr(logging.Handler):
    """Looks sys.stderr up each time, so that lines appear above a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        print(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage(), file=sys.stderr)


def show_messages() -> None:
    """Print the library's messages, once however many processes run."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a class name may not fit the terminal's encoding
    logger = logging.getLogger("chvit")
    if not any(isinstance(handler, _Stderr) for handler in logger.handlers):
        logger.addHandler(_Stderr())
    logger.setLevel(logging.INFO if is_first_process() else logging.ERROR)
