"""The kinds of value that settings take, and the base of every group of settings."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from maskwright import units

# What `tokenizer` names, if one is to be trained.
TOKENIZER_KINDS = ("wordpiece", "bpe", "unigram")
DELIMITERS = {"tab": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "}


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
