"""Things that belong together because a chain of pairs links them."""

from collections.abc import Hashable, Iterable

import numpy as np


class DisjointSets:
    """Holds nodes from 0 on, in sets that can be joined (union-find). A set is known by its lowest node."""

    def __init__(self, count: int) -> None:
        self._parents = list(range(count))
        self._sizes = [1] * count

    def root(self, node: int) -> int:
        parents = self._parents
        while parents[node] != node:
            parents[node] = parents[parents[node]]
            node = parents[node]
        return node

    def size(self, node: int) -> int:
        return self._sizes[self.root(node)]

    def join(self, one: int, other: int) -> None:
        low, high = sorted((self.root(one), self.root(other)))
        if low != high:
            self._parents[high] = low
            self._sizes[low] += self._sizes[high]

    def roots(self) -> np.ndarray:
        """Give each node's root."""
        roots = np.array(self._parents, dtype=np.int64)
        while not np.array_equal(roots, above := roots[roots]):
            roots = above
        return roots


def connected_components(count: int, pairs: np.ndarray) -> np.ndarray:
    """Give, for each of `count` nodes, the lowest node that the [P, 2] `pairs` connect it with."""
    sets = DisjointSets(count)
    for one, other in pairs.tolist():
        sets.join(one, other)
    return sets.roots()


def pairs_with_equal_keys(keys: Iterable[Hashable], most: float = np.inf) -> np.ndarray:
    """Pair the first position of each key with each later one, as [P, 2]; but not for keys with over `most`."""
    first: dict[Hashable, int] = {}
    found = [(one, other) for other, key in enumerate(keys) if (one := first.setdefault(key, other)) != other]
    pairs = np.array(found, dtype=np.int64).reshape(-1, 2)
    return pairs[np.bincount(pairs[:, 0])[pairs[:, 0]] < most]
