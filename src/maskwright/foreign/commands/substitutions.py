"""Finds a shell's substitutions, and fills in those that follow from the text alone. It runs nothing."""

import ast
import operator
import re
from dataclasses import dataclass, field

# A pattern cannot count brackets, so it is written out to this depth.
_DEEPEST = 8
_LONGEST_SUM = 200
_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.Mod: operator.mod,
}
_VARIABLE = re.compile(r"\$\{(?P<name>\w+)(?:(?P<how>:?[-=])(?P<default>.*))?\}|\$(?P<bare>\w+)", re.DOTALL)
# A substitution stays one word, since these stand in for its special characters while the text is split.
_SPECIAL = " \t;&|'\"\\#>,"
_STAND_INS = "".join(chr(0xE000 + index) for index in range(len(_SPECIAL)))


def _bracketed(left: str, right: str) -> str:
    pattern = "(?!)"
    for _ in range(_DEEPEST):
        pattern = rf"""\{left}(?:'[^']*'|"[^"]*"|[^{left}{right}]|{pattern})*+\{right}"""
    return pattern


# A backtick that opens the text is Markdown's.
PATTERN = re.compile(rf"\$(?:{_bracketed('(', ')')}|{_bracketed('{', '}')}|[A-Za-z_]\w*|[\d@*$])|(?<=.)`[^`#]+`")


def found_in(text: str) -> list[str]:
    """Return the outermost substitutions in a word, or in words."""
    return PATTERN.findall(f" {text}")


def hidden(text: str) -> str:
    """Return the text with nothing in its substitutions at which it would be split."""
    return PATTERN.sub(lambda match: match[0].translate(str.maketrans(_SPECIAL, _STAND_INS)), text)


def shown(text: str) -> str:
    """Undo `hidden`."""
    return text.translate(str.maketrans(_STAND_INS, _SPECIAL))


@dataclass
class Variables:
    """What a script has set so far."""

    values: dict[str, str] = field(default_factory=dict)
    # Each `${NAME:-default}` whose default was taken, though the old shell may have had the variable.
    assumed: dict[str, str] = field(default_factory=dict)

    def fill_in(self, word: str) -> str:
        """Return a word with its variables, their defaults and sums of whole numbers filled in. The rest stays."""
        return PATTERN.sub(lambda match: self._value(match[0]), f" {word}")[1:]

    def _value(self, text: str) -> str:
        if match := _VARIABLE.fullmatch(text):
            name, how = match["name"] or match["bare"], match["how"]
            if not how or self.values.get(name) or (name in self.values and ":" not in how):
                return self.values.get(name, text)
            default = self.fill_in(match["default"].strip("\"'"))
            if name not in self.values:
                self.assumed[text] = default
            if "=" in how:
                self.values[name] = default
            return default
        text = text[0] + self.fill_in(text[1:])
        if not text.startswith("$((") or len(text) > _LONGEST_SUM:
            return text
        try:
            return str(self._sum(ast.parse(text[1:], mode="eval").body))
        except (SyntaxError, ValueError, KeyError, ZeroDivisionError):
            return text

    def _sum(self, node: ast.expr) -> int:
        match node:
            case ast.BinOp(left, kind, right):
                value: int = _OPERATORS[type(kind)](self._sum(left), self._sum(right))
            case ast.Name(name):
                value = int(self.values[name])
            case ast.Constant(int(number)):
                value = number
            case _:
                raise ValueError
        # A shell divides negative numbers otherwise than Python does, and wraps large ones around.
        if not 0 <= value < 2**63:
            raise ValueError
        return value
