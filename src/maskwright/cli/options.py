"""How commands declare their options. Those that are settings come from the schema, which also checks their values."""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar, get_origin

import typer

from maskwright.config.catalogue import Setting, keywords, with_keywords
from maskwright.config.fields import WRITING

_Command = TypeVar("_Command", bound=Callable[..., Any])


def option(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help, show_default=False)


def argument(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=help, show_default=False)


def flags_of(command: str) -> Callable[[_Command], _Command]:
    """Give a function the options that state settings in this command. They arrive in its `**settings`."""

    def decorate(function: _Command) -> _Command:
        annotations = {name: _as_option(setting) for name, setting in keywords(command).items()}
        if command in WRITING:
            annotations |= {"config": _Config, "set": _Set}
        vars(function)["__signature__"] = with_keywords(function, annotations)
        return function

    return decorate


def _as_option(setting: Setting) -> Any:
    if setting.annotation in (bool, bool | None):
        # A run may switch on what stored runs predate, whatever its default.
        is_off = setting.default is False and not setting.use.added_later
        names = setting.flag if is_off else f"{setting.flag}/--no-{setting.flag.removeprefix('--')}"
        return Annotated[bool | None, typer.Option(names, help=setting.help, show_default=False)]
    metavar = setting.use.flag if isinstance(setting.use.flag, str) else "|".join(setting.choices)
    is_list = get_origin(setting.annotation) is list
    help = f"{setting.help} Repeatable." if is_list else setting.help
    declaration = typer.Option(setting.flag, metavar=metavar, help=help, show_default=False)
    return Annotated[list[str] | None if is_list else str | None, declaration]


Model = Annotated[str, argument("MODEL", "A run, a Transformers folder or a Hub name.")]
Out = Annotated[str, option("RUN", "The run's folder.")]
_Config = Annotated[str | None, option("FILE", "Settings in YAML; or a bert_config.json or ALBERT config.")]
_Set = Annotated[list[str] | None, option("KEY=VALUE", "Any setting, such as model.dropout=0.1. Repeatable.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Check everything and print the plan, but do not train.")]
PlanFor = Annotated[str | None, option("GPUS", "Make a dry run for GPUs that are not here, such as 8xh100.")]
