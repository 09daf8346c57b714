"""A sparse polynomial, found by forward selection with orthogonal least squares.

Much of physics is a few products of what is measured. Such a model costs a rollout almost nothing,
and where it is right it stays right well beyond the log, which a network does not.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np

from shieldkit.spaces.trees import Array

#: An error of this share of an element's usual change is as good as none.
NEGLIGIBLE = 1e-4
MAX_PRODUCTS = 48
# A product has at most this many continuous factors, and this many in all with the switches.
_DEGREE, _FACTORS = 3, 6
# The search starts from all products of a degree, if there are no more than this many.
_POOL = 1000
# A term enters at the first of these squared t-values, and an element keeps it at the second.
_ENTER, _STAY = 30.0, 16.0
# A product must also explain this share of what is left of some element.
_LEAST_GAIN = 0.01
# An element keeps its products only if they bring its error on unseen steps down to this share.
_CONFIRMED = 0.95
# A column is no news if the chosen ones explain all but this share of its square.
_DEPENDENT = 1e-9

Product = tuple[int, ...]


@dataclass(frozen=True)
class Terms:
    """A weighted sum of products of variables.

    Attributes:
        factors: Each term's variables, counted from 1, [terms, depth]. 0 stands for no factor.
        weights: [terms, outputs].
    """

    factors: Array
    weights: Array

    def __call__(self, variables: Array) -> Array:
        outputs: Array = self.columns(variables) @ self.weights
        return outputs

    def columns(self, variables: Array) -> Array:
        """Return the value of each term, [B, terms]."""
        padded = np.concatenate([np.ones((len(variables), 1)), variables], axis=1)
        columns: Array = padded[:, self.factors[:, 0]]
        for factor in self.factors.T[1:]:
            columns = columns * padded[:, factor]
        return columns

    @classmethod
    def none(cls, outputs: int) -> Terms:
        return cls(np.zeros((0, 1), np.int64), np.zeros((0, outputs)))


def fit_terms(
    variables: Array, targets: Array, unseen: Array, switches: Array, floor: Array
) -> Terms:
    """Fit targets [N, k].

    Args:
        unseen: Which rows only test whether the products are real, [N].
        switches: For each of the first variables, whether it is only ever off (0) or on. Further
            variables are tried after those, and enter products only beside a chosen term.
        floor: The error of each target that is not worth reducing, [k].
    """
    inputs, wanted = variables[~unseen], targets[~unseen]
    search = _Search(inputs, wanted, floor)
    singles: list[Product] = [(index,) for index in range(1, variables.shape[1] + 1)]
    search.offer([()])
    search.take(0)
    for offered in (singles[: len(switches)], singles):
        search.offer(offered)
        while search.take_best(0.0):
            pass
    linear = list(search.chosen)

    def allowed(product: Product) -> bool:
        switched = [i for i in product if i <= len(switches) and switches[i - 1]]
        plain = len(product) - len(switched)
        return plain <= _DEGREE and len(product) <= _FACTORS and len(set(switched)) == len(switched)

    for degree in range(2, _DEGREE + 1):
        pool = list(combinations_with_replacement(range(1, len(switches) + 1), degree))
        if len(pool) > _POOL:
            break
        search.offer(list(filter(allowed, pool)))
    for _ in range(MAX_PRODUCTS):
        if not search.take_best(_LEAST_GAIN):
            break
        grown = (tuple(sorted(search.chosen[-1] + single)) for single in singles)
        search.offer(list(filter(allowed, grown)))

    factors = _table(search.chosen)
    columns = Terms(factors, np.zeros(0)).columns(variables)
    plain, rich = np.zeros((2, len(factors), targets.shape[1]))
    plain[: len(linear)] = _pruned(columns[~unseen, : len(linear)], wanted, floor)
    rich[:] = _pruned(columns[~unseen], wanted, floor)
    before, after = (
        np.square(columns[unseen] @ weights - targets[unseen]).sum(axis=0)
        for weights in (plain, rich)
    )
    weights = np.where(after < _CONFIRMED**2 * before, rich, plain)
    used = weights.any(axis=1)
    return Terms(_table([search.chosen[i] for i in np.flatnonzero(used)]), weights[used])


class _Search:
    """Keeps, for each candidate, what it would explain beside the terms that are chosen."""

    def __init__(self, variables: Array, targets: Array, floor: Array) -> None:
        self._variables, self._left = variables, targets.copy()
        self._floor = len(targets) * np.square(floor) + 1e-300
        self._basis = np.zeros((len(targets), 0))
        self._offered: list[Product] = []
        self._blocks: list[Array] = []
        self._sizes, self._fresh = np.zeros(0), np.zeros(0)
        self._overlap = np.zeros((0, targets.shape[1]))
        self.chosen: list[Product] = []

    def offer(self, products: list[Product]) -> None:
        known = set(self._offered)
        if not (products := [p for p in dict.fromkeys(products) if p not in known]):
            return
        block = self._columns(products)
        sizes = np.square(block).sum(axis=0)
        self._offered += products
        self._blocks.append(block)
        self._sizes = np.append(self._sizes, sizes)
        self._fresh = np.append(self._fresh, sizes - np.square(self._basis.T @ block).sum(axis=0))
        self._overlap = np.vstack([self._overlap, block.T @ self._left])

    def take_best(self, least_gain: float) -> bool:
        """Choose the candidate that explains most, unless none explains more than chance would."""
        news = np.where(self._fresh > _DEPENDENT * self._sizes, self._fresh, np.inf)
        left = np.square(self._left).sum(axis=0) + self._floor
        gains = (np.square(self._overlap) / news[:, None] / left).clip(max=1 - 1e-12)
        gains[gains < max(_ENTER / (len(self._left) + _ENTER), least_gain)] = 0
        # Of two that explain nearly as much, the simpler extrapolates better.
        scores = -np.log1p(-gains).sum(axis=1) * 0.97 ** np.array(list(map(len, self._offered)))
        if scores.max() > 0:
            self.take(int(scores.argmax()))
        return bool(scores.max() > 0)

    def take(self, index: int) -> None:
        column = self._columns([self._offered[index]])[:, 0]
        for _ in range(2):  # once leaves the rounding of a nearly dependent column behind
            column = column - self._basis @ (column @ self._basis)
        column /= np.linalg.norm(column)
        shared, explained = np.concatenate([column @ b for b in self._blocks]), column @ self._left
        self._basis = np.column_stack([self._basis, column])
        self._left -= np.outer(column, explained)
        self._fresh -= np.square(shared)
        self._overlap -= np.outer(shared, explained)
        self._fresh[index] = 0
        self.chosen.append(self._offered[index])

    def _columns(self, products: list[Product]) -> Array:
        return Terms(_table(products), np.zeros(0)).columns(self._variables)


def _table(products: list[Product]) -> Array:
    depth = max([1, *map(len, products)])
    padded = [product + (0,) * (depth - len(product)) for product in products]
    return np.array(padded, np.int64).reshape(len(products), depth)


def _pruned(columns: Array, targets: Array, floor: Array) -> Array:
    """Return least-squares weights, which are 0 for the terms that a target does not need."""
    orthogonal, triangle = np.linalg.qr(columns)
    projected = orthogonal.T @ targets
    noise = np.square(targets - orthogonal @ projected).mean(axis=0) + np.square(floor) + 1e-300
    weights = np.zeros((columns.shape[1], targets.shape[1]))
    for target in range(targets.shape[1]):
        kept = list(range(columns.shape[1]))
        while kept:
            basis, small = np.linalg.qr(triangle[:, kept])
            inverse = np.linalg.inv(small)
            solution = inverse @ (projected[:, target] @ basis)
            evidence = np.square(solution) / np.square(inverse).sum(axis=1)
            if evidence.min() >= _STAY * noise[target]:
                weights[kept, target] = solution
                break
            del kept[int(evidence.argmin())]
    return weights
