"""`hvd.prepare`, against the same script in one process."""

import io
import random
import sys
from itertools import chain, count, cycle, islice, pairwise
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    TensorDataset,
    random_split,
)

import hvdp.torch as hvd
from hvdp.core import runtime
from tests.harness import on_ranks

pytestmark = pytest.mark.xdist_group("torch")

ROWS = torch.randn(23, 5, generator=torch.Generator().manual_seed(1), dtype=torch.float64)


class Rows(Dataset):
    def __init__(self, noise=0.0):
        self.loaded, self.noise = [], noise

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        self.loaded.append(index)
        if not self.noise:
            return ROWS[index], index
        noise = torch.rand(()) + random.random() + np.random.rand()
        return ROWS[index] + self.noise * noise, index


class Stream(IterableDataset):
    """Each worker shuffles its part, in a buffer, with the global generator."""

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        left = list(range(len(ROWS)))[
            slice(worker.id, None, worker.num_workers) if worker else slice(None)
        ]
        while left:
            index = left.pop(random.randrange(min(len(left), 6)))
            yield ROWS[index], index


class Endless(IterableDataset):
    """Draws whole batches from the generator that dropout uses too."""

    def __iter__(self):
        while True:
            indices = torch.randint(len(ROWS), (7,))
            yield ROWS[indices], indices


class Buckets:
    """Batches of several sizes, which it shuffles with a generator of its own."""

    def __init__(self):
        self.generator = np.random.default_rng(random.randrange(100))

    def __iter__(self):
        order = self.generator.permutation(len(ROWS)).tolist()
        return iter([order[:9], order[9:10], order[10:15], order[15:]])


def collate(samples):
    return torch.stack([row for row, _ in samples]), torch.tensor([index for _, index in samples])


LOADERS = {
    "shuffled": lambda: DataLoader(Rows(), 7, shuffle=True),
    "two at a time": lambda: DataLoader(Rows(), 2, shuffle=True, drop_last=True),
    "own generator": lambda: DataLoader(
        Rows(), 5, True, generator=torch.Generator().manual_seed(random.randrange(100))
    ),
    "batch sampler": lambda: DataLoader(Rows(), batch_sampler=Buckets(), collate_fn=collate),
    "workers": lambda: DataLoader(
        Rows(), 7, True, num_workers=np.int64(1), persistent_workers=True
    ),
    "stream": lambda: DataLoader(Stream(), 7, collate_fn=collate),
    "stream with workers": lambda: DataLoader(Stream(), 5, num_workers=2),
    "whole batches": lambda: DataLoader(Endless(), batch_size=None),
}
NOISY = {
    "augmented": lambda: DataLoader(Rows(noise=0.1), 7, shuffle=True),
    "augmented in a worker": lambda: DataLoader(Rows(noise=0.1), 7, True, num_workers=1),
}


def build(kind, seed=0, middle=nn.Identity):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    model = nn.Sequential(nn.Linear(4, 3), middle(), nn.Tanh(), nn.Linear(3, 1)).double()
    return model, torch.optim.SGD(model.parameters(), 0.1, 0.9), (LOADERS | NOISY)[kind]()


def loss_of(model, rows, reduction="mean"):
    # The view is one that an empty batch would not survive.
    predicted = model(rows[:, :4].view(len(rows), -1))
    return nn.functional.mse_loss(predicted, rows[:, 4:], reduction=reduction)


def weights(model):
    return torch.cat([each.detach().flatten() for each in model.state_dict().values()])


def train(model, optimizer, loader, passes=1, loss=loss_of):
    """Two epochs. Returns the weights, and each step's samples."""
    seen = []
    for _ in range(2):
        for rows, indices in islice(loader, 12):
            seen.append(indices.tolist()[: getattr(loader, "count", None)])
            loss(model, rows).backward()
            if len(seen) % passes == 0:
                optimizer.step()
                optimizer.zero_grad()
    return weights(model), seen


def joined(seen_by_rank):
    return [sorted(chain(*parts)) for parts in zip(*seen_by_rank, strict=True)]


