"""Requests past each limit in docs/routes.md, sent to a server whose memory is capped."""

import io
import json
import time
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from tests.soak.report import MIB, Finding

HEADROOM = 512 * MIB  # beyond what the server has when the request is sent
JSON, CSV, PARQUET = "application/json", "text/csv", "application/vnd.apache.parquet"
TABLE, CHAT, COMPLETIONS = "/invocations", "/v1/chat/completions", "/v1/completions"
_TURN = {"role": "user", "content": "a"}
_FULL = 32 * MIB - 100


def _many(opening, item, closing, count=None):
    """As many as fit in a body, by default."""
    return f"{opening}{f'{item},' * (count or _FULL // (len(item) + 1))}{item}{closing}"


def _parquet(column, **options):
    pq.write_table(
        pa.table({"prompt": column}), body := io.BytesIO(), store_schema=False, **options
    )
    return body.getvalue()


def _repeated(text, count):
    return pa.DictionaryArray.from_arrays(pa.repeat(pa.scalar(0, pa.int8()), count), [text])


def _completion(**fields):
    return {"prompt": "a", **fields}


def _chat(**fields):
    return {"messages": [_TURN], **fields}


def _keys():
    return dict.fromkeys(map(str, range(199_000)), 1)


_TOOL = {"type": "function", "function": {"name": "f"}}
# For each: the route, the content type, a function that makes the body, and words of the refusal.
PAST_A_LIMIT = {
    "body": (COMPLETIONS, JSON, lambda: " " * (33 * MIB), "33,554,432 bytes"),
    "nesting": (TABLE, JSON, lambda: "[" * _FULL, "64 deep"),
    "objects": (TABLE, JSON, lambda: _many('{"inputs": [', "{}", "]}"), "200,000 objects"),
    "values": (COMPLETIONS, JSON, lambda: _many('{"prompt": [', "1", "]}"), "2,000,000 values"),
    "rows": (TABLE, JSON, lambda: _many('{"inputs": [', '"ab"', "]}", 10**6), "50,000 rows"),
    "keys": (COMPLETIONS, JSON, lambda: _many('{"user": {', '"a": 1', "}}", 10**6), "200,000 keys"),
    "rows, by column": (TABLE, JSON, lambda: {"inputs": {"prompt": ["a"] * 50_001}}, "50,000 rows"),
    "rows, by index": (
        TABLE,
        JSON,
        lambda: {"dataframe_split": {"data": [["a"]], "index": [0] * 50_001}},
        "50,000 rows",
    ),
    "rows, CSV": (TABLE, CSV, lambda: "prompt\n" + "a\n" * (_FULL // 2), "50,000 rows"),
    "rows, Parquet": (TABLE, PARQUET, lambda: _parquet(_repeated("a", 10**7)), "50,000 rows"),
    "columns": (
        TABLE,
        JSON,
        lambda: {"dataframe_records": [{str(n): 1} for n in range(50_000)]},
        "1,024 columns",
    ),
    "columns, CSV": (TABLE, CSV, lambda: "a," * 40_000 + "\n", "1,024 columns"),
    "header, CSV": (TABLE, CSV, lambda: "a," * (_FULL // 2), "100,000 characters"),
    "cells": (
        TABLE,
        JSON,
        lambda: {"instances": [{str(n % 1000): 1} for n in range(50_000)]},
        "2,000,000 values",
    ),
    "cells, CSV": (TABLE, CSV, lambda: ("a," * 999 + "a\n") * 16_000, "2,000,000 values"),
    "unpacked Parquet": (
        TABLE,
        PARQUET,
        lambda: _parquet(_repeated("a" * 100_000, 50_000)),
        "67,108,864 bytes",
    ),
    "text": (COMPLETIONS, JSON, lambda: {"prompt": "a," * (_FULL // 2)}, "characters"),
    "prompts": (COMPLETIONS, JSON, lambda: {"prompt": ["a"] * 10**6}, "to 2048"),
    "prompts times n": (
        COMPLETIONS,
        JSON,
        lambda: {"prompt": ["a" * 400] * 2048, "n": 2},
        "exceed 2048",
    ),
    "n": (COMPLETIONS, JSON, lambda: _completion(n=10**9), "to 128"),
    "parts": (CHAT, JSON, lambda: {"messages": [_TURN] * 190_000}, "32,768 objects"),
    "tools": (CHAT, JSON, lambda: _chat(tools=[_TOOL] * 16_000), "at most 128"),
    "messages": (CHAT, JSON, lambda: {"messages": [_TURN] * 32_000}, "at most 4096"),
    "stop strings": (COMPLETIONS, JSON, lambda: _completion(stop=["x"] * 10**6), "at most 64"),
    "a stop string": (COMPLETIONS, JSON, lambda: _completion(stop="x" * _FULL), "at most 1024"),
    "schema": (
        COMPLETIONS,
        JSON,
        lambda: _completion(json_schema={"enum": ["x"] * 10**6}),
        "at most 100000",
    ),
    "text to tokenize": ("/tokenize", JSON, lambda: {"prompt": "猫" * 2**20}, "524,288 tokens"),
    "logprobs": (COMPLETIONS, JSON, lambda: _completion(logprobs=10**9), "to 20"),
    "unknown params": (TABLE, JSON, lambda: {"inputs": ["a"], "params": _keys()}, "199,000 params"),
    "unknown keys": (CHAT, JSON, lambda: _chat(stream_options=_keys()), "199,000 keys"),
    "unknown keys of a turn": (
        "/v1/messages",
        JSON,
        lambda: {"messages": [_TURN | {"output_config": _keys()}], "max_tokens": 1},
        "199,000 keys",
    ),
    "a field's name": (COMPLETIONS, JSON, lambda: _completion(**{"x" * _FULL: 1}), "Unknown field"),
}


def refusal(running, name, *, by_clock):
    """It must take under a second: of the server's processor time, or else `by_clock` too."""
    path, kind, make, words = PAST_A_LIMIT[name]
    body = json.dumps(body) if isinstance(body := make(), dict) else body
    process = psutil.Process(running.process.pid)
    before, uncapped = process.memory_info(), process.rlimit(psutil.RLIMIT_DATA)
    process.rlimit(psutil.RLIMIT_DATA, (before.data + HEADROOM, uncapped[1]))
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets the peak
    try:
        used, began = sum(process.cpu_times()[:2]), time.monotonic()
        status, reply = running.call(path, body, kind)
        used, took = sum(process.cpu_times()[:2]) - used, time.monotonic() - began
    finally:
        process.rlimit(psutil.RLIMIT_DATA, uncapped)
    peak = int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    named = status in (400, 413) and words in reply["message"] and len(reply["message"]) < 2000
    figure = f"{status} in {took:.2f} s ({used:.2f} of CPU), {(peak - before.rss) / MIB:+.0f} MiB"
    return Finding(
        name,
        figure if named else f"{figure}: {reply!s:.300}",
        named and used < 1 and (took < 1 or not by_clock),
    )
