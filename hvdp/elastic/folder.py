"""Commits as files, so that a job that was killed as a whole can resume.

A file is one line with the format's version, a pickle, and the SHA-256 of both. It gets its name
only once it is whole and on disk. Frozen weights lie in further files of that form, which commits
share. A commit's first line ends with their names, and its pickle refers into them.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import pickle
import re
import stat
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import cloudpickle

from hvdp.log import notice

VERSION = 2
_HEADER = re.compile(rb"hvdp elastic commit, format (\d+)((?: [\w.-]+)*)\n")
_NAME = re.compile(r"commit-([0-9]+)\.hvdp")
_FROZEN = re.compile(r"frozen-([0-9]+)-[0-9a-f]+\.hvdp")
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


class _DamageError(Exception):
    """Its argument is the file that is torn, truncated or gone."""


def is_commit(path: Path) -> bool:
    return bool(_NAME.fullmatch(path.name))


def flush_names(folder: Path) -> None:
    with contextlib.suppress(OSError):  # not every file system can
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class CommitFolder:
    def __init__(
        self,
        path: str | os.PathLike[str],
        keep: int = 2,
        trusted: bool = False,
        reducers: Reducers | None = None,
        writes: bool = True,
    ) -> None:
        self.path = Path(path).expanduser().absolute()
        self._keep, self._trusted, self._writes = keep, trusted, writes
        self._frozen: dict[int, tuple[object, tuple[str, int]]] = {}
        """By their ids, the objects that lie in files of frozen weights, and where."""

        class Pickler(cloudpickle.Pickler):
            dispatch_table = cloudpickle.Pickler.dispatch_table.new_child(reducers)

        self._pickler = Pickler
        try:
            if writes:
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

    def write(self, number: int, content: Any, frozen: Sequence[object] = ()) -> None:
        """A rank 0 that is leaving may write beside its successor. The later commit then wins.

        `frozen` are objects in `content` that later commits are likely to hold too.
        """
        for found, abandoned in self._files(_DRAFT):
            if found <= number:
                abandoned.unlink(missing_ok=True)
        try:
            places = self._freeze(number, frozen)
            self._dump(number, f"commit-{number:09}.hvdp", content, places)
        except FileNotFoundError:
            if not (self.has(number, _DRAFT) or self.has(number)):
                raise
            return
        for _, old in [each for each in self._files() if each[0] <= number][self._keep :]:
            old.unlink(missing_ok=True)
        used: set[bytes] = set()
        for _, path in self._files():
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                used.update(file.readline(_CHUNK_BYTES).split())
        for found, path in self._files(_FROZEN):
            if found <= number and path.name.encode() not in used:
                path.unlink(missing_ok=True)

    def _freeze(self, number: int, frozen: Sequence[object]) -> dict[int, tuple[str, int]]:
        """Write those that are in no file yet. Returns each one's file and index, by its id."""
        files = {path.name for _, path in self._files(_FROZEN)}
        wanted = {id(each): each for each in frozen}
        known = {k: v for k, v in self._frozen.items() if k in wanted and v[1][0] in files}
        if new := [each for key, each in wanted.items() if key not in known]:
            self._dump(number, name := f"frozen-{number:09}-{os.urandom(4).hex()}.hvdp", new, {})
            known |= {id(each): (each, (name, at)) for at, each in enumerate(new)}
        self._frozen = known
        return {key: place for key, (_, place) in known.items()}

    def _dump(
        self, number: int, name: str, content: Any, places: Mapping[int, tuple[str, int]]
    ) -> None:
        class Referring(self._pickler):  # type: ignore[name-defined]
            def persistent_id(self, value: object) -> tuple[str, int] | None:
                return places.get(id(value))

        needs = "".join(sorted({f" {file}" for file, _ in places.values()}))
        descriptor, draft = tempfile.mkstemp(prefix=f".draft-commit-{number}.", dir=self.path)
        try:
            with open(descriptor, "wb") as file:
                hashing = _Hashing(file)
                hashing.write(f"hvdp elastic commit, format {VERSION}{needs}\n".encode())
                (Referring if places else self._pickler)(hashing, 5).dump(content)
                file.write(hashing.digest.digest())
                file.flush()
                os.fsync(descriptor)
            os.replace(draft, self.path / name)
        finally:
            Path(draft).unlink(missing_ok=True)
        flush_names(self.path)

    def read(self, only: str = "") -> tuple[int, Any] | None:
        """The number and content of the newest whole commit, or None if there never was one."""
        damaged: dict[Path, Path] = {}
        for number, path in self._files():
            if only and path.name != only:
                continue
            try:
                content = self._load(path)
            except _DamageError as error:
                damaged[path] = error.args[0]
                continue
            for commit, bad in damaged.items():
                notice(f"{bad} is torn or truncated, so the job falls back to {path.name}.")
                # Under its old name, it would later count as one of the commits to keep.
                with contextlib.suppress(OSError):
                    if self._writes:
                        commit.rename(commit.with_suffix(".damaged"))
            return number, content
        if damaged:
            raise ValueError(
                f"{only or 'Every commit'} in {self.path} is torn or truncated: "
                f"{', '.join(sorted({bad.name for bad in damaged.values()}))}. Put back a whole "
                "copy, or remove the commits to train from the start."
            )
        return None

    def _load(self, path: Path) -> Any:
        if not path.exists():
            raise _DamageError(path)
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            is_foreign = status.st_uid != os.geteuid() or status.st_mode & stat.S_IWOTH
            if is_foreign and not self._trusted:
                raise ValueError(
                    f"{path} belongs to another user or can be changed by anyone, and loading a "
                    "commit can run code. If you know who wrote it, make a copy of your own, or "
                    "pass trusted=True to commit_to()."
                )
            frozen = {name: self._load(self.path / name) for name in _checked(path, file)}
            for name, objects in frozen.items():
                self._frozen |= {id(each): (each, (name, at)) for at, each in enumerate(objects)}

            class Unpickler(pickle.Unpickler):
                def persistent_load(self, place: tuple[str, int]) -> object:
                    return frozen[place[0]][place[1]]

            return Unpickler(file).load()


def _checked(path: Path, file: IO[bytes]) -> list[str]:
    """The files that this one refers into. Leaves `file` at the start of the pickle."""
    line = file.readline(_CHUNK_BYTES)
    if (header := _HEADER.fullmatch(line)) is None:
        raise _DamageError(path)
    if int(header[1]) > VERSION:
        raise ValueError(
            f"{path} has format {int(header[1])}, but this hvdp reads formats up to {VERSION}. "
            "Upgrade hvdp, or choose another folder."
        )
    digest, end = hashlib.sha256(line), os.fstat(file.fileno()).st_size - _DIGEST_BYTES
    for at in range(len(line), end, _CHUNK_BYTES):
        digest.update(file.read(min(_CHUNK_BYTES, end - at)))
    if file.read() != digest.digest():
        raise _DamageError(path)
    file.seek(len(line))
    return header[2].decode().split()
