"""One batch, from when it is scheduled until its results are read."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .batch import Batch
from .flatten import FlatBatch
from .step import StepInput, StepOutput

Wait = Callable[[], StepOutput]


class PendingStep:
    """Whatever goes wrong is raised by `wait`, by when the batch before it has been reported."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self._errors: list[Exception] = []
        with self._until_wait():
            self.flat = FlatBatch(batch)

    def follow(self, earlier: "PendingStep", output: StepOutput) -> None:
        if not self._errors:
            self.flat.follow(earlier.flat, output)

    def start(self, begin: Callable[[StepInput], Wait]) -> None:
        if not self._errors:
            with self._until_wait():
                self._wait = begin(self.flat.input)

    def wait(self) -> StepOutput:
        if self._errors:
            raise self._errors.pop()  # not kept, as its traceback holds the step's tensors
        return self._wait()

    @contextmanager
    def _until_wait(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._errors.append(error)