def assert_same(results, alone):
    for got, _ in results:
        torch.testing.assert_close(got, alone[0], rtol=0, atol=1e-12)
    assert joined([seen for _, seen in results]) == joined([alone[1]])


@pytest.mark.parametrize("size", [pytest.param(3, marks=pytest.mark.quick), 4])
@pytest.mark.parametrize("kind", LOADERS)
def test_ranks_with_seeds_of_their_own_give_the_weights_of_rank_0_alone(kind, size):
    results = on_ranks(size, lambda: train(*hvd.prepare(*build(kind, hvd.rank()))))
    assert_same(results, train(*build(kind)))


@pytest.mark.parametrize("kind", LOADERS | NOISY)
def test_one_process_changes_nothing(kind):
    def run(prepare):
        trained, seen = train(*prepare(*build(kind, middle=nn.Dropout)))
        return trained.tolist(), [each[:1] for each in seen], torch.rand(()).item(), random.random()

    assert on_ranks(1, run, hvd.prepare, init=False) == [run(lambda *objects: objects)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"backward_passes_per_step": 2},
        {"shard_gradients": True},
        {"cost": lambda sample: sample[1] ** 2},
        {"cost": list(range(23)), "balance": True},
    ],
    ids=lambda options: "-".join(options),
)
def test_each_pass_of_an_accumulation_has_its_own_weights(options):
    results = on_ranks(3, lambda: train(*hvd.prepare(*build("batch sampler"), **options), 2))
    assert_same(results, train(*build("batch sampler"), 2))


def test_a_rank_loads_only_its_own_samples():
    def run():
        loader = hvd.prepare(DataLoader(Rows(), 7, shuffle=True))
        return [index for _, part in loader for index in part.tolist()], loader.dataset.loaded

    results = on_ranks(3, run)
    assert sorted(chain(*(given for given, _ in results))) == list(range(23))
    assert [given == loaded for given, loaded in results[:2]] == [True, True]
    assert results[2][1][:-1] == results[2][0]  # it loads a stand-in for the last batch


@pytest.mark.parametrize("how", ["add_count", "Sum"])
def test_a_summed_loss_is_not_weighted_and_a_stand_in_counts_for_nothing(how):
    def run():
        options = {"op": hvd.Sum} if how == "Sum" else {}
        model, optimizer, loader = hvd.prepare(*build("shuffled"), **options)

        def loss(model, rows):
            if how == "add_count":
                optimizer.add_count(len(rows))
            return loss_of(model, rows, "sum") / (10 if how == "Sum" else 1)

        return train(model, optimizer, loader, loss=loss)

    alone = loss_of if how == "add_count" else lambda *both: loss_of(*both, "sum") / 10
    assert_same(on_ranks(3, run), train(*build("shuffled"), loss=alone))


def test_gradients_that_cross_ranks_keep_the_weight_of_their_own():
    def contrast(model, rows, gather=lambda tensor: tensor):
        own = model(rows[:, :4])
        return (own @ gather(own).T).logsumexp(1).mean()

    def run():
        normed = train(*hvd.prepare(*build("shuffled", middle=lambda: hvd.SyncBatchNorm(3))))
        with_gather = {"loss": lambda model, rows: contrast(model, rows, hvd.allgather)}
        return normed, train(*hvd.prepare(*build("own generator")), **with_gather)

    normed, contrasted = zip(*on_ranks(3, run), strict=True)
    assert_same(normed, train(*build("shuffled", middle=lambda: nn.BatchNorm1d(3))))
    assert_same(contrasted, train(*build("own generator"), loss=contrast))


def test_an_evaluation_in_mid_epoch_counts_each_sample_once_and_disturbs_nothing():
    def run(prepare):
        model, optimizer, loader, test = prepare(*build("shuffled"), DataLoader(Rows(), 11))
        seen = []
        for number, (rows, _) in enumerate(loader):
            model.eval()
            seen += [index for _, part in test for index in part.tolist()]
            with torch.no_grad():
                list(loader)
            model.train()
            loss_of(model, rows).backward()
            optimizer.step()
            optimizer.zero_grad()
            assert prepare is not hvd.prepare or loader.state_dict()["batches"] == number + 1
        return weights(model), [seen]

    assert_same(on_ranks(3, run, hvd.prepare), run(lambda *objects: objects))


