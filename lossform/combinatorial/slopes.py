"""Order statistics of the slopes of all pairs of points, in expected O(n log n) time and O(n) memory.

Sort the points by y − t·x. Two points swap places as t passes their slope, so the slopes between two values
of t are the inversions between two orders. Inversions can be counted and sampled without listing them, and
each sample narrows the range (Matoušek; Dillencourt, Mount and Netanyahu).
"""

from typing import NamedTuple

import numpy as np

from lossform.data.arrays import EPS, Array


class Cut(NamedTuple):
    slope: float
    order: Array  # of the points, by y − slope·x
    below: int  # how many slopes are smaller


class Slopes:
    """The slopes of all pairs with distinct x."""

    def __init__(self, x: Array, y: Array) -> None:
        order = _argsort_pairs(x, y)
        self.x, self.y = x[order], y[order]
        self.n, ties = len(x), _run_lengths(self.x)
        self.count = self.n * (self.n - 1) // 2 - int((ties * (ties - 1) // 2).sum())

    def median(self) -> float:
        low, high = self.select([(self.count - 1) // 2, self.count // 2])
        return (low + high) / 2

    def spread_of_ranks(self) -> float:
        """The standard deviation of Kendall's S with ties in x and in y, as Sen's interval uses it."""
        n, *ties = (np.asarray(k, dtype=float) for k in (self.n, _run_lengths(self.x), _run_lengths(np.sort(self.y))))
        variance = n * (n - 1) * (2 * n + 5) - sum((k * (k - 1) * (2 * k + 5)).sum() for k in ties)
        return float(np.sqrt(max(variance, 0.0) / 18))

    def select(self, ranks: list[int]) -> list[float]:
        """The slopes of these ranks, counted from 0. The random choices affect only the time."""
        rng, index = np.random.default_rng(0), np.arange(self.n)
        first, last = Cut(-np.inf, index, 0), Cut(np.inf, index[:0], self.count)
        sample = None
        if self.count > self._room and self.count > self.n**2 / 8:
            i, j = rng.integers(self.n, size=(2, self.n))
            distinct = self.x[i] != self.x[j]
            sample = self._slopes(i[distinct], j[distinct])
        found = self._select(sorted(set(ranks)), first, last, sample, rng)
        return [found[rank] for rank in ranks]

    @property
    def _room(self) -> int:
        """So many slopes are listed outright."""
        return max(6 * self.n, 20_000)

    def _slopes(self, i: Array, j: Array) -> Array:
        return (self.y[i] - self.y[j]) / (self.x[i] - self.x[j])

    def _select(
        self, ranks: list[int], low: Cut, high: Cut, sample: Array | None, rng: np.random.Generator
    ) -> dict[int, float]:
        total = high.below - low.below
        if not ranks:
            return {}
        if sample is None:
            sample = self._between(low.order, high, total, rng)[1]
        places = np.array(ranks) - low.below
        if len(sample) == total:
            return dict(zip(ranks, np.partition(sample, places)[places].tolist(), strict=True))
        sample.sort()
        m = len(sample)
        at, margin = (places + 0.5) / total * m, 1.6 * np.sqrt(m)
        a, b = sample[np.clip([at[0] - margin, at[-1] + margin], 0, m - 1).astype(int)]
        if sample.searchsorted(_nudged(b, 1)) - sample.searchsorted(_nudged(a, -1)) > m / 2:
            a = b = sample[int(at[0])]  # heavy ties, or ranks far apart: split at one value
        start, end = max(_nudged(a, -1), low.slope), min(_nudged(b, 1), high.slope)
        expected = total * (sample.searchsorted(end) - sample.searchsorted(start) + 1) / m
        order = self._order(start)
        left = Cut(start, order, low.below + _inversions(low.order, order, 0.0, rng)[0])
        right = Cut(end, self._order(end), 0)
        inside, inner = self._between(left.order, right, np.inf if a == b else expected, rng)
        right = right._replace(below=left.below + inside)
        middle = [rank for rank in ranks if left.below <= rank < right.below]
        return (
            self._select([rank for rank in ranks if rank < left.below], low, left, None, rng)
            | (dict.fromkeys(middle, float(a)) if a == b else self._select(middle, left, right, inner, rng))
            | self._select([rank for rank in ranks if rank >= right.below], right, high, None, rng)
        )

    def _between(self, order: Array, high: Cut, expected: float, rng: np.random.Generator) -> tuple[int, Array]:
        """How many slopes lie from one order to the next, and all of them or a sample of about n."""
        later = high.order if high.slope < np.inf else np.argsort(-self.x, kind="stable")
        rate = 1.0 if expected <= self._room else max(self.n, 5000) / expected
        count, i, j = _inversions(order, later, rate, rng)
        return count, self._slopes(i, j)

    def _order(self, t: float) -> Array:
        """By y − t·x, in twice the usual precision so that no pair is put on the wrong side of t."""
        (t_high, t_low), (x_high, x_low) = _halves(np.array(t)), _halves(self.x)
        product = t * self.x
        error = ((t_high * x_high - product) + t_high * x_low + t_low * x_high) + t_low * x_low
        rough, rest = _exact_sum(self.y, -product)
        return _argsort_pairs(*_exact_sum(rough, rest - error))


def _nudged(t: float, way: int) -> float:
    """Just past every slope that rounds to about t."""
    return float(t + way * (4 * EPS * abs(t) + 1e-200))


def _halves(a: Array) -> tuple[Array, Array]:
    """Dekker's split into two numbers of 26 bits, whose products are exact."""
    scaled = a * (2.0**27 + 1)
    high = scaled - (scaled - a)
    return high, a - high


def _exact_sum(a: Array, b: Array) -> tuple[Array, Array]:
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _argsort_pairs(major: Array, minor: Array) -> Array:
    """By major, then minor, then position. Only the ties pay for the slow stable sort."""
    order = major.argsort()
    values = major[order]
    same = values[1:] == values[:-1]
    tied = np.flatnonzero(np.append(same, False) | np.append(False, same))
    members = np.sort(order[tied])
    order[tied] = members[np.lexsort((minor[members], major[members]))]
    return order


def _run_lengths(values: Array) -> Array:
    return np.diff(np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1], [True]])))


