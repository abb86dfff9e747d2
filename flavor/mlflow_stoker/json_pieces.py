"""Writes JSON that may be large, without holding up other threads."""

import json
from collections.abc import Callable, Iterator
from typing import Any

_ITEMS = 1024  # of a list, that are written at once


def dump_json(value: Any) -> bytes:
    """At once, for what is small."""
    return json.dumps(value).encode()


def dump_large_json(value: Any, dumps: Callable[[Any], bytes] = dump_json) -> bytes:
    """In many calls, since one of a writer in C holds the interpreter's lock to its end."""
    return b"".join(dump_pieces(value, dumps))


def dump_pieces(value: Any, dumps: Callable[[Any], bytes], depth: int = 0) -> Iterator[bytes]:
    """Joined, they are `value` as JSON. A reply's choices or vectors are written one by one, and
    the long lists inside them in slices."""
    if not isinstance(value, dict | list) or not value:
        yield dumps(value)
    elif isinstance(value, dict):
        for at, (key, item) in enumerate(value.items()):
            yield (b"," if at else b"{") + dumps(str(key)) + b":"
            yield from dump_pieces(item, dumps, depth + 1)
        yield b"}"
    elif depth == 1 and isinstance(value[0], dict):
        for at, item in enumerate(value):
            yield b"," if at else b"["
            yield from dump_pieces(item, dumps, depth + 1)
        yield b"]"
    else:
        for at in range(0, len(value), _ITEMS):
            yield (b"," if at else b"[") + dumps(value[at : at + _ITEMS])[1:-1]
        yield b"]"
