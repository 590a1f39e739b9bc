"""A worker that fits a line by SGD, with no framework."""

import os
import struct

import numpy as np

from hvdp.core import calls, runtime
from hvdp.core.collectives import Allgather
from hvdp.elastic import ObjectState, run
from hvdp.elastic.handlers import CopyingHandler

BATCH, WIDTH = 2, 5
RECORD = struct.Struct("<qq")
"""A step's number of ranks, and a random mark that tells it from another try at the same step."""


def gradient(weights, samples):
    """The sum over these samples."""
    inputs = np.sin(np.outer(np.asarray(samples) + 1.0, np.arange(1, WIDTH + 1)))
    return inputs.T @ (inputs @ weights - inputs.sum(axis=1))


def in_one_process(history):
    weights, used = np.zeros(WIDTH), 0
    for size, _ in RECORD.iter_unpack(history):
        weights -= 1e-3 * gradient(weights, range(used, used + BATCH * size))
        used += BATCH * size
    return weights


class InPlace(CopyingHandler):
    def read(self):
        return self.value.copy()

    def write(self, content):
        self.value[...] = content


class FaultyState(ObjectState):
    def _handler_for(self, name, value):
        return InPlace(value) if name == "weights" else None


def step(state):
    rank, size = runtime.rank(), runtime.size()
    first = state.used + BATCH * rank
    mark = int.from_bytes(os.urandom(4), "big")
    mine = np.append(gradient(state.weights, range(first, first + BATCH)), mark)
    faults.phase("compute")
    (everyone,) = calls.run(
        runtime.communicator(), Allgather([mine[None]]), "allgather", "gradient"
    )
    state.weights[...] -= 1e-3 * everyone.sum(axis=0)[:-1]
    faults.phase("update")
    state.history += RECORD.pack(size, int(everyone[0, -1]))
    state.used += BATCH * size
    state.step += 1


@run
def train(state):
    faults.resumed(state.step)
    while not faults.may_stop(state.step):
        faults.reach(state.step)
        step(state)
        if state.step % faults.SETTINGS.get("every", 1) == 0:
            state.commit()
            faults.note("committed", step=state.step, record=state.history[-RECORD.size :].hex())
            if faults.SETTINGS.get("await_writes"):
                state._writer.finish()
    faults.phase("finish")


def main():
    # Each hook runs when this rank has done part of the work, and other ranks may have done all.
    faults.before(Allgather, "run", "collective")
    faults.before(InPlace, "read", "save")
    faults.before(FaultyState, "check_host_updates", "saved")
    faults.before(FaultyState, "restore", "restore")
    faults.before(FaultyState, "_packed", "sync")
    runtime.init()
    faults.note("started", local=runtime.local_rank())
    state = FaultyState(weights=np.zeros(WIDTH), history=b"", used=0, step=0)
    faults.commit_as_planned(state)
    train(state)
    faults.note("done", step=state.step, weights=list(state.weights), history=state.history.hex())


if __name__ == "__main__":
    from tests.elastic import faults

    main()
