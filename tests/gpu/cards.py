"""Gives a rank its GPU: a real one, a share of one, or the stand-in."""

import os

from hvdp.transport.cuda import gpu_count
from tests.gpu import stand_in, streams

STAND_IN = "HVDP_TEST_STAND_IN"
"""The variable that names the folder with the stand-in's libraries."""
_OVER_SOCKETS = {
    "NCCL_NET": "Socket",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_RAS_ENABLE": "0",
}


def share_if_too_few(ranks):
    """NCCL refuses two ranks on one GPU, unless it takes them for different hosts.

    Call before NCCL's first use, when it reads its variables.
    """
    if gpu_count() < ranks:
        os.environ.update(_OVER_SOCKETS, NCCL_HOSTID=f"hvdp-{os.getpid()}")


def pretend(torch, one_card):
    stand_in.load()
    if torch:
        from tests.gpu import pretend_torch

        pretend_torch.Module.set_device = lambda *_: None  # a rank has only the one
        pretend_torch.install()
    streams.uuid = (1 if one_card else os.getpid()).to_bytes(16, "big")
    os.environ.pop("NCCL_HOSTID", None)
    if one_card:
        share_if_too_few(2)