def test_a_loop_that_reads_ahead_is_right_or_refused():
    def run(prepare, drop_last):
        model, optimizer, _ = build("shuffled")
        loader = DataLoader(Rows(), 7, drop_last=drop_last)
        model, optimizer, loader = prepare(model, optimizer, loader)
        batches = iter(loader)
        batch = next(batches)
        while batch is not None:
            loss, batch = loss_of(model, batch[0]), next(batches, None)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return weights(model), []

    def refused():
        with pytest.raises(ValueError, match=r"took several batches .* drop_last=True"):
            run(hvd.prepare, False)

    assert_same(on_ranks(3, run, hvd.prepare, True), run(lambda *objects: objects, True))
    on_ranks(3, refused)


def forever(loader):
    while True:
        yield from loader


def early(batches):
    """Takes each batch before the one in front of it is trained on."""
    return (batch for batch, _ in pairwise(chain(batches, [None])))


@pytest.mark.parametrize("is_diloco", [False, True])
@pytest.mark.parametrize("loop", ["early", "early in each epoch", "plain"])
def test_a_batch_that_was_read_ahead_comes_again_after_resuming(loop, is_diloco, tmp_path):
    def launch(steps, stops_at_the_top=True, **options):
        model, optimizer, _ = build("shuffled")
        optimizer = hvd.DiLoCo(optimizer, sync_every=1) if is_diloco else optimizer
        loader = DataLoader(Rows(), 6, True, drop_last=True, generator=torch.Generator())
        model, optimizer, loader = hvd.prepare(model, optimizer, loader, **options)
        hvd.load(tmp_path / "run.pt", loader=loader)
        epochs = (batch for _ in count() for batch in early(loader))
        batches = {"early": early(forever(loader)), "early in each epoch": epochs}
        batches, seen = batches.get(loop, forever(loader)), []
        for rows, indices in batches:
            if len(seen) == steps:
                break
            seen.append(indices.tolist())
            loss_of(model, rows).backward()
            optimizer.step()
            optimizer.zero_grad()
            if len(seen) == steps and not stops_at_the_top:
                break
        hvd.save(tmp_path / "run.pt", loader=loader)
        return seen

    def run():
        options = {} if loop == "plain" else {"reads_ahead": True}
        if options:
            with pytest.raises(ValueError, match=r"cannot tell where it must resume.*reads_ahead"):
                launch(1)
        stops = [(0, True), (1, False), (1, True), (1, False), (2, True), (1, True), (4, False)]
        return [batch for stop in stops for batch in launch(*stop, **options)]

    loader = DataLoader(Rows(), 6, True, drop_last=True, generator=torch.Generator())
    wanted = [indices.tolist() for _, indices in islice(forever(loader), 10)]
    assert joined(on_ranks(3, run)) == joined([wanted])


def test_a_loop_that_leaves_out_batches_resumes_behind_them():
    def run():
        model, optimizer, _ = build("shuffled")
        objects = hvd.prepare(
            model, optimizer, DataLoader(Rows(), 3, drop_last=True), reads_ahead=False
        )
        for number, (rows, _) in enumerate(objects[2]):
            if number in (1, 2, 4):
                loss_of(model, rows).backward()
                optimizer.step()
                optimizer.zero_grad()
                assert objects[2].state_dict()["batches"] == number + 1
        assert objects[2].state_dict()["epochs"] == 1

    on_ranks(3, run)


def test_ranks_with_one_seed_augment_differently():
    def run():
        rows, indices = next(iter(hvd.prepare(build("augmented")[2])))
        return (rows - ROWS[indices])[0, 0].item(), torch.rand(()).item()

    noises, later = zip(*on_ranks(3, run), strict=True)
    assert len({round(each, 9) for each in noises}) == 3 and len(set(later)) == 1


