"""Commits as files, so that a job that was killed as a whole can resume.

A file is one line with the format's version, a pickle, and the SHA-256 of both. It gets its name
only once it is whole and on disk.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import pickle
import re
import stat
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

import cloudpickle

from hvdp.log import notice

VERSION = 1
_HEADER = re.compile(rb"hvdp elastic commit, format (\d+)\n")
_NAME = re.compile(r"commit-([0-9]+)\.hvdp")
_DRAFT = re.compile(r"\.draft-commit-(?:([0-9]+)\.)?.*")
_DIGEST_BYTES = hashlib.sha256().digest_size
_CHUNK_BYTES = 1 << 20

Reducers = Mapping[type, Callable[[Any], object]]
"""For some types, a function that stands in for `__reduce__`."""


class _Hashing:
    def __init__(self, file: IO[bytes]) -> None:
        self.digest = hashlib.sha256()
        self._file = file

    def write(self, data: bytes | pickle.PickleBuffer) -> int:
        view = data.raw() if isinstance(data, pickle.PickleBuffer) else data
        self.digest.update(view)
        return self._file.write(view)


class CommitFolder:
    def __init__(
        self,
        path: str | os.PathLike[str],
        keep: int = 2,
        trusted: bool = False,
        reducers: Reducers | None = None,
    ) -> None:
        self.path = Path(path).expanduser().absolute()
        self._keep, self._trusted = keep, trusted

        class Pickler(cloudpickle.Pickler):
            dispatch_table = cloudpickle.Pickler.dispatch_table.new_child(reducers)

        self._pickler = Pickler
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()
        except OSError as error:
            raise ValueError(f"Cannot keep commits in {self.path}: {error.strerror}.") from None

    def _files(self, name: re.Pattern[str] = _NAME) -> list[tuple[int, Path]]:
        """Newest first."""
        matches = ((name.fullmatch(path.name), path) for path in self.path.iterdir())
        return sorted(((int(m[1] or 0), path) for m, path in matches if m), reverse=True)

    def has(self, number: int, name: re.Pattern[str] = _NAME) -> bool:
        """Whether this commit is there, or a later one."""
        return any(found >= number for found, _ in self._files(name))

    def write(self, number: int, content: Any) -> None:
        """A rank 0 that is leaving may write beside its successor. The later commit then wins."""
        for found, abandoned in self._files(_DRAFT):
            if found <= number:
                abandoned.unlink(missing_ok=True)
        descriptor, draft = tempfile.mkstemp(prefix=f".draft-commit-{number}.", dir=self.path)
        try:
            with open(descriptor, "wb") as file:
                hashing = _Hashing(file)
                hashing.write(f"hvdp elastic commit, format {VERSION}\n".encode())
                self._pickler(hashing, 5).dump(content)
                file.write(hashing.digest.digest())
                file.flush()
                os.fsync(descriptor)
            os.replace(draft, self.path / f"commit-{number:09}.hvdp")
        except FileNotFoundError:
            if not (self.has(number, _DRAFT) or self.has(number)):
                raise
            return
        finally:
            Path(draft).unlink(missing_ok=True)
        self._flush_names()
        for _, old in [each for each in self._files() if each[0] <= number][self._keep :]:
            old.unlink(missing_ok=True)

    def _flush_names(self) -> None:
        with contextlib.suppress(OSError):  # not every file system can
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def read(self) -> tuple[int, Any] | None:
        """The number and content of the newest whole commit, or None if there never was one."""
        damaged: list[Path] = []
        for number, path in self._files():
            with path.open("rb") as file:
                self._require_trust(path, os.fstat(file.fileno()))
                if not _is_whole(path, file):
                    damaged.append(path)
                    continue
                content = pickle.load(file)
            for bad in damaged:
                notice(f"{bad} is torn or truncated, so the job falls back to {path.name}.")
                # Under its old name, it would later count as one of the commits to keep.
                with contextlib.suppress(OSError):
                    bad.rename(bad.with_suffix(".damaged"))
            return number, content
        if damaged:
            raise ValueError(
                f"Every commit in {self.path} is torn or truncated: "
                f"{', '.join(path.name for path in damaged)}. Put back a whole copy, or remove "
                "them to train from the start."
            )
        return None

    def _require_trust(self, path: Path, status: os.stat_result) -> None:
        if not self._trusted and (status.st_uid != os.geteuid() or status.st_mode & stat.S_IWOTH):
            raise ValueError(
                f"{path} belongs to another user or can be changed by anyone, and loading a commit "
                "can run code. If you know who wrote it, pass trusted=True to commit_to()."
            )


def _is_whole(path: Path, file: IO[bytes]) -> bool:
    """Leaves `file` at the start of the pickle."""
    line = file.readline(100)
    header = _HEADER.fullmatch(line)
    if header is None:
        return False
    if int(header[1]) != VERSION:
        raise ValueError(
            f"{path} has format {int(header[1])}, but this hvdp reads format {VERSION}. "
            "Upgrade hvdp, or choose another folder."
        )
    digest, end = hashlib.sha256(line), os.fstat(file.fileno()).st_size - _DIGEST_BYTES
    for at in range(len(line), end, _CHUNK_BYTES):
        digest.update(file.read(min(_CHUNK_BYTES, end - at)))
    whole = file.read() == digest.digest()
    file.seek(len(line))
    return whole
