"""`make soak`. It exits with 1 if any finding is out of bounds."""

import argparse
import logging
import re
import tempfile
from pathlib import Path

import mlflow_stoker as stoker
from tests.soak import fuzz_files, fuzz_media, fuzz_params, limits, scaling, traffic
from tests.soak.cycles import load_and_close
from tests.soak.fuzz import fuzz
from tests.soak.report import Finding
from tests.support import faults
from tests.support.servers import server
from tests.support.tiny import write_tiny

PARTS = ("traffic", "loads", "limits", "scaling", "fuzz", "parsers")


def findings(part, folder, arguments):
    uri, requests = str(folder / "model"), arguments.requests
    if part == "traffic":
        fragile = faults.poisoned(folder / "llama", folder / "fragile")
        stoker.save_model(fragile, folder / "fragile-model", ignore_eos=True)
        with server("stoker", "serve", folder / "fragile-model", *traffic.FLAGS) as running:
            yield from traffic.soak(running, requests, seconds=60 + requests * 0.05)
    elif part == "loads":
        yield from load_and_close(uri, 50)
    elif part == "limits":
        with server("stoker", "serve", uri) as running:
            running.call("/version")  # imports MLflow, once. `scaling` judges that
            yield from (limits.refusal(running, n, by_clock=True) for n in limits.PAST_A_LIMIT)
    elif part == "scaling":
        models, chosen = scaling.write_models(folder), re.compile(arguments.only).search
        if chosen("the first"):
            yield from scaling.first_uses(folder / "wide")
        with scaling.serving(models) as running:
            yield from scaling.findings(running, chosen)
        stoker.save_model(models["text-classification"], folder / "classifier")
        yield from scaling.file_findings(folder / "classifier", folder, chosen)
    elif part == "parsers":  # each raises at the first error that is not one of ours
        seed, cases = arguments.seed, arguments.cases
        yield Finding("params", str(fuzz_params.run_on_tiny_models(seed, cases, folder)))
        yield Finding("tables", str(fuzz_files.run(seed, cases)))
        yield fuzz_media.run(seed, cases)
    else:
        ranker = {"auto": "AutoModelForSequenceClassification", "num_labels": 1}
        for subject, source in (
            ("generation", uri),
            ("embeddings", write_tiny(folder / "embedder", "bert")),
            ("ranking", write_tiny(folder / "ranker", "bert", **ranker)),
        ):
            with server("stoker", "serve", source) as running:
                yield fuzz(running, subject, max(arguments.cases // 50, 1))


def main():
    parser = argparse.ArgumentParser(prog="make soak", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"Any of {', '.join(PARTS)}; by default all.")
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--only", default="", help="A regex that chooses what `scaling` tries.")
    parser.add_argument("--cases", type=int, default=10_000, help="Sizes `parsers` and `fuzz`.")
    parser.add_argument("--seed", type=int, default=1)
    arguments, failed = parser.parse_args(), False
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"There is no part {unknown.pop()!r}.")
    logging.getLogger("mlflow.stoker").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        stoker.save_model(write_tiny(folder / "llama"), folder / "model", max_tokens=4)
        for part in arguments.parts or PARTS:
            print(f"\n{part}")
            for finding in findings(part, folder, arguments):
                print(finding, flush=True)
                failed |= not finding.holds
    return failed


if __name__ == "__main__":
    raise SystemExit(main())
