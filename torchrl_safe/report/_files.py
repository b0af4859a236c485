"""Keeps a run's files whole through a kill, a full disk, a bad copy or a second process."""

from __future__ import annotations

import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from filelock import BaseFileLock, FileLock, Timeout


class ResultError(ValueError):
    """A run's files cannot be used. The message names them, and says what to do."""


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` once all of it is on the disk."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def check_archive(path: Path) -> None:
    """Refuse a file of `torch.save` whose checksums fail, which `torch.load` never looks at."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                # Torch leaves a tensor unread, without a word, if its entry is marked as a folder.
                is_whole = not any(entry.external_attr & 0x10 for entry in archive.infolist())
                is_whole = is_whole and archive.testzip() is None
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError):
            is_whole = False
    if not is_whole:
        raise ResultError(f"{path} is damaged, or is not a checkpoint. Use an earlier one.")


def lock_run(folder: Path, name: str = ".lock") -> BaseFileLock:
    """Keep other processes out of a run until `release()`, or until this one ends or is killed."""
    lock = FileLock(folder.resolve() / name, is_singleton=True)
    try:
        if not lock.is_locked:
            lock.acquire(blocking=False)
    except Timeout:
        raise ResultError(
            f"Another process is still running this run in {folder}. Wait for it, or stop it."
        ) from None
    return lock
