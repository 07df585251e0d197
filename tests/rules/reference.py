"""Each rule as a plain loop over one tree, on whole distributions in float64.

`p` and `q` are [N, V] probabilities. A rule returns the accepted path and the final token.
"""

import dataclasses

import numpy as np


@dataclasses.dataclass
class Row:
    tokens: np.ndarray
    parents: np.ndarray
    p: np.ndarray
    q: np.ndarray
    noise: np.ndarray  # [depth, V]
    coins: np.ndarray
    final_coin: float

    def children(self, node):
        return np.flatnonzero(self.parents == node).tolist()

    def sample(self, weights):
        return int(np.argmax(weights.cumsum() > self.final_coin * weights.sum()))

    def pick(self, path):
        with np.errstate(divide="ignore"):
            return int(np.argmax(np.log(self.p[path[-1]]) + self.noise[len(path) - 1]))


def aligned(row, alignment=1.0):
    path = [0]
    while True:
        node, pick = path[-1], row.pick(path)
        children = row.children(node)
        taken = [child for child in children if row.tokens[child] == pick]
        if children and not taken and alignment < 1:
            p, q = row.p[node, row.tokens[children[0]]], row.q[node, row.tokens[children[0]]]
            taken = children[:1] if p > 0 and p >= alignment * q else []
        if not taken:
            return path, pick
        path.append(taken[0])


def target_only(row, single=1.0, scale=1.0):
    path = [0]
    while True:
        left, total = row.p[path[-1]].copy(), 0.0
        for child in row.children(path[-1]):
            prob = left[row.tokens[child]]
            total += prob
            left[row.tokens[child]] = 0
            if prob > 0 and (row.coins[path[-1]] < total / scale or prob >= single):
                path.append(child)
                break
        else:
            return path, row.sample(left)


def _without(q, token, replacement):
    if replacement:
        return q
    q = np.where(np.arange(len(q)) == token, 0, q)
    return q / q.sum() if q.any() else q


def rejection(row, replacement=False):
    path = [0]
    while True:
        r, q = row.p[path[-1]], row.q[path[-1]]
        for child in row.children(path[-1]):
            token = row.tokens[child]
            if q[token] == 0:
                continue
            if row.coins[child] * q[token] < r[token]:
                path.append(child)
                break
            rest = np.maximum(r - q, 0)
            r, q = rest / rest.sum() if rest.any() else r, _without(q, token, replacement)
        else:
            return path, row.sample(r)


def traversal(row, replacement=False, path=(0,), weight=1.0):
    p, q = row.p[path[-1]], row.q[path[-1]]
    for child in row.children(path[-1]):
        token = row.tokens[child]
        if q[token] == 0:
            continue
        below = traversal(row, replacement, (*path, child), min(1, weight * p[token] / q[token]))
        if below:
            return below
        rest = np.maximum(weight * p - q, 0)
        mass = rest.sum()
        p, weight = (rest / mass, mass / (mass + 1 - weight)) if mass else (p, 0)
        q = _without(q, token, replacement)
    return (list(path), row.sample(p)) if len(path) == 1 or row.coins[path[-1]] < weight else None


def typical(row, epsilon, delta):
    def paths(path, likelihood):
        yield len(path), likelihood, path
        p = row.p[path[-1]]
        bar = min(epsilon, delta * np.exp(np.sum(p[p > 0] * np.log(p[p > 0]))))
        for child in row.children(path[-1]):
            if p[row.tokens[child]] > bar:
                yield from paths([*path, child], likelihood * p[row.tokens[child]])

    *_, path = max(paths([0], 1.0), key=lambda found: (*found[:2], -found[2][-1]))
    return path, row.pick(path)
