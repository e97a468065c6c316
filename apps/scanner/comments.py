"""Takes comments and docstrings out of source, and leaves every line where it was.

Every token may end unclosed, so that a stray quote costs one pass and not one for each quote.
"""

import re
from pathlib import Path

_QUOTED = r"""\\.|"(?:[^"\\\n]++|\\.)*+"?|'(?:[^'\\\n]++|\\.)*+'?"""
_TEMPLATE = r"`(?:[^`\\]++|\\.)*+`?"
_TRIPLE = r"""(?P<triple>(?P<quotes>"{3}|'{3})(?:[^"'\\]++|\\.|(?!(?P=quotes)).)*+(?P=quotes)?)"""
_HASH = r"(?<!\S)\#[^\n]*"
_SLASHES = r"(?<!:)//[^\n]*|/\*.*?(?:\*/|\Z)"


def _syntax(comment: str, *strings: str) -> re.Pattern[str]:
    return re.compile("|".join([f"(?P<comment>{comment})", *strings]), re.DOTALL)


_OTHERS = _syntax(_HASH, _QUOTED)
_SYNTAX_OF = {
    f".{suffix}": syntax
    for suffixes, syntax in {
        "py pyi pyw": _syntax(r"\#[^\n]*", _TRIPLE, _QUOTED),
        "js mjs cjs jsx ts mts cts tsx go": _syntax(_SLASHES, _QUOTED, _TEMPLATE),
        "java kt kts scala groovy cs fs rs swift dart c h cc cpp hpp zig jsonc json5 bicep": (
            _syntax(_SLASHES, _QUOTED)
        ),
        "php tf hcl": _syntax(rf"{_SLASHES}|(?<!\S)\#(?!\[)[^\n]*", _QUOTED),
        "xml html config csproj": _syntax(r"<!--.*?(?:-->|\Z)"),
        "ini": _syntax(r"(?<!\S)[#;][^\n]*"),
    }.items()
    for suffix in suffixes.split()
}
# A string that opens its line and is not the continuation of an expression.
_BEFORE_DOCSTRING = re.compile(r"(?:\A\s*|[^\s(\[{,=+\\]\s*\n[ \t]*)[rRuU]?\Z")
_LOOK_BACK = 80


def without_comments(text: str, path: Path) -> str:
    return _SYNTAX_OF.get(path.suffix.lower(), _OTHERS).sub(_kept, text)


def _kept(token: re.Match[str]) -> str:
    if token.lastgroup == "comment" or (token.lastgroup == "triple" and _is_docstring(token)):
        return "\n" * token[0].count("\n")
    return token[0]


def _is_docstring(token: re.Match[str]) -> bool:
    start = token.start()
    return bool(_BEFORE_DOCSTRING.search(token.string[max(0, start - _LOOK_BACK) : start]))
