"""Every param, field and file format, from its usual size up by tens to just under its limit.

The server's memory is capped. Meanwhile `/health` and another model are asked without a pause.
"""

import base64
import http.client
import json
import os
import re
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase
from tempfile import TemporaryDirectory

import psutil
import requests

from mlflow_stoker.server.limits import MAX_BODY_BYTES
from tests.soak import formats, inputs
from tests.soak.report import MIB, Finding, failures
from tests.support import audio, images, words
from tests.support.decisions import write_decision_config
from tests.support.processes import Forked, stoker_command
from tests.support.retrieval import write_dual
from tests.support.servers import server, stoker_serve
from tests.support.tiny import byte_tokenizer, write_tiny

TIMEOUT = 5  # the server's
HEADROOM = 2048 * MIB
REFUSAL_SECONDS, REFUSAL_BYTES = 1.0, 200 * 10**6
HEALTH_SECONDS, NEIGHBOUR_SECONDS = 0.2, 1.0
SLACK = 3  # how many times faster than the input a cost may seem to grow
_HALVINGS = 4  # between a size that is taken and one that is not: the limit to within 16%
_LARGEST = 10**9
_TURN = {"role": "user", "content": "Hi"}
# What can grow in these names a thing that we or the tiny models lack, so it is always refused.
_LOOKED_UP = ("adapter", "column adapter", "prompt_name", "option_columns")
_LOOKED_UP += ("source_language", "target_language")
_LOOKED_UP += ("thinking", "reasoning", "thread", "context_management")
_WAITS = {
    "/health": lambda cost: cost.health,
    "another model's request": lambda cost: cost.neighbour,
    "work after a deadline": lambda cost: max(cost.waited - TIMEOUT, 0),
}
# By path: the model that answers, and the least that it takes.
_ROUTES = {
    "/v1/chat/completions": ("text-generation", {"messages": [_TURN], "max_tokens": 2}),
    "/v1/completions": ("text-generation", {"prompt": "Hi", "max_tokens": 2}),
    "/v1/responses": ("text-generation", {"input": "Hi", "max_output_tokens": 2}),
    "/v1/messages": ("text-generation", {"messages": [_TURN], "max_tokens": 2}),
    "/v1/messages/count_tokens": ("text-generation", {"messages": [_TURN]}),
    "/tokenize": ("text-generation", {"prompt": "Hi"}),
    "/detokenize": ("text-generation", {"tokens": [5]}),
    "/v1/embeddings": ("feature-extraction", {"input": "Hi"}),
    "/v1/rerank": ("text-ranking", {"query": "Hi", "documents": ["Hi"]}),
    "/v1/systemone": ("decision", {"state": "Hi", "questions": inputs.questions(1)}),
    "/v1/audio/transcriptions": ("automatic-speech-recognition", {}),
    "/v1/audio/translations": ("automatic-speech-recognition", {}),
}


@dataclass(frozen=True)
class Cost:
    size: int
    status: int  # 200, 504, or that of a refusal
    seconds: float  # of processor time
    memory: int
    message: str = ""
    waited: float = 0
    health: float = 0
    neighbour: float = 0
    sent: int = 0  # bytes

    @property
    def taken(self):
        return self.status in (200, 504)

    def __str__(self):
        return f"{self.size:,}: {self.status}, {self.seconds:.2f} s, {self.memory / MIB:.0f} MiB"