def _inversions(first: Array, second: Array, rate: float, rng: np.random.Generator) -> tuple[int, Array, Array]:
    """The number of pairs that two orders put differently, and each such pair with chance `rate`.

    Number the points by the first order, list them in the second, and split the list by each bit from the
    top. Within a group, an entry whose bit is 0 is inverted with every earlier entry whose bit is 1.
    """
    n, levels = len(first), max(len(first) - 1, 1).bit_length()
    number = np.empty(n, dtype=np.int32)
    number[first] = np.arange(n, dtype=np.int32)
    entries = np.concatenate([number[second], np.arange(n, 2**levels, dtype=np.int32)])
    place, total, pairs = np.arange(len(entries) // 2), 0, [np.empty((2, 0), dtype=np.int32)]
    for level in reversed(range(levels)):
        is_one = (entries & (1 << level)).astype(bool)
        where = np.flatnonzero(~is_one)
        zeros, ones = entries.take(where), entries.compress(is_one)
        group = place >> level << level
        where -= place + group  # now the number of ones before each zero in its group
        count = int(where.sum())
        if rate >= 1:
            zero = np.repeat(place, where)
            pairs.append(np.array([zeros[zero], ones[np.arange(count) + (group + where - where.cumsum())[zero]]]))
        elif rate > 0:
            picks = (np.arange(int(count * rate) + 1) + rng.random(int(count * rate) + 1)) / rate
            picks, reached = picks[picks < count].astype(np.int64), where.cumsum()
            zero = reached.searchsorted(picks, "right")
            pairs.append(np.array([zeros[zero], ones[group[zero] + reached[zero] - 1 - picks]]))
        total, entries = total + count, np.concatenate([zeros, ones])
    i, j = first[np.concatenate(pairs, axis=1)]
    return total, i, j
