"""A row or a request in flight, as tasks and protocols hand it to whoever runs the engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextvars import copy_context
from typing import Any

from ..engine.events import Delta, Finished
from ..engine.job import AnyJob, EncodeJob
from ..errors import StokerError, error_body

# Cells by column, or the fields of a JSON body. A task's `outputs` gives their types.
Row = Mapping[str, Any]
Result = dict[str, Any]


class OutputProcessor(ABC):
    """It knows nothing of threads or transports: a consumer submits its jobs, whose keys count
    from 0, and feeds it their events until it is done."""

    def __init__(self, jobs: Sequence[AnyJob], *, truncated: int = 0) -> None:
        self.jobs = jobs
        self.truncated = truncated  # how many of its inputs were truncated
        self._finished: dict[int, Finished] = {}

    @property
    def done(self) -> bool:
        return len(self._finished) == len(self.jobs)

    @property
    def finished(self) -> list[Finished]:
        return [self._finished[key] for key in sorted(self._finished)]

    def feed(self, key: int, event: Delta | Finished) -> list[Result]:
        """Take in an event of one job, and return the chunks that a stream sends for it."""
        if isinstance(event, Finished):
            self._finished[key] = event
        return []

    @abstractmethod
    def result(self) -> Result:
        """The whole answer, once done."""

    def failure(self, error: StokerError) -> Result:
        """The last chunk of a stream that has failed."""
        return error_body(error)


class Collector(OutputProcessor):
    """An answer that does not stream. `finish` makes it from the output of each row."""

    def __init__(
        self, jobs: list[EncodeJob], finish: Callable[[list[Any]], Result], *, truncated: int = 0
    ) -> None:
        super().__init__(jobs, truncated=truncated)
        self._finish, self._context = finish, copy_context()  # which has the call's deadline

    def result(self) -> Result:
        return self._context.run(
            self._finish, [row for end in self.finished for row in end.outputs]
        )
