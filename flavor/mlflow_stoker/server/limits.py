"""Limits on a request as a whole, checked before it is parsed."""

import numpy as np

from ..errors import InputError, StokerError

MAX_BODY_BYTES = 32 * 2**20
MAX_DEPTH = 64
MAX_ROWS = 50_000
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_SLICE = 2**20


class HttpError(StokerError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HttpError(413, f"The body is over the limit of {MAX_BODY_BYTES:,} bytes. Split it.")


def check_rows(rows: int) -> None:
    if rows > MAX_ROWS:
        raise InputError(f"The request has {rows:,} rows, and the limit is {MAX_ROWS:,}. Split it.")


def check_json(body: bytes) -> None:
    """Counts brackets outside strings, which takes far less time and memory than parsing."""
    if body.count(b"[") + body.count(b"{") <= MAX_DEPTH:
        return
    structure = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    depth = quotes = opened = 0
    for start in range(0, len(structure), _SLICE):
        marks = np.frombuffer(structure[start : start + _SLICE], np.uint8)
        seen = quotes + np.cumsum(marks == ord('"'))
        opens = ((marks == ord("[")) | (marks == ord("{"))) & (seen % 2 == 0)
        closes = ((marks == ord("]")) | (marks == ord("}"))) & (seen % 2 == 0)
        depths = depth + np.cumsum(opens.astype(np.int32) - closes)
        depth, quotes, opened = int(depths[-1]), int(seen[-1]), opened + int(opens.sum())
        if depths.max() > MAX_DEPTH:
            raise InputError(f"The JSON is nested more than {MAX_DEPTH} deep.")
        if opened > 4 * MAX_ROWS:
            raise InputError(
                f"The JSON has more than {4 * MAX_ROWS:,} objects and arrays; the limit is "
                f"{MAX_ROWS:,} rows. Split it."
            )
