"""The loss of a model that writes text: how many words differ from the stock model's."""

from collections.abc import Sequence


def _edits(exact: list[str], words: list[str]) -> int:
    """Levenshtein's distance, by words."""
    above = list(range(len(words) + 1))
    for number, wanted in enumerate(exact, 1):
        row = [number]
        for at, word in enumerate(words):
            row.append(min(above[at] + (word != wanted), above[at + 1] + 1, row[at] + 1))
        above = row
    return above[-1]


def word_error_rate(exact: Sequence[str], texts: Sequence[str]) -> float:
    pairs = [(a.split(), b.split()) for a, b in zip(exact, texts, strict=True)]
    return sum(_edits(*pair) for pair in pairs) / sum(len(wanted) for wanted, _ in pairs)
