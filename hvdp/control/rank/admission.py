"""How the job's secret reaches the user's own processes, and no others, over a public channel.

Anyone may read or forge what travels through MASTER_PORT or torch's store, so only an `Invitation`
goes that way. If the user has given the ranks a shared secret, each derives the job's from that.
If not, the first rank hands it out over a Unix socket, where the kernel names each end's user.
MPI says who the ranks are but hides nothing, so there the secret travels under a `Masker`.
"""

import contextlib
import hashlib
import hmac
import os
import socket
import struct
import subprocess
import sys
from collections.abc import Iterator

from hvdp.control.environment import python_command
from hvdp.control.messages import Coordinate
from hvdp.control.net import codec, network, wire
from hvdp.control.net.network import Endpoint
from hvdp.control.process import signals
from hvdp.errors import HorovodInternalError
from hvdp.threads import start_thread

_VARIABLE = "HVDP_SECRET"
_FILE = "~/.config/hvdp/secret"
_SHORTEST = 16  # whoever sees an invitation can try guesses at leisure
_IS_LINUX = sys.platform == "linux"
_ADVICE = (
    "Give every rank the same random text, such as the output of `openssl rand -hex 32`, in the "
    f"variable {_VARIABLE} or in the file {_FILE}, which only you may read."
)
_NO_SECRET = f"Ranks on several hosts need a secret, so that no other user can join them. {_ADVICE}"
_ALL_HERE = "If all ranks are on this host and only late, set LOCAL_WORLD_SIZE to their number."
_PRIME = int(  # the 2048-bit group of RFC 3526, whose generator is 2
    "ffffffffffffffffc90fdaa22168c234c4c6628b80dc1cd129024e088a67cc74020bbea63b139b22514a08"
    "798e3404ddef9519b3cd3a431b302b0a6df25f14374fe1356d6d51c245e485b576625e7ec6f44c42e9a637"
    "ed6b0bff5cb6f406b7edee386bfb5a899fa5ae9f24117c4b1fe649286651ece45b3dc2007cb8a163bf0598"
    "da48361c55d39a69163fa8fd24cf5f83655d23dca3ad961c62f356208552bb9ed529077096966d670c354e"
    "4abc9804f1746c08ca18217c32905e462e36ce3be39e772c180e86039b2783a2ec07a28fb5c55df06f4c52"
    "c9de2bcbf6955817183995497cea956ae515d2261898fa051015728e5a8aacaa68ffffffffffffffff",
    16,
)


class Invitation(codec.Message):
    addresses: tuple[str, ...]
    port: int
    nonce: bytes
    proof: bytes
    """Tells whether a rank has the first rank's shared secret. Empty if that rank has none."""


class Masker:
    """One end of a Diffie-Hellman exchange, which tells nothing to whoever reads both ends."""

    def __init__(self) -> None:
        self._private = int.from_bytes(os.urandom(32), "big")
        self.public = pow(2, self._private, _PRIME).to_bytes(256, "big")

    def apply(self, data: bytes, public: bytes) -> bytes:
        """Hides `data` from all but the owner of `public`, who gets it back by the same call."""
        shared = pow(int.from_bytes(public, "big"), self._private, _PRIME).to_bytes(256, "big")
        mask = hashlib.shake_256(shared).digest(len(data))
        return bytes(a ^ b for a, b in zip(data, mask, strict=True))


def read_private(path: str | os.PathLike[str]) -> bytes:
    """The content of a file that no other user can have read or written."""
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        if status.st_uid != os.geteuid():
            raise ValueError(f"{path} belongs to another user, so it is not trusted. Remove it.")
        if status.st_mode & 0o077:
            raise ValueError(
                f"{path} holds a secret, but others have access. Run `chmod 600` on it."
            )
        return file.read()


def _shared_secret() -> bytes | None:
    source, secret = _VARIABLE, os.fsencode(os.environ.get(_VARIABLE, ""))
    if not secret:
        try:
            secret = read_private(source := os.path.expanduser(_FILE))
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return None
    if len(secret := secret.strip()) < _SHORTEST:
        raise ValueError(f"The secret in {source} has under {_SHORTEST} characters. {_ADVICE}")
    return secret


def _derive(shared: bytes, nonce: bytes) -> list[bytes]:
    """The job's secret, and the invitation's proof."""
    return [hmac.digest(shared, purpose + nonce, "sha256") for purpose in (b"job", b"proof")]


