"""A reply that is found by trying several, as for choices and beams."""

from collections.abc import Generator
from dataclasses import dataclass, replace

from .batch import Token
from .request import Request, Sampling


@dataclass(frozen=True, slots=True)
class Probe:
    """Go on from the output `begun`, until it has `max_tokens`."""

    begun: tuple[int, ...]
    max_tokens: int
    sampling: Sampling


# It yields probes, is sent the new tokens of each, and returns the reply.
Strategy = Generator[Probe, list[Token], list[Token]]


class Search:
    """A row's probes run one after another in the row's own place, so that each finds in the
    cache what it has in common with the last."""

    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy
        self._probe = next(strategy)
        self._tokens: list[Token] = []
        self.reply: list[Token] | None = None

    def probe(self, request: Request) -> Request:
        probe = self._probe
        return replace(
            request, begun=probe.begun, max_tokens=probe.max_tokens, sampling=probe.sampling
        )

    def take(self, token: Token) -> bool:
        """Whether the token ends a probe. Then there is either another, or a `reply`."""
        self._tokens.append(token)
        if len(self._probe.begun) + len(self._tokens) < self._probe.max_tokens:
            return False
        tokens, self._tokens = self._tokens, []
        try:
            self._probe = self._strategy.send(tokens)
        except StopIteration as end:
            self.reply = end.value
        return True
