"""The hypotheses of a beam search."""

import heapq

from earful.text.vocabulary import BLANK

EMPTY = 0
BEAM_WIDTH_NATS = 12.0  # What scores this much below the best is dropped.


class Prefixes:
    """Token sequences as numbers in a trie, so that extending one costs the same however long it is."""

    def __init__(self) -> None:
        self._nodes = [(EMPTY, BLANK)]  # (the prefix without its last token, that token)
        self._numbers: dict[tuple[int, int], int] = {}

    def extend(self, prefix: int, token: int) -> int:
        number = self._numbers.setdefault((prefix, token), len(self._nodes))
        if number == len(self._nodes):
            self._nodes.append((prefix, token))
        return number

    def last(self, prefix: int, count: int) -> list[int]:
        """The final tokens, with blanks before the first."""
        tokens = []
        for _ in range(count):
            prefix, token = self._nodes[prefix]
            tokens.append(token)
        return tokens[::-1]

    def path(self, prefix: int) -> list[int]:
        """Its prefixes, from the first token's to itself."""
        path = []
        while prefix != EMPTY:
            path.append(prefix)
            prefix = self._nodes[prefix][0]
        return path[::-1]


def best(scores: dict[int, float], beam: int) -> dict[int, float]:
    """The beam, best first."""
    top = heapq.nlargest(beam, scores.items(), key=lambda item: item[1])
    return {prefix: score for prefix, score in top if score >= top[0][1] - BEAM_WIDTH_NATS}
