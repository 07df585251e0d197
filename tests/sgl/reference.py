"""The ops as plain loops that write into NumPy buffers."""

import numpy as np


def children(first_child, next_sibling, node):
    child = first_child[node]
    while child != -1:
        yield child
        child = next_sibling[child]


def _verify(buffers, candidates, places, first_child, next_sibling, choose, final):
    predicts, accept_index, counts = (buffer.copy() for buffer in buffers)
    for b in range(len(candidates)):
        node, depth, rejected = 0, 0, []
        accept_index[b, 0] = places[b, 0]
        while depth < accept_index.shape[1] - 1:
            offered = list(children(first_child[b], next_sibling[b], node))
            child = choose(b, node, offered)
            if child is None:
                rejected = offered
                break
            predicts[places[b, node]] = candidates[b, child]
            node, depth = child, depth + 1
            accept_index[b, depth] = places[b, node]
        counts[b] = depth
        predicts[places[b, node]] = final(b, node, rejected, depth == accept_index.shape[1] - 1)
    return predicts, accept_index, counts


def greedy(buffers, candidates, places, first_child, next_sibling, target):
    def predicted(b, node, *_):
        return target.ravel()[places[b, node]]

    def choose(b, node, offered):
        return next((c for c in offered if candidates[b, c] == predicted(b, node)), None)

    return _verify(buffers, candidates, places, first_child, next_sibling, choose, predicted)


def target_only(buffers, links, coins, final_coins, p, q, single, accumulated):
    candidates = links[0]

    def choose(b, node, offered):
        total = 0.0
        for child in offered:
            prob = p[b, node, candidates[b, child]]
            total += prob
            if prob > 0 and (coins[b, node] < total / max(accumulated, 1e-9) or prob >= single):
                return child

    def final(b, node, rejected, full):
        weights = np.maximum(p[b, node] - (0 if q is None else q[b, node]), 0).astype(np.float64)
        weights[candidates[b, rejected]] = 0
        if full or not weights.any():
            weights = p[b, node].astype(np.float64)
        beyond = np.flatnonzero(weights.cumsum() > final_coins[b] * weights.sum())
        return beyond[0] if len(beyond) else np.flatnonzero(weights)[-1]

    return _verify(buffers, *links, choose, final)


def links(parents):
    first_child, next_sibling = np.full((2, len(parents)), -1)
    for node in reversed(range(1, len(parents))):
        if parents[node] >= 0:
            next_sibling[node], first_child[parents[node]] = first_child[parents[node]], node
    return first_child, next_sibling


def tree_of(parents, length):
    """One request's mask, positions and two links."""
    mask, positions = np.eye(len(parents), dtype=bool), np.full(len(parents), length)
    mask[:, 0] = True
    for node in range(len(parents)):
        above = node
        while above > 0:
            mask[node, above] = True
            positions[node] += 1
            above = parents[above]
    return mask, positions, *links(parents)


def parents_of(parent_list, selected, topk):
    def parent(choice):
        if choice // topk == 0:
            return 0
        found = np.flatnonzero(selected == parent_list[choice // topk])
        return found[0] + 1 if len(found) else -1

    return [-1, *map(parent, selected)]


def packbits(x, starts, places, y):
    y = y.copy()
    for start, end, place in zip(starts, starts[1:], places, strict=False):
        packed = np.packbits(x[start:end], bitorder="little")
        y[place : place + len(packed)] = packed
    return y
