"""What a part of the soak found: each figure, and whether it is within its bound."""

from dataclasses import dataclass

import psutil

MIB = 2**20
MEMORY_GROWTH = 0.02


@dataclass(frozen=True)
class Finding:
    subject: str
    figure: str
    holds: bool = True

    def __str__(self):
        return f"{'ok' if self.holds else 'FAIL':<4}  {self.subject:<44} {self.figure}"


@dataclass(frozen=True)
class Holdings:
    """What a process holds."""

    threads: int
    files: int
    memory: int

    @classmethod
    def of(cls, pid=None):
        process = psutil.Process(pid)
        return cls(process.num_threads(), process.num_fds(), process.memory_info().rss)

    def against(self, start, warm_memory):
        growth = self.memory / warm_memory - 1
        memory = f"{warm_memory / MIB:.1f} MiB, then {self.memory / MIB:.1f} ({growth:+.2%})"
        return [
            Finding(
                "threads", f"{start.threads}, then {self.threads}", self.threads <= start.threads
            ),
            Finding("file handles", f"{start.files}, then {self.files}", self.files <= start.files),
            Finding("resident memory after warm-up", memory, growth <= MEMORY_GROWTH),
        ]


def failures(findings):
    return [str(finding) for finding in findings if not finding.holds]
