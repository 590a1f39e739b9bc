"""The collectives of the backend, against Gloo in the same job."""

import random

import pytest

from tests.backend.support import on_group


def compare(call, group, judge, **options):
    """Gloo gets contiguous tensors on the host and blocking calls, where it is always right."""
    import torch

    from tests.backend.calls import Case

    plain = {name: options[name] for name in ("dtype", "shape") if name in options}
    got, expected = call(Case(group, **options)), call(Case(judge, **plain))
    if isinstance(expected, str):
        assert got == expected
    else:
        what = f"{call.__name__} with {options}"
        torch.testing.assert_close(
            got, expected, rtol=0, atol=0, check_device=False, msg=lambda text: f"{what}: {text}"
        )


def every_form():
    import torch
    import torch.distributed as dist

    from tests.backend import calls

    world, gloo = dist.group.WORLD, dist.new_group(backend="gloo")
    assert (dist.get_backend(), dist.get_backend(gloo)) == ("hvdp", "gloo")
    for call in calls.ON_TENSORS:
        for how in ("blocking", "work", "future"):
            compare(call, world, gloo, how=how, strided=how == "future")
    for call in calls.BITWISE:
        compare(call, world, gloo, dtype=torch.int32, strided=dist.get_rank() == 1)
    for call in calls.OTHER_FORMS:
        compare(call, world, gloo)

    choose = random.Random(dist.get_world_size()).choice
    dtypes = [torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.int8, torch.uint8]
    for _ in range(60):
        compare(
            choose(calls.ON_TENSORS),
            world,
            gloo,
            how=choose(["blocking", "work", "future"]),
            dtype=choose(dtypes),
            shape=choose([(1,), (5, 1, 2), (3, 0), (7, 999), (70_001,)]),
            strided=dist.get_rank() == choose([0, 1, None]),
        )


@pytest.mark.parametrize("size", [2, 3, 4])
def test_every_form_gives_what_gloo_gives(size):
    on_group(size, every_form)
