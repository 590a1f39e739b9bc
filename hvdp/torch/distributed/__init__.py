"""The backend "hvdp" of torch.distributed, and hvdp's compressors as a comm hook for DDP.

`start` makes the default group, a `group.Group`. `calls` says what its collectives move, `staging`
shows their tensors to the core, and `work` waits for them. `buckets` puts DDP's buckets in shared
memory, `hook` compresses them, and `under_ddp` keeps a wrapped optimizer out of their way.
`padding` has evaluations count each sample once.
"""

from hvdp.torch.distributed.hook import register_comm_hook
from hvdp.torch.distributed.start import init_process_group, register_backend

__all__ = ["init_process_group", "register_backend", "register_comm_hook"]
