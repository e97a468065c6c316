"""JSON to and from bytes, within limits."""

import re
from array import array
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, TypeAlias

import msgspec

from mcpplatform.protocol import fractions
from mcpplatform.protocol.errors import INVALID_REQUEST, ProtocolError

Json: TypeAlias = Any
JsonObject: TypeAlias = dict[str, Any]

MAX_DEPTH = 64
# A piece has so many characters of a text, or so many items of a list.
PIECE_LENGTH, PIECE_ITEMS = 256 * 1024, 2000

encode = msgspec.json.Encoder(enc_hook=fractions.write).encode
decode = msgspec.json.Decoder().decode
# For what is stored or passed on: it keeps every digit of a long fraction.
decode_exact = msgspec.json.Decoder(float_hook=fractions.read).decode

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_STRING = re.compile(rb'"[^"]*"?')
_DEPTH_CHANGE = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_CHUNK = 1 << 16
_USUAL_DEPTH = 12
# A long value is looked for this far down, in objects and lists of a few members.
_SEARCH_DEPTH, _FEW = 6, 16


def is_long(value: object) -> bool:
    if isinstance(value, str):
        return len(value) > PIECE_LENGTH
    return isinstance(value, list) and len(value) > PIECE_ITEMS


def pieces(value: Json, depth: int = _SEARCH_DEPTH) -> Iterator[bytes]:
    """`encode(value)` a little at a time, where its size is in long texts or long lists."""
    if is_long(value):
        is_text = isinstance(value, str)
        step, (before, between, after) = (
            (PIECE_LENGTH, (b'"', b"", b'"')) if is_text else (PIECE_ITEMS, (b"[", b",", b"]"))
        )
        for start in range(0, len(value), step):
            yield between if start else before
            yield encode(value[start : start + step])[1:-1]
        yield after
    elif not (depth and type(value) in (list, dict) and 0 < len(value) <= _FEW):
        yield encode(value)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield b"," if index else b"["
            yield from pieces(item, depth - 1)
        yield b"]"
    else:
        for index, (key, item) in enumerate(value.items()):
            yield (b"," if index else b"{") + encode({key: 0})[1:-2]
            yield from pieces(item, depth - 1)
        yield b"}"


def check_depth(text: bytes) -> None:
    """Refuse deep nesting from the bytes alone, before a parser builds anything."""
    if text.count(b"[") + text.count(b"{") <= MAX_DEPTH:
        return
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in text else text
    structure = unescaped.translate(None, _NOT_STRUCTURE).replace(b'""', b"")
    inner = brackets = _STRING.sub(b"", structure).translate(_DEPTH_CHANGE)
    for _ in range(_USUAL_DEPTH):  # Each pass removes one level, far quicker than counting.
        if not (inner := inner.replace(b"\x01\xff", b"")):
            return
    changes = array("b", brackets)
    depth = 0
    for start in range(0, len(changes), _CHUNK):
        depths = list(accumulate(changes[start : start + _CHUNK], initial=depth))
        if max(depths) > MAX_DEPTH:
            message = f"The JSON is nested more than {MAX_DEPTH} levels deep."
            raise ProtocolError(message, code=INVALID_REQUEST)
        depth = depths[-1]


def explain(error: Exception, text: bytes) -> str:
    """Why `text` did not parse. The parser words a lone surrogate as a truncation."""
    if _SURROGATE.search(text) and re.search("surrogate|escape|truncated", str(error)):
        return f"{error}; a string may hold a lone surrogate (\\ud800 to \\udfff), which is refused"
    return str(error)
