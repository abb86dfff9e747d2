"""schemathesis, on a running server's own description of itself."""

import re
import subprocess
import tempfile

from tests.soak.report import Finding
from tests.support.servers import BIN

CHECKS = (
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_schema_conformance",
    "unsupported_method",
)


def fuzz(running, subject, examples, phases="coverage,fuzzing"):
    command = [BIN / "schemathesis", "run", f"{running.url}/openapi.json"]
    command += ["--checks", ",".join(CHECKS), "--generation-deterministic", "--no-color"]
    command += ["--phases", phases, "--max-examples", str(examples)]
    command += ["--suppress-health-check", "all", "--request-timeout", "120"]
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=900)
    statuses = re.findall(r'"POST \S+ HTTP/1.1" (\d+)', running.log)
    scored = statuses.count("200")
    figure = f"{len(statuses):,} POSTs, {scored:,} scored, {statuses.count('500')} got a 500"
    holds = done.returncode == 0 and scored > 0 and "500" not in statuses
    return Finding(subject, figure if holds else f"{figure}\n{done.stdout}{done.stderr}", holds)
