"""Compiled code on disk, so that a later process skips the compiler.

An entry is the SHA-256 of its name and payload, then the payload. The cache is only ever a
shortcut: whatever is damaged, foreign or unwritable counts as absent.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

import platformdirs

_FORMAT = "stook-code-1"
_DIGEST_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    chosen = os.environ.get("STOOK_CACHE_DIR") or platformdirs.user_cache_dir("stook")
    return Path(chosen).expanduser() / _FORMAT


def entry_name(*ingredients: str) -> str:
    """A name for the code that `ingredients`, and nothing else, determine."""
    return hashlib.sha256("\0".join(ingredients).encode()).hexdigest()


def load(name: str) -> bytes | None:
    try:
        # Without O_NONBLOCK, a pipe left under this name would hang the open.
        with os.fdopen(os.open(directory() / name, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode) or _exposure(status):
                return None
            content = file.read()
    except (OSError, RuntimeError):  # RuntimeError: no home directory
        return None
    digest, payload = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    return payload if digest == _digest(name, payload) else None


def store(name: str, payload: bytes) -> None:
    with (
        contextlib.suppress(OSError, RuntimeError),
        _draft(_digest(name, payload) + payload) as new,
    ):
        new.replace(new.with_name(name))


def describe() -> str:
    """The folder, or why nothing can be stored in it."""
    try:
        with _draft(b"probe") as draft:
            return str(draft.parent)
    except OSError as error:
        return f"off: cannot use {directory()}: {error.strerror}"
    except RuntimeError:
        return "off: there is no home folder; set STOOK_CACHE_DIR"


@contextlib.contextmanager
def _draft(content: bytes) -> Iterator[Path]:
    """A private file in the folder, until the block ends."""
    folder = directory()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if exposure := _exposure(folder.stat()):
        raise PermissionError(errno.EPERM, exposure)
    draft = folder / f"{os.urandom(8).hex()}.part"
    try:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(content)
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def _digest(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(name.encode() + payload).digest()


def _exposure(status: os.stat_result) -> str | None:
    """Entries are executed, so nobody else may have been able to write them."""
    if status.st_uid != os.geteuid():
        return "it belongs to another user; set STOOK_CACHE_DIR to a folder of your own"
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return "it is writable by its group or by others; run chmod go-w on it"
    return None
