"""The judge of DiLoCo: algorithm 2 of arXiv 2501.18512, for all ranks in one process."""

import numpy as np

from hvdp.core import runtime
from tests.adapters import support

STREAMING = {"sync_every": 4, "fragments": 2, "delay": 1, "alpha": 0.5}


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
    changes=(),
):
    """`ranks[r]` is a list of arrays, which `local_step(r, t)` changes in place.

    `parts` has the indices of each fragment. After the steps in `ends`, a round ends early.
    `changes` has, by step, the ranks that are left after it, and the new number of ranks. All then
    go on from the mean of those that are left.
    """
    anchors = [array.copy() for array in ranks[0]]
    momenta = [np.zeros_like(array) for array in anchors]
    under_way, level, clock = {}, set(), 0

    def change(p):
        return {i: [anchors[i] - rank[i] for rank in ranks] for i in parts[p]}

    def outer_step(moves, alpha):
        for i, each in moves.items():
            d = np.mean(each, axis=0)
            momenta[i] = outer_momentum * momenta[i] + d
            anchors[i] = anchors[i] - outer_lr * (d + outer_momentum * momenta[i])
            for rank in ranks:
                rank[i][...] = alpha * rank[i] + (1 - alpha) * anchors[i]

    def regroup(left, size):
        means = [np.mean([ranks[r][i] for r in left], axis=0) for i in range(len(anchors))]
        ranks[:] = [[mean.copy() for mean in means] for _ in range(size)]
        for _, moves in under_way.values():
            moves.update({i: [each[r] for r in left] for i, each in moves.items()})

    for t in range(1, steps + 1):
        if t - 1 in changes:
            regroup(*changes[t - 1])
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


def on_the_small_problem(steps, hosts=None, stop=None):
    """Momentum SGD under `STREAMING`, to its end or to the anchors at step `stop`.

    `hosts` has, for each rank, the ranks whose batches it joins.
    """
    hosts = hosts or [[rank] for rank in range(runtime.size())]
    ranks = [[array.astype(np.float64) for array in support.weights()] for _ in hosts]
    velocities = [list(map(np.zeros_like, rank)) for rank in ranks]
    batches = support.joined_batches(steps)

    def local_step(r, t):
        x, y = (each[4 * hosts[r][0] : 4 * hosts[r][-1] + 4] for each in batches[t - 1])
        for w, v, g in zip(ranks[r], velocities[r], support.gradients(ranks[r], x, y), strict=True):
            v[...] = 0.9 * v + g
            w -= 0.1 * v

    parts = [[0], [2, 1, 3]]  # of 20, 5, 10 and 2 values
    return simulate(ranks, local_step, stop or steps, parts, 4, delay=1, alpha=0.5, ends=[steps])
