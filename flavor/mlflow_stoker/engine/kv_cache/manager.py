"""The cache manager: whose the blocks and states are, with reuse of shared prefixes."""

from array import array
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, replace
from hashlib import blake2b

from ..batch import Span, StateSegment
from ..request import AWAITED, Sequence
from .block_pool import Pool

_WORTH_A_SNAPSHOT = 32  # tokens of a prompt that no other row is known to share


@dataclass(frozen=True)
class CacheSize:
    """Each kind of layer has a pool of its own."""

    blocks: int  # for layers that keep every token
    block_size: int
    window_blocks: int = 0  # for sliding layers; with none, they keep every token too
    window: int = 0  # the widest of theirs
    states: int = 0  # for recurrent and convolutional layers: one for each row, and snapshots


class CacheManager:
    """A prefix of whole blocks is known by a hash of its last block's tokens, chained to the hash
    before it, and the chain starts from the request's `cache_salt`. An image's pixels join it where
    its tokens begin. So equal hashes mean equal contents. The hash is cryptographic: a collision
    would hand one caller another's context.

    A row can start from a prefix if every pool has its part: all of its blocks, the window blocks
    that the next token sees, and a snapshot of the state at its end.
    """

    def __init__(self, size: CacheSize, *, prefix_cache: bool = True) -> None:
        self.size = size
        self._prefix_cache = prefix_cache
        self.blocks, self.windows = Pool(size.blocks), Pool(size.window_blocks)
        self.states = Pool(size.states)

    @property
    def rewindable(self) -> bool:
        """Whether a row can go back a token, as it must after a wrong draft token. A state
        cannot."""
        return not self.size.states

    @property
    def available(self) -> int:
        """Blocks that a row could add."""
        pools = (self.blocks, self.windows) if self.windows.count else (self.blocks,)
        return min(pool.available for pool in pools)

    def shares(self, sequence: Sequence) -> bool:
        return self._prefix_cache and not sequence.isolated

    def cached_prefix(self, sequence: Sequence) -> int:
        """The blocks that the sequence can start from."""
        usable = unbroken = 0
        for count, digest in enumerate(sequence.hashes[: self._known_blocks(sequence)], 1):
            unbroken = unbroken + 1 if digest in self.windows else 0
            if (not self.windows.count or count - unbroken <= self._behind_prefix(count)) and (
                not self.states.count or digest in self.states
            ):
                usable = count
        return usable

    def has_room(self, sequence: Sequence, prefix: int, spare: int) -> bool:
        """Whether `spare` blocks would be left if the sequence were admitted on this prefix."""
        hashes, needed = sequence.hashes[:prefix], self._needed(len(sequence.tokens))
        if needed - self.blocks.in_use(hashes) > self.blocks.available - spare:
            return False
        if self.windows.count:
            behind = self._behind_prefix(prefix)
            ahead = _least_step(sequence, prefix * self.size.block_size) - 1
            held = min(needed - behind, self._needed(self.size.window + ahead) + 1)
            if held - self.windows.in_use(hashes[behind:]) > self.windows.available - spare:
                return False
        return not self.states.count or self.states.available > 0

    def admit(self, sequence: Sequence, prefix: int, waiting: Iterable[Sequence]) -> None:
        """The rows that are `waiting` show where a snapshot would serve others."""
        hashes = sequence.hashes[:prefix]
        sequence.computed = prefix * self.size.block_size
        sequence.blocks = [self.blocks.share(digest) for digest in hashes]
        if self.windows.count:
            behind = sequence.behind = self._behind_prefix(prefix)
            sequence.window_blocks = [0] * behind + list(map(self.windows.share, hashes[behind:]))
        if self.states.count:
            # A step's segments run in order, so a snapshot need not be held until it is read.
            sequence.source = self.states.share(hashes[-1]) if prefix else -1
            self.states.release([sequence.source] if prefix else [])
            sequence.state = self.states.take()
            sequence.snapshot_positions = self._snapshot_positions(sequence, waiting)
        self.grow(sequence)

    def grow(self, sequence: Sequence, extra: int = 0) -> bool:
        """Give the sequence a slot for each of its tokens and `extra` more, if there is room. In
        sliding layers it is given them for its shortest next step, and the `extra`."""
        least = _least_step(sequence, sequence.computed) + extra
        missing = self._needed(len(sequence.tokens) + extra) - len(sequence.blocks)
        if missing > self.blocks.available or self._slide(sequence, least) < least:
            return False
        sequence.blocks += (self.blocks.take() for _ in range(missing))
        return True

    def schedule(self, sequence: Sequence, most: int) -> tuple[Span, list[bytes]]:
        """A span of up to `most` tokens, or to the end of an image that cannot be cut, and the
        hashes that it makes known."""
        start, uncut = sequence.computed, sequence.request.uncut
        end = start + self._slide(sequence, uncut(start + most).stop - start)
        span = Span.of(sequence, uncut(end).start - start)
        published = self.publish(sequence, span.end)
        if not self.states.count:
            return span, published
        state_segments = []
        for end in (end for end in sequence.snapshot_positions if span.start < end <= span.end):
            digest = self._hash(sequence, end // self.size.block_size - 1)
            if self.states.available and digest not in self.states:
                snapshot = self.states.take()
                self.states.publish(snapshot, digest)
                self.states.release([snapshot])
                published.append(digest)
                state_segments.append(StateSegment(end - start, sequence.source, snapshot))
                start, sequence.source = end, snapshot
        state_segments.append(StateSegment(span.end - start, sequence.source, sequence.state))
        sequence.source = sequence.state
        return replace(span, state_segments=tuple(state_segments)), published

    def publish(self, sequence: Sequence, end: int) -> list[bytes]:
        """Make known the blocks that fill up when the sequence is computed as far as `end`."""
        published, size = [], self.size.block_size
        end -= sequence.tokens[end - 1] == AWAITED
        for index in range(sequence.computed // size, end // size) if self.shares(sequence) else ():
            digest = self._hash(sequence, index)
            if self.blocks.publish(sequence.blocks[index], digest):
                published.append(digest)
            if self.windows.count and self.windows.publish(sequence.window_blocks[index], digest):
                published.append(digest)
        return published

    def advance(self, sequence: Sequence, end: int) -> None:
        """It has been computed as far as `end`. Its window leaves blocks behind."""
        sequence.computed = end
        if self.windows.count:
            behind = self._behind(end)
            self.windows.release(sequence.window_blocks[sequence.behind : behind])
            sequence.behind = behind

    def rewind(self, sequence: Sequence, end: int) -> bool:
        """Its tokens from `end` on have changed. False if it cannot go on from there in its own
        blocks: a state cannot go back, nor a window, and a published block must stay as it is."""
        size = self.size.block_size
        del sequence.hashes[end // size :]
        if end < sequence.computed and (
            not self.rewindable
            or (self.windows.count and self._behind(end) < sequence.behind)
            or (self.shares(sequence) and end // size < sequence.computed // size)
        ):
            return False
        sequence.computed = end
        return True

    def forget(self, digests: Iterable[bytes]) -> None:
        """Stop offering these prefixes."""
        for digest in digests:
            for pool in (self.blocks, self.windows, self.states):
                pool.forget(digest)

    def release(self, sequence: Sequence) -> None:
        # Last block first, so that a prefix is evicted after all that depends on it.
        self.blocks.release(reversed(sequence.blocks))
        self.windows.release(reversed(sequence.window_blocks[sequence.behind :]))
        self.states.release([sequence.state] if self.states.count else [])
        sequence.blocks, sequence.window_blocks = [], []
        sequence.computed = sequence.behind = 0

    def _needed(self, tokens: int) -> int:
        return -(-tokens // self.size.block_size)

    def _behind(self, position: int) -> int:
        """The blocks that lie wholly before the window of the token at this position."""
        return max(0, position + 1 - self.size.window) // self.size.block_size

    def _behind_prefix(self, blocks: int) -> int:
        return self._behind(blocks * self.size.block_size)

    def _slide(self, sequence: Sequence, most: int) -> int:
        """Take window blocks for up to `most` more tokens. Returns for how many there are."""
        if not self.windows.count:
            return most
        blocks = sequence.window_blocks
        missing = self._needed(sequence.computed + most) - len(blocks)
        blocks += (self.windows.take() for _ in range(min(missing, self.windows.available)))
        return min(most, len(blocks) * self.size.block_size - sequence.computed)

    def _shareable(self, sequence: Sequence) -> int:
        """In blocks. The last token is left out, to yield logits."""
        return (len(sequence.tokens) - 1) // self.size.block_size if self.shares(sequence) else 0

    def _known_blocks(self, sequence: Sequence) -> int:
        most = self._shareable(sequence)
        return next((n for n in range(most) if self._hash(sequence, n) not in self.blocks), most)

    def _snapshot_positions(self, sequence: Sequence, waiting: Iterable[Sequence]) -> list[int]:
        """Where the sequence parts from the rows before it and from those after it. The end of a
        long prompt is one too, since a conversation goes on from there, and so does a search."""
        size, whole = self.size.block_size, self._shareable(sequence)

        def common(other: Sequence) -> int:
            blocks = range(min(whole, self._shareable(other)))
            return bisect_left(
                blocks, True, key=lambda n: self._hash(sequence, n) != self._hash(other, n)
            )

        ends = {self._known_blocks(sequence), *map(common, waiting)}
        if sequence.request.sampling.watched or (whole - max(ends)) * size >= _WORTH_A_SNAPSHOT:
            ends.add(whole)
        return sorted(end * size for end in ends)

    def _hash(self, sequence: Sequence, index: int) -> bytes:
        hashes, size = sequence.hashes, self.size.block_size
        while len(hashes) <= index:
            start = len(hashes) * size
            tokens = array("i", sequence.tokens[start : start + size]).tobytes()
            before = hashes[-1] if hashes else _digest(sequence.request.cache_salt)
            images = (m.digest for m in sequence.request.media if start <= m.start < start + size)
            hashes.append(_digest(b"".join([before, tokens, *images])))
        return hashes[index]


def _least_step(sequence: Sequence, start: int) -> int:
    return sequence.request.uncut(start + 1).stop - start


def _digest(data: bytes) -> bytes:
    return blake2b(data, digest_size=16).digest()
