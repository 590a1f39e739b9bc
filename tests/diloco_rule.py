"""The judge of DiLoCo: algorithm 2 of arXiv 2501.18512, for all ranks in one process."""

import numpy as np


def simulate(
    ranks,
    local_step,
    steps,
    parts,
    sync_every,
    outer_lr=0.7,
    outer_momentum=0.9,
    delay=0,
    alpha=0.0,
    ends=(),
):
    """`ranks[r]` is a list of arrays, which `local_step(r, t)` changes in place.

    `parts` has the indices of each fragment. After the steps in `ends`, a round ends early.
    """
    anchors = [array.copy() for array in ranks[0]]
    momenta = [np.zeros_like(array) for array in anchors]
    under_way, level, clock = {}, set(), 0

    def change(p):
        return {i: np.mean([anchors[i] - rank[i] for rank in ranks], axis=0) for i in parts[p]}

    def outer_step(changes, alpha):
        for i, d in changes.items():
            momenta[i] = outer_momentum * momenta[i] + d
            anchors[i] = anchors[i] - outer_lr * (d + outer_momentum * momenta[i])
            for rank in ranks:
                rank[i][...] = alpha * rank[i] + (1 - alpha) * anchors[i]

    for t in range(1, steps + 1):
        for r in range(len(ranks)):
            local_step(r, t)
        clock, level = clock + 1, set()
        for p in range(len(parts)):
            if (clock - (p + 1) * sync_every // len(parts)) % sync_every == 0:
                under_way[p] = clock + delay, change(p)
            if p in under_way and under_way[p][0] == clock:
                outer_step(under_way.pop(p)[1], alpha)
                level |= set() if alpha else {p}
        if t in ends:
            for p in set(range(len(parts))) - level:
                outer_step(under_way.pop(p)[1] if p in under_way else change(p), 0)
            clock = 0
    return anchors
