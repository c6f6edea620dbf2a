"""What a setting is declared with: the kind of value that it takes, and where it applies."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints

from maskwright import families, units

# What `tokenizer` names, if one is to be trained.
TOKENIZER_KINDS = ("wordpiece", "bpe", "unigram", "char")
DELIMITERS = {"tab": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "}

# The commands that a setting can apply to. `compare` takes what `finetune` does.
PRETRAINING = ("pretrain",)
DISTILLING = ("distill",)
# Distilling is fine-tuning to a teacher's answers.
FINETUNING = ("finetune", "distill")
TRAINING = (*PRETRAINING, *FINETUNING)
TOKENIZING = ("prepare", "pretrain")
WRITING = ("prepare", *TRAINING)
READING = (*WRITING, "evaluate", "predict")
# A question about a run's settings, which it gets by dotted key and without those that have no value.
Condition = Callable[[Mapping[str, Any]], bool]


@dataclass(frozen=True)
class Use:
    """Where a setting applies. On a group of settings, `when` holds for all of them."""

    # The commands that act on it. The others refuse it.
    commands: tuple[str, ...] = TRAINING
    # Gives it a flag and a Python keyword: what `--help` shows for the value, or True to leave that to its type.
    flag: str | bool = False
    # The commands with that flag, if not all that act on it.
    flag_in: tuple[str, ...] = ()
    # The tasks that act on it, if not all. A task that is not named here may list it in its `own_settings`.
    tasks: tuple[str, ...] = ()
    # What else must hold for it to have an effect. Reports leave it out otherwise.
    when: Condition = lambda run: True
    # `fixed` is part of the run's identity. `free` may change; so may `kept`, which stays as it was unless it is given.
    on_resume: Literal["fixed", "can grow", "free", "kept"] = "fixed"
    # Whether stored runs may predate it, though recipes or plans set it. Its default is what those runs did.
    added_later: bool = False


UNREPORTED = Use(when=lambda run: False)


def given(key: str) -> Condition:
    return lambda run: key in run


def chosen(key: str, *values: str) -> Condition:
    """Return the condition that a setting is one of these values, or lists one."""
    return lambda run: any(value in listed(run.get(key, [])) for value in values)


def family_has(trait: str) -> Condition:
    return lambda run: bool(getattr(families.get(run["model.family"]), trait))


def _duration(value: Any) -> str:
    if units.parse_duration(value) <= 0:
        raise ValueError("it should be longer than zero")
    return str(value)


def interval(value: Any) -> int | str:
    return int(value) if str(value).isdigit() and int(value) else _duration(value)


def listed(value: Any) -> Any:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


def one_character(value: str) -> str:
    character = DELIMITERS.get(value.lower(), "\t" if value == "\\t" else value)
    if len(character) != 1 or character in '"\r\n':
        raise ValueError(f"it should be one character, or one of {', '.join(DELIMITERS)}")
    return character


def sums_to_one(shares: list[float]) -> list[float]:
    if len(shares) != 3 or abs(sum(shares) - 1) > 1e-6:
        raise ValueError("it should be three shares that add up to 1")
    return shares


Count = Annotated[int, BeforeValidator(units.parse_count), Field(gt=0)]
Duration = Annotated[str, BeforeValidator(_duration)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Dropout = Annotated[float, Field(ge=0, lt=1)]
Length = Annotated[int, Field(ge=8)]
Whole = Annotated[int, Field(ge=0)]
Weight = Annotated[float, Field(ge=0)]
Names = Annotated[list[str], BeforeValidator(listed)]
# One of our own words, which may be typed in any letter case. So may the choices of a `Literal`.
Keyword = Annotated[str, StringConstraints(to_lower=True)]


class SettingsGroup(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        validate_by_name=True,
        serialize_by_alias=True,
        defer_build=True,
    )