def test_data_that_is_divided_already_or_differs_between_ranks_is_refused():
    def run():
        sampler = DistributedSampler(Rows(), 3, hvd.rank())
        for loader in (DataLoader(Rows(), sampler=sampler), DataLoader(hvd.shard(Stream()))):
            with pytest.raises(ValueError, match="divided among the ranks already"):
                hvd.prepare(loader)
        torch.manual_seed(hvd.rank() == 1)
        (listed := Rows()).files = [f"/host{hvd.rank()}/{at}.jpg" for at in range(len(ROWS))]
        order = torch.randperm(len(ROWS))
        iter(hvd.prepare(DataLoader(listed, 4)))
        listed.files = [listed.files[at] for at in order]
        for data in (random_split(Rows(), [20, 3])[0], TensorDataset(torch.rand(9)), listed):
            with pytest.raises(ValueError, match=r"differs between ranks 0, 2 and rank 1.* seed"):
                iter(hvd.prepare(DataLoader(data, 4)))
        with pytest.raises(ValueError, match="not a list"):
            hvd.prepare([1, 2])

    on_ranks(3, run)


def resumable(kind, stop, path=None, middle=nn.Identity):
    """Goes on from the file, if there is one, for `stop` steps, and saves."""
    seed = hvd.rank() + 5 * bool(path and path.exists())
    model, optimizer, loader = hvd.prepare(*build(kind, seed, middle))
    state, seen = {"model": model, "optimizer": optimizer, "loader": loader}, []
    if path:
        hvd.load(path, **state)
    while len(seen) < stop:
        for rows, indices in islice(loader, stop - len(seen)):
            seen.append(indices.tolist()[: loader.count])
            loss_of(model, rows).backward()
            optimizer.step()
            optimizer.zero_grad()
    if path:
        hvd.save(path, **state)
    torch.save(loader.state_dict(), file := io.BytesIO())
    loader.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return weights(model), seen


@pytest.mark.parametrize("kind", LOADERS)
def test_an_epoch_goes_on_with_other_numbers_of_ranks(kind, tmp_path):
    seen = []
    for size, steps in ((3, 2), (4, 2), (1, 2), (3, 7)):
        results = on_ranks(size, resumable, kind, steps, tmp_path / "run.pt")
        seen += joined([each for _, each in results])
    ((alone, wanted),) = on_ranks(1, resumable, kind, 13)
    assert seen == joined([wanted])
    torch.testing.assert_close(results[0][0], alone, rtol=0, atol=1e-12)


@pytest.mark.parametrize("kind", ["shuffled", "stream", "whole batches", *NOISY])
def test_a_resumed_run_with_dropout_repeats_the_whole_one_bit_for_bit(kind, tmp_path):
    def run():
        for steps in (6, 1, 4):
            resumed, _ = resumable(kind, steps, tmp_path / "run.pt", nn.Dropout)
        return torch.equal(resumed, resumable(kind, 11, None, nn.Dropout)[0])

    assert all(on_ranks(3, run))


def test_a_slower_rank_gets_fewer_samples_and_the_weights_stay_the_same():
    def run():
        model, optimizer, _ = build("shuffled")
        loader = DataLoader(Rows(), 14, sampler=[*range(23)] * 8)
        model, optimizer, loader = hvd.prepare(model, optimizer, loader, balance=True)
        work, waits = [0.0], runtime.engine().waits

        def loss(model, rows):
            work[0] += len(rows) * (3 if hvd.rank() == 1 else 1)
            return loss_of(model, rows)

        with mock.patch("hvdp.adapter.dealing.monotonic", lambda: work[0] + waits.seconds):
            return train(model, optimizer, loader, loss=loss)

    results = on_ranks(3, run)
    assert [len(seen[-1]) for _, seen in results] == [6, 2, 6]
    assert_same(
        results, train(*build("shuffled")[:2], DataLoader(Rows(), 14, sampler=[*range(23)] * 8))
    )


class Files(IterableDataset):
    """What hvdp uses of a Hugging Face stream, whose package the tests do without."""

    __module__, epoch = "datasets.iterable_dataset", 0

    def __init__(self, files):
        self.files, self.n_shards = files, len(files)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return ((ROWS[index], index) for file in self.files for index in file)


