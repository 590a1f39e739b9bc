"""Rounds of gradients that are NumPy arrays, on an engine that need not be the default one."""

from hvdp.gradients.buffers import ArrayStore
from hvdp.gradients.protocol import ALL, RUNNING, STEP
from hvdp.gradients.reducer import GradientReducer


class Trainer:
    def __init__(self, engine, specs, groups=None, name="model", **options):
        self.reducer = GradientReducer(name, **options)
        self.reducer.set_specs(specs, groups)
        self.comm = self.reducer.bind(engine)

    def open(self, gradients, count=None, early=False, device=None):
        self.store, self.count = ArrayStore(list(gradients), device), count
        self.round = self.reducer.round(self.store)
        report = self.report()._replace(at=RUNNING, used=ALL) if early else self.report()
        self.round.open(report, count, wake=early)
        return self.round

    def report(self):
        counted = self.count is not None
        return self.reducer.report(STEP, is_local=True, has_count=counted, **self.store.describe())

    def finish(self):
        """The reduced gradients by index, or None if the ranks must try again."""
        if self.round.is_running:
            self.round.vote(self.report())
        self.outcome = self.round.wait()
        if self.outcome is None or self.outcome.transfer is None:
            return None
        self.reducer.conclude(self.outcome)
        self.reducer.commit()
        return self.store.results(self.outcome)

    def step(self, gradients, count=None, device=None):
        self.open(gradients, count, device=device)
        return self.finish()