def start_coordinator(size: int, outside: bool, secret: bytes, if_late: str = "") -> Endpoint:
    """The secret goes through a pipe, since anyone can read a command line."""
    addresses = network.offered_addresses() if outside else []
    command = python_command("hvdp.control.coordinator.standalone")
    process = signals.start_helper(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdin is not None and process.stdout is not None
    with process.stdin:
        process.stdin.write(codec.dumps(Coordinate(size, secret, bool(addresses), if_late)))
    with process.stdout:
        lines = process.stdout.read().splitlines()
    start_thread(process.wait)
    if not lines:
        raise HorovodInternalError("The job's coordinator did not start; its error is above.")
    return Endpoint(tuple(addresses or [network.LOOPBACK]), int(lines[-1]), secret)


@contextlib.contextmanager
def inviting(size: int, *, outside: bool) -> Iterator[tuple[Endpoint, Invitation]]:
    """Starts a coordinator. The invitation to it is good inside the block.

    With no shared secret, a rank on another host can never join, and cannot prove that it is one.
    So nobody's word counts: if ranks may be `outside`, only their staying away fails the start.
    """
    shared, nonce = _shared_secret(), os.urandom(16)
    secret, proof = _derive(shared, nonce) if shared else (wire.make_secret(), b"")
    if_late = f"{_NO_SECRET} {_ALL_HERE}" if outside and not shared else ""
    endpoint = start_coordinator(size, outside and bool(shared), secret, if_late)
    with contextlib.nullcontext() if shared else _handing_out(secret, _socket_name(nonce)):
        yield endpoint, Invitation(endpoint.addresses, endpoint.port, nonce, proof)


def accept(invitation: Invitation) -> Endpoint:
    """A forged invitation gains nothing, since the coordinator must prove the secret too."""
    shared = _shared_secret()
    if not invitation.proof:
        secret = _fetch(_socket_name(invitation.nonce))
    else:
        secret, proof = _derive(shared or b"", invitation.nonce)
        if not (shared and hmac.compare_digest(proof, invitation.proof)):
            raise HorovodInternalError(
                "The job's first rank has a secret, and this process has "
                f"{'another' if shared else 'none'}. {_ADVICE} If that is another user's job, "
                "give yours a MASTER_PORT of its own."
            )
    return Endpoint(invitation.addresses, invitation.port, secret)


def _socket_name(nonce: bytes) -> str:
    """On Linux it is no file, and so reaches the containers that share this one's network."""
    return ("\0" if _IS_LINUX else "/tmp/") + f"hvdp-{nonce.hex()}"


def _user_of(peer: socket.socket) -> int:
    """The user is the second number in Linux's `ucred`, and in macOS's `xucred` too."""
    level, option = (socket.SOL_SOCKET, socket.SO_PEERCRED) if _IS_LINUX else (0, 1)
    return int(struct.unpack_from("2I", peer.getsockopt(level, option, 128))[1])


@contextlib.contextmanager
def _handing_out(secret: bytes, name: str) -> Iterator[None]:
    def serve() -> None:
        while server.fileno() >= 0:
            with contextlib.suppress(OSError), server.accept()[0] as peer:
                if _user_of(peer) == os.geteuid():
                    peer.sendall(secret)

    with socket.socket(socket.AF_UNIX) as server:
        server.bind(name)
        server.listen(socket.SOMAXCONN)
        start_thread(serve)
        try:
            yield
        finally:
            wire.hang_up(server)
            if not _IS_LINUX:
                os.unlink(name)


def _fetch(name: str) -> bytes:
    with socket.socket(socket.AF_UNIX) as first:
        try:
            first.connect(name)
        except (ConnectionRefusedError, FileNotFoundError):
            raise HorovodInternalError(f"{_NO_SECRET} The job's first rank has none.") from None
        if (user := _user_of(first)) != os.geteuid():
            raise HorovodInternalError(
                f"The job at this address belongs to another user (uid {user}), so this process "
                f"(uid {os.geteuid()}) is refused. Give your job a MASTER_PORT of its own."
            )
        with first.makefile("rb") as stream:
            secret = stream.read()
    if not secret:
        raise HorovodInternalError("The job's first rank ended during hvd.init().")
    return secret
