"""The transports' table and NCCL's failures, through the real bindings and the stand-in."""

import pytest

from hvdp.core import runtime
from tests.gpu import ranks


def torch_gpu():
    from hvdp.torch.device import claim_local

    return claim_local(runtime.engine())


@pytest.mark.parametrize("check", ranks.DEVICE_CHECKS, ids=lambda check: check.__name__)
def test_table(pretending, check):
    def run():
        with ranks.table_on(torch_gpu()):
            check(runtime.lane())
        return ranks.transport_name()

    assert pretending(3, run) == ["NCCL"] * 3