def climb(dimension, attempt, *, usual_only=False):
    """The cost of each size. `attempt` gives None for one that is too large to send."""
    limit, costs = dimension.limit or _LARGEST, []

    def taken(size):
        """A body that is sure to be too large is not made, which could take a minute."""
        rates = [c.sent / c.size for c in costs if c and c.sent > MIB // 4]
        hopeless = size * min(rates, default=0) > 1.1 * MAX_BODY_BYTES
        costs.append(cost := None if hopeless else attempt(size, dimension.make(size)))
        return cost is not None and cost.taken

    low = size = min(dimension.usual, limit)
    refused_from_the_start = not taken(size)
    while not usual_only and size < limit and costs[-1] and costs[-1].status != 504:
        low, size = size, min(10 * size, limit)
        if not taken(size) and not refused_from_the_start:
            for _ in range(_HALVINGS if size > low + 1 else 0):
                middle = round((low * size) ** 0.5)
                low, size = (middle, size) if taken(middle) else (low, middle)
            break
        if size > MAX_BODY_BYTES // 10 and costs[-1] and not costs[-1].taken:
            break
    return sorted(filter(None, costs), key=lambda cost: cost.size)


def judge(name, costs, decoded=0):
    faults = []
    for cost in costs:
        if cost.status >= 500 and cost.status != 504:
            faults.append(f"{cost} {cost.message}")
        elif not cost.taken and (cost.seconds > REFUSAL_SECONDS or cost.memory > REFUSAL_BYTES):
            faults.append(f"a costly refusal at {cost}")
        if cost.waited > TIMEOUT + 1:
            faults.append(f"answered {cost.waited:.1f} s after {cost.size:,} was sent")
        if cost.health > HEALTH_SECONDS or cost.neighbour > NEIGHBOUR_SECONDS:
            faults.append(
                f"/health {cost.health:.2f} s, neighbour {cost.neighbour:.2f} s at {cost}"
            )
    taken = [cost for cost in costs if cost.taken]
    for large in taken:
        if small := next((c for c in taken[::-1] if 5 * c.size <= large.size), None):
            growth = SLACK * large.size / small.size
            slow = large.seconds > max(REFUSAL_SECONDS, growth * max(small.seconds, 0.02))
            least = max(small.memory, 8 * MIB, decoded * small.size)  # memory may have been reused
            if slow or large.memory > max(REFUSAL_BYTES, growth * least):
                faults.append(f"from {small} to {large}")
    shown = f"up to {taken[-1]}" if taken else f"refused: {costs[0].message:.80}"
    return Finding(name, "; ".join(faults) or shown, not faults)


def _peak(pid):
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


class Meter:
    """Sends requests to a server, and sees how long each makes others wait."""

    def __init__(self, running, *, watched):
        self._running, self._watched = running, watched
        self._process = psutil.Process(running.process.pid)

    def send(self, path, size, body, kind="application/json"):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        if len(body) > MAX_BODY_BYTES:
            return None
        for _ in range(2):  # a host that is shared can stall any one try
            cost = self.measure(path, size, body, kind)
            if judge("", [cost]).holds:
                break
        return cost

    def measure(self, path, size, body, kind):
        process, waits, ended = self._process, {}, threading.Event()
        short = {"model": "neighbour", "prompt": "Hi", "max_tokens": 2}
        probes = {"health": ["/health"], "neighbour": ["/v1/completions", short]}
        threads = [
            threading.Thread(target=self._probe, args=[call, name, waits, ended])
            for name, call in probes.items()
            if self._watched
        ]
        before, uncapped = process.memory_info(), process.rlimit(psutil.RLIMIT_DATA)
        process.rlimit(psutil.RLIMIT_DATA, (before.data + HEADROOM, uncapped[1]))
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets the peak
        used, began = sum(process.cpu_times()[:4]), time.monotonic()
        for thread in threads:
            thread.start()
        connection = http.client.HTTPConnection(self._running.url.removeprefix("http://"))
        connection.request("POST", path, body, {"Content-Type": kind})
        reply = connection.getresponse()
        waited, start = time.monotonic() - began, reply.read(2000)
        while reply.read(MIB):
            pass
        connection.close()
        ended.set()
        for thread in threads:
            thread.join()
        if reply.status == 504:  # the work must end too
            while process.cpu_percent(0.1) > 50 and time.monotonic() - began < 60:
                waited = time.monotonic() - began
        used, grown = sum(process.cpu_times()[:4]) - used, _peak(process.pid) - before.rss
        process.rlimit(psutil.RLIMIT_DATA, uncapped)
        status, message = reply.status, start.decode(errors="replace").rpartition('"message":')[2]
        row = re.search(rb'"error": ?(".*)', start)  # of a table
        if status == 200 and row and b"cut short" not in start:
            status, message = 400, row[1].decode(errors="replace")
        return Cost(size, status, used, max(grown, 0), message, waited, **waits, sent=len(body))

    def _probe(self, call, name, waits, ended):
        while not ended.wait(0.03):
            began = time.monotonic()
            status = self._running.call(*call)[0]
            took = time.monotonic() - began if status == 200 else float("inf")
            waits[name] = max(waits.get(name, 0), took)


def write_models(folder):
    """A tiny model for each table task."""

    def made(name, write, *arguments, **options):
        (folder / name).mkdir()
        return write(folder / name, *arguments, **options)

    decoder = made("decoder", write_tiny, max_position_embeddings=8192)
    ranker = {"auto": "AutoModelForSequenceClassification", "num_labels": 1}
    models = {task: made(task, words.write_encoder, task) for task in words.HEADS}
    return models | {
        "text-generation": decoder,
        "decision": write_decision_config(made("judge", write_tiny, max_position_embeddings=8192)),
        "sparse-embedding": models["fill-mask"],
        "multimodal-embedding": (dual := made("clip", write_dual)),
        "zero-shot-image-classification": dual,
        "text-ranking": made("ranker", write_tiny, "bert", **ranker),
        "token-embedding": models["feature-extraction"],
        "image-classification": made("labeller", images.write_encoder),
        "image-feature-extraction": made("vit", images.write_encoder, auto="AutoModel"),
        "automatic-speech-recognition": made("whisper", audio.write_whisper),
        "ctc": made("ctc", audio.write_ctc),  # which transcribes an hour within the timeout
    }


@contextmanager
def serving(models):
    flags = [f"--set={task}.task={task}" for task in models if task != "ctc"]
    sources = [f"{task}={folder}" for task, folder in models.items()]
    neighbour = f"neighbour={models['text-generation']}"
    unpooled = {"MALLOC_MMAP_THRESHOLD_": "131072"}  # or a peak hides in reused memory
    with stoker_serve(neighbour, *sources, *flags, "--timeout", TIMEOUT, **unpooled) as running:
        yield running


def _form(fields):
    files = {"file": ("audio", fields.pop("file", audio.recorded(audio.tune(1))))}
    lists = {f"{n}[]" if isinstance(v, list) else n: v for n, v in fields.items()}
    request = requests.Request("POST", "http://127.0.0.1", data=lists, files=files).prepare()
    return request.body, request.headers["Content-Type"]


def requests_of(meter):
    """Each group of dimensions, with its name and the function that sends one's value."""

    def to_route(route, model, size, fields):
        fields = fields | {"model": model}
        return meter.send(route.path, size, *(_form(fields) if route.form else [fields]))

    def to_table(task, size, body, *kind):
        return meter.send(f"/models/{task}/invocations", size, body, *kind)

    def to_image(size, file):
        cell = base64.b64encode(file).decode()
        return to_table("image-classification", size, {"inputs": [{"image": cell}]})

    for route in inputs.distinct_routes():
        model, least = _ROUTES[route.path]
        for field, dimensions in inputs.of_route(route, least).items():
            yield route.path, field, dimensions, partial(to_route, route, model)
        if route.form:
            found = [
                each.within("", lambda file: {"file": file}) for each in formats.audio_formats()
            ]
            yield "audio", "file", found, partial(to_route, route, "ctc")
    for task in inputs.table_tasks():
        row = {
            name: base64.b64encode(cell).decode() if isinstance(cell, bytes) else cell
            for name, cell in task.example.items()
        }
        row |= {"text": "Hi [MASK]"} if task.name == "fill-mask" else {}
        for field, dimensions in inputs.of_table(task, row).items():
            yield task.name, field, dimensions, partial(to_table, task.name)
    yield "image", "file", formats.image_formats(), to_image
    for suffix, kind in ((".csv", "text/csv"), (".parquet", "application/vnd.apache.parquet")):

        def send(size, file, kind=kind):
            return to_table("text-classification", size, file, kind)

        yield "body", suffix, formats.table_formats()[suffix], send


def first_uses(folder):
    """What is made once must not stall others either, though a vocabulary is large. No retry can
    show that, but one on a new server."""
    backend = json.loads(byte_tokenizer().backend_tokenizer.to_str())
    vocabulary = backend["model"]["vocab"]
    for letters in islice(product(ascii_lowercase, repeat=4), 150_000):
        vocabulary["".join(letters)] = len(vocabulary)
    write_tiny(folder, vocab_size=len(vocabulary))
    (folder / "tokenizer.json").write_text(json.dumps(backend))
    short = {"prompt": "Hi", "max_tokens": 2}
    bodies = {
        "log-probabilities": ("/v1/completions", short | {"logprobs": 2}),
        "grammar": ("/v1/completions", short | {"structured_outputs": {"regex": "[a-z]+"}}),
        "table": ("/invocations", {"inputs": [short]}),
    }
    for _ in range(2):
        with server("stoker", "serve", folder) as running:
            meter, found = Meter(running, watched=True), []
            for name, (path, body) in bodies.items():
                cost = meter.measure(path, 1, json.dumps(body), "application/json")
                holds = cost.status == 200 and cost.health <= HEALTH_SECONDS
                holds &= cost.neighbour <= NEIGHBOUR_SECONDS
                figure = f"{cost}, /health {cost.health:.2f} s, neighbour {cost.neighbour:.2f} s"
                found.append(Finding(f"the first {name}", figure, holds))
        if not failures(found):
            break
    return found


def _score(model, source, output, figures):
    """In a fork. Loading the model is among what it costs."""
    began, rss = time.process_time(), (memory := psutil.Process().memory_info()).rss
    resource.setrlimit(resource.RLIMIT_DATA, (memory.data + HEADROOM, resource.RLIM_INFINITY))
    try:
        stoker_command("score", model, source, output)
    finally:
        Path(figures).write_text(f"{time.process_time() - began} {_peak(os.getpid()) - rss}")


def file_findings(model, folder, chosen):
    """Two at a time, since only processor time and memory are judged."""

    def run(suffix, size, data):
        with TemporaryDirectory(dir=folder) as own:
            names = f"in{suffix}", "o.jsonl", "n", "log"
            source, output, figures, log = (Path(own, name) for name in names)
            source.write_bytes(data)
            with polling:  # a start polls every other fork, and a status can be read only once
                job = Forked(_score, model, source, output, figures, log=log)
            while True:
                with polling:
                    if (status := job.poll()) is not None:
                        break
                time.sleep(0.02)
            status = {0: 200, 2: 400}.get(status, 500)
            seconds, memory = map(float, figures.read_text().split())
            return Cost(size, status, seconds - idle[0], memory - idle[1], log.read_text()[-300:])

    idle, polling = (0, 0), threading.Lock()
    smallest = run(".csv", 0, formats.table_file(".csv"))
    idle = smallest.seconds, smallest.memory
    with ThreadPoolExecutor(2) as pool:
        climbs = {
            name: pool.submit(climb, each, partial(run, suffix))
            for suffix, dimensions in formats.table_formats().items()
            for each in dimensions
            if chosen(name := f"file {each.name}")
        }
        yield from (judge(name, costs.result()) for name, costs in climbs.items())


def findings(running, chosen=lambda name: True, *, usual_only=False):
    meter, taken = Meter(running, watched=not usual_only), []
    for subject, field, dimensions, send in requests_of(meter):
        answered = []
        for each in (each for each in dimensions if chosen(f"{subject} {each.name}")):
            costs = climb(each, send, usual_only=usual_only)
            taken += [(cost, f"{subject} {each.name}") for cost in costs if cost.taken]
            answered.append(any(cost.taken for cost in costs))
            yield judge(f"{subject} {each.name}", costs, each.decoded)
        if len(answered) == len(dimensions) > 0 and not any(answered) and field not in _LOOKED_UP:
            yield Finding(f"{subject} {field}", "no value of it was taken", False)
    for what, seconds in _WAITS.items() if taken and not usual_only else ():
        worst, name = max((seconds(cost), name) for cost, name in taken)
        yield Finding(f"{what}, at worst", f"{worst:.2f} s, for {name}")
