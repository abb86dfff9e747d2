"""`make soak`. It exits with 1 if any finding is out of bounds."""

import argparse
import logging
import tempfile
from pathlib import Path

import mlflow_stoker as stoker
from tests.soak import limits, traffic
from tests.soak.cycles import load_and_close
from tests.soak.fuzz import fuzz
from tests.support import faults
from tests.support.servers import server
from tests.support.tiny import write_tiny

PARTS = ("traffic", "loads", "limits", "fuzz")


def findings(part, folder, requests):
    uri = str(folder / "model")
    if part == "traffic":
        fragile = faults.poisoned(folder / "llama", folder / "fragile")
        stoker.save_model(fragile, folder / "fragile-model", ignore_eos=True)
        with server("stoker", "serve", folder / "fragile-model", *traffic.FLAGS) as running:
            yield from traffic.soak(running, requests, seconds=60 + requests * 0.05)
    elif part == "loads":
        yield from load_and_close(uri, 50)
    elif part == "limits":
        with server("stoker", "serve", uri) as running:
            yield from (limits.refusal(running, n, by_clock=True) for n in limits.PAST_A_LIMIT)
    else:
        ranker = {"auto": "AutoModelForSequenceClassification", "num_labels": 1}
        for subject, source in (
            ("generation", uri),
            ("embeddings", write_tiny(folder / "embedder", "bert")),
            ("ranking", write_tiny(folder / "ranker", "bert", **ranker)),
        ):
            with server("stoker", "serve", source) as running:
                yield fuzz(running, subject, 200)


def main():
    parser = argparse.ArgumentParser(prog="make soak", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"Any of {', '.join(PARTS)}; by default all.")
    parser.add_argument("--requests", type=int, default=20_000)
    arguments, failed = parser.parse_args(), False
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"There is no part {unknown.pop()!r}.")
    logging.getLogger("mlflow.stoker").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        stoker.save_model(write_tiny(folder / "llama"), folder / "model", max_tokens=4)
        for part in arguments.parts or PARTS:
            print(f"\n{part}")
            for finding in findings(part, folder, arguments.requests):
                print(finding, flush=True)
                failed |= not finding.holds
    return failed


if __name__ == "__main__":
    raise SystemExit(main())
