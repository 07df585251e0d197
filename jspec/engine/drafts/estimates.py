"""What a step should cost, from measured times, and what it should yield, from recent drafts."""

import math

import numpy as np

_OCTAVES = np.arange(16)  # of a step's tokens
_TIMING_NOISE = 0.12  # all spreads are of logarithms
_LEVEL_DRIFT = 0.03  # in a step
_USUAL_OVERHEAD, _OVERHEAD_SPREAD = 0.1, 0.15
_SLOPE_SPREAD, _SLOPE_LIKENESS = 0.2, 0.7  # the latter between neighbouring octaves
_SHAPE_MEMORY, _SHAKEN_MEMORY = 0.999, 0.8  # after a usual step, and after a great surprise
_BINS = 64
_YIELD_MEMORY = 0.97  # the weight that a step's drafts keep after the next


class Costs:
    """The seconds that a step takes: what the device's roofline suggests, times a correction.

    The correction's logarithm is a sum of a level, which drifts as texts grow or the machine gets
    busy, an overhead for steps that have drafts, and a slope for each doubling of the tokens. A
    Kalman filter tracks them.
    """

    def __init__(self) -> None:
        self._usual = np.array([0.0, _USUAL_OVERHEAD, *0.0 * _OCTAVES])
        self._doubt = np.diag([0.0, _OVERHEAD_SPREAD**2, *0.0 * _OCTAVES])
        self._doubt[2:, 2:] = _SLOPE_SPREAD**2 * _SLOPE_LIKENESS ** abs(
            _OCTAVES[:, None] - _OCTAVES
        )
        self._weights, self._covariance = self._usual.copy(), self._doubt.copy()
        self.fade(1.0, drift=100.0)

    def __call__(self, tokens: np.ndarray, work: np.ndarray, has_drafts: bool) -> np.ndarray:
        """For steps that compute `tokens`, and by the roofline take `work`. Both ascend."""
        level, overhead, *slopes = self._weights
        shape = np.interp(np.log2(tokens), _OCTAVES, np.cumsum([0.0, *slopes[:-1]]))
        return np.maximum.accumulate(work * np.exp(level + max(overhead, 0) * has_drafts + shape))

    def record(self, tokens: int, work: float, has_drafts: bool, seconds: float) -> None:
        terms = np.append([1.0, has_drafts], np.clip(math.log2(tokens) - _OCTAVES, 0, 1))
        spread = self._covariance @ terms
        variance = terms @ spread + _TIMING_NOISE**2
        surprise, most = math.log(seconds / work) - terms @ self._weights, 3 * math.sqrt(variance)
        # One step that the machine held up must not count for much.
        self._weights += spread * min(surprise, most) / variance
        self._covariance -= np.outer(spread, spread) / variance
        self.fade(_SHAPE_MEMORY if abs(surprise) < most else _SHAKEN_MEMORY, _LEVEL_DRIFT)

    def fade(self, kept: float, drift: float) -> None:
        """Trusts what it has measured less, and lets the level have moved by about `drift`."""
        scale = np.append(1.0, np.full(len(self._weights) - 1, kept))
        self._weights = self._usual + scale * (self._weights - self._usual)
        self._covariance = np.outer(scale, scale) * self._covariance + (1 - kept**2) * self._doubt
        self._covariance[0, 0] += drift**2


class Yields:
    """The drafts that a request has lately been offered in a step, by their paths' probability."""

    def __init__(self, usual_chance: float) -> None:
        self._mean, self._weight = _histogram(usual_chance ** np.arange(1, 16)), 2.0

    def best_first(self) -> np.ndarray:
        """[2, M] a request's drafts down to each probability, and how many should be accepted."""
        return self._mean.cumsum(1)

    def record(self, path_probs: np.ndarray) -> None:
        """`path_probs` ([B, N]) are those of a step's trees. More rows are more evidence."""
        weight, seen = math.sqrt(len(path_probs)), _histogram(path_probs[:, 1:].ravel())
        self._weight = self._weight * _YIELD_MEMORY**weight + weight
        self._mean += (seen / len(path_probs) - self._mean) * weight / self._weight

    def fade(self, kept: float) -> None:
        """The next steps' drafts count for more."""
        self._weight *= kept


def _histogram(probs: np.ndarray) -> np.ndarray:
    """[2, 1 + bins] their count and their sum, likeliest first, after an empty bin."""
    probs = probs[probs > 0]
    bins = _BINS - np.minimum(np.sqrt(probs) * _BINS, _BINS - 1).astype(int)
    return np.stack([np.bincount(bins, weights, _BINS + 1) for weights in (None, probs)]) * 1.0
