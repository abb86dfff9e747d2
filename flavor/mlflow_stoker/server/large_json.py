"""Reads and writes large JSON without stopping other threads.

One call of a parser or writer in C holds the interpreter's lock to its end, which for the largest
bodies is seconds in which no health check is answered.
"""

import json
from collections.abc import Callable, Iterator
from json.scanner import py_make_scanner  # type: ignore[attr-defined]
from typing import Any

from ..cancellation import raise_if_stopped
from . import limits

_AT_ONCE = 2**20  # bytes that the parser in C is given
_ITEMS = 1024  # of a list, that are written at once


def loads(body: bytes) -> Any:
    return json.loads(body, cls=_Decoder if len(body) > _AT_ONCE else None)


class _Decoder(json.JSONDecoder):
    def __init__(self) -> None:
        super().__init__(object_pairs_hook=_object)
        self.scan_once = py_make_scanner(self)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    raise_if_stopped()
    limits.check_members(len(pairs))
    return dict(pairs)


def dumps(value: Any) -> bytes:
    """At once, for what is small."""
    return json.dumps(value).encode()


def in_pieces(value: Any, dumps: Callable[[Any], bytes] = dumps) -> bytes:
    return b"".join(pieces(value, dumps))


def pieces(value: Any, dumps: Callable[[Any], bytes], depth: int = 0) -> Iterator[bytes]:
    """Joined, they are `value` as JSON. A reply's choices or vectors are written one by one, and
    the long lists inside them in slices."""
    if not isinstance(value, dict | list) or not value:
        yield dumps(value)
    elif isinstance(value, dict):
        for at, (key, item) in enumerate(value.items()):
            yield (b"," if at else b"{") + dumps(str(key)) + b":"
            yield from pieces(item, dumps, depth + 1)
        yield b"}"
    elif depth == 1 and isinstance(value[0], dict):
        for at, item in enumerate(value):
            yield b"," if at else b"["
            yield from pieces(item, dumps, depth + 1)
        yield b"]"
    else:
        for at in range(0, len(value), _ITEMS):
            yield (b"," if at else b"[") + dumps(value[at : at + _ITEMS])[1:-1]
        yield b"]"
