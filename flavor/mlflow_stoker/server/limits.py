"""Limits on a request as a whole, each checked before the work that it bounds."""

import asyncio
import json
from collections.abc import Iterator
from contextlib import ExitStack, suppress

import numpy as np
from starlette.types import Message, Receive

from ..errors import InputError, OverloadedError, StokerError

MAX_BODY_BYTES = 32 * 2**20
MAX_UNPACKED_BYTES = 2 * MAX_BODY_BYTES
MAX_DEPTH = 64
MAX_ROWS = 50_000
MAX_COLUMNS = 1024
MAX_CONTAINERS = 4 * MAX_ROWS
MAX_PARTS = 2**15  # containers of a request that is no table. They are validated in one call
MAX_MEMBERS = 200_000  # of one object, which is enough for a `logit_bias` of most vocabularies
MAX_VALUES = 2_000_000
MAX_HEADER = 100_000
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},:'))
_SLICE = 2**20
PATIENCE = 30  # seconds for which a body may pause, and by which it may lag the slowest rate
SLOWEST_RATE = 32 * 2**10  # bytes a second
MAX_HELD_BYTES = 512 * 2**20
SMALL_BODY = 2**16  # no more than uvicorn would buffer for the connection anyway


class HttpError(StokerError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HttpError(413, f"The body is over the limit of {MAX_BODY_BYTES:,} bytes. Split it.")


def check_unpacked(size: int) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise HttpError(
            413, f"Unpacked, the body is over the limit of {MAX_UNPACKED_BYTES:,} bytes. Split it."
        )


def check_header(characters: int) -> None:
    if characters > MAX_HEADER:
        raise InputError(f"The CSV's header has more than the limit of {MAX_HEADER:,} characters.")


def check_table(rows: int, columns: int) -> None:
    check_count(rows, MAX_ROWS, "rows")
    check_count(columns, MAX_COLUMNS, "columns")
    check_values(rows * columns)


def check_values(count: int) -> None:
    check_count(count, MAX_VALUES, "values")


def check_members(count: int) -> None:
    check_count(count, MAX_MEMBERS, "keys in one object")


def check_count(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise InputError(f"The request has more than the limit of {limit:,} {what}. Split it.")


def check_json(body: bytes, *, table: bool) -> None:
    """Counts the marks outside strings, which takes far less time and memory than parsing."""
    if len(body) < MAX_VALUES and body.count(b"[") + body.count(b"{") <= MAX_DEPTH:
        return
    depth = opened = commas = keys = 0
    for marks in _scan_structure(body):
        opens = (marks == ord("[")) | (marks == ord("{"))
        closes = (marks == ord("]")) | (marks == ord("}"))
        depths = depth + np.cumsum(opens.astype(np.int32) - closes)
        if depths.max() > MAX_DEPTH:
            raise InputError(f"The JSON is nested more than {MAX_DEPTH} deep.")
        depth, opened = int(depths[-1]), opened + int(opens.sum())
        commas += int((marks == ord(",")).sum())
        most = MAX_CONTAINERS if table else MAX_PARTS
        check_count(opened, most, "objects and arrays, such as rows or messages")
        check_values(commas + 1)
        colons = keys + np.cumsum(marks == ord(":"), dtype=np.int32)
        runs = np.diff(colons[opens | closes], prepend=0, append=colons[-1])  # between brackets
        check_members(int(runs.max()))
        keys = int(runs[-1])


def _scan_structure(body: bytes) -> Iterator[np.ndarray]:
    """The brackets, commas and colons that stand outside strings, some at a time."""
    if not (encoding := json.detect_encoding(body)).startswith("utf-8"):  # as `loads` reads it
        body = body.decode(encoding, "replace").encode()
    quoted, escape = False, b""
    for start in range(0, len(body), _SLICE):
        kept = (escape + body[start : start + _SLICE]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" * kept.endswith(b"\\")
        if not len(marks := np.frombuffer(kept.translate(None, _NOT_STRUCTURE), np.uint8)):
            continue
        quotes = marks == ord('"')
        inside = np.logical_xor.accumulate(quotes) ^ quoted
        quoted = bool(inside[-1])
        if len(outside := marks[~(inside | quotes)]):
            yield outside


class Uploads:
    """Counts the bytes that have come, and not those that were announced, which cost nothing."""

    def __init__(self) -> None:
        self._held = 0

    async def read(self, receive: Receive, request: ExitStack) -> bytes | None:
        """None if the client left. The body counts as held until `request` closes."""
        body, loop = bytearray(), asyncio.get_running_loop()
        start = loop.time()
        try:
            while True:
                due = min(loop.time(), start + len(body) / SLOWEST_RATE) + PATIENCE
                if (message := await _receive_by(due, receive))["type"] != "http.request":
                    return None
                body += message["body"]
                self._held += len(message["body"])
                self._check(len(body))
                if not message.get("more_body"):
                    return bytes(body)
        finally:
            request.callback(self._release, len(body))

    def _release(self, size: int) -> None:
        self._held -= size

    def _check(self, size: int) -> None:
        check_size(size)
        # A body must leave as much room as it takes, so large ones cannot shut out smaller ones.
        if size > max(SMALL_BODY, MAX_HELD_BYTES - self._held):
            raise OverloadedError(
                f"The server holds too many large requests, of at most {MAX_HELD_BYTES:,} bytes "
                "in all. Retry soon, or split this one."
            )


async def _receive_by(due: float, receive: Receive) -> Message:
    try:
        async with asyncio.timeout_at(due):
            return await receive()
    except TimeoutError:
        raise HttpError(
            408,
            f"The body came too slowly. Send at least {SLOWEST_RATE:,} bytes a second, with no "
            f"pause of {PATIENCE} s, and as many bytes as Content-Length says.",
        ) from None


async def discard_body(receive: Receive) -> None:
    """A client that is cut off while it sends sees a reset, and not the reason for it."""
    with suppress(TimeoutError):
        async with asyncio.timeout(0.5):
            while (await receive()).get("more_body"):
                pass