def _train_on_files(stop, path):
    files = [range(*ends) for ends in pairwise([0, 1, 3, 12, 13, 18, 23])]
    module = SimpleNamespace(split_dataset_by_node=lambda d, rank, size: Files(d.files[rank::size]))
    with (
        mock.patch.dict(sys.modules, {"datasets.distributed": module}),
        mock.patch.dict(LOADERS, files=lambda: DataLoader(Files(files), 7)),
    ):
        return resumable("files", stop, path)


@pytest.mark.parametrize("size", [3, 4])
def test_a_stream_is_split_by_files_and_resumes_on_any_ranks(size, tmp_path):
    first = on_ranks(3, _train_on_files, 2, tmp_path / "run.pt")
    assert [seen for _, seen in first] == [[[0, 12], []], [[1, 2], [13, 14]], [[3, 4], [5, 6]]]
    rest = on_ranks(size, _train_on_files, 5, tmp_path / "run.pt")
    steps = joined([seen for _, seen in first]) + joined([seen for _, seen in rest])
    assert sorted(chain(*steps)) == list(range(23))
    model, optimizer, _ = build("shuffled")
    for indices in steps:
        loss_of(model, ROWS[indices]).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(rest[0][0], weights(model), rtol=0, atol=1e-12)


def test_after_regrouping_only_a_loader_that_was_committed_goes_on():
    def run():
        loaders = hvd.prepare(DataLoader(Rows(), 6), DataLoader(Rows(), 6))
        loaders += (hvd.batches(ROWS, 6), hvd.batches(ROWS, 6))
        for loader in loaders:
            next(iter(loader))
        for committed in loaders[::2]:
            committed.state_dict()
        runtime.restart()
        return [sum(1 for _ in loader) for loader in loaders]

    assert on_ranks(3, run) == [[3, 4, 3, 4]] * 3


def test_a_position_in_other_data_is_refused():
    def run():
        loader = hvd.prepare(DataLoader(Rows(), 4, shuffle=True))
        list(islice(loader, 2))
        other = hvd.prepare(DataLoader(Rows(), 5, shuffle=True))
        other.load_state_dict(loader.state_dict())
        with pytest.raises(ValueError, match="batch 2 of the epoch is not what it was"):
            iter(other)
        with pytest.raises(ValueError, match="not the state of a loader"):
            other.load_state_dict({"epoch": 1})

    on_ranks(3, run)


@pytest.mark.parametrize("look", ["peek", "evaluate"])
def test_looking_at_the_data_after_loading_leaves_the_position(look):
    def run():
        def steps(batches):
            for rows, indices in batches:
                optimizer.zero_grad()
                loss_of(model, rows).backward()
                optimizer.step()
                yield indices.tolist()

        model, optimizer, loader = hvd.prepare(*build("shuffled"))
        epoch = steps(loader)
        _, state, rest = next(epoch), loader.state_dict(), list(epoch)
        loader.load_state_dict(state)
        if look == "peek":
            next(iter(loader))
        else:
            with torch.no_grad():
                assert sum(hvd.allgather_object(sum(loader.count for _ in loader))) == len(ROWS)
        assert list(steps(loader)) == rest and len(rest) == 3
        assert len(list(steps(loader))) == 4

    on_ranks(3, run)


def test_cycling_over_kept_batches_is_right_or_refused():
    def run(prepare, size):
        model, optimizer, _ = build("shuffled")
        loader = DataLoader(Rows(), size, drop_last=True)
        model, optimizer, loader = prepare(model, optimizer, loader)
        for rows, _ in islice(cycle(loader), 6):
            optimizer.zero_grad()
            loss_of(model, rows).backward()
            optimizer.step()
        return weights(model), []

    def refused():
        with pytest.raises(ValueError, match=r"itertools.cycle.*yield from loader"):
            run(hvd.prepare, 7)

    assert_same(on_ranks(3, run, hvd.prepare, 6), run(lambda *objects: objects, 6))
    on_ranks(3, refused)
