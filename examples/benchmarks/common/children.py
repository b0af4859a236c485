"""Programs that a benchmark starts, and that end when it does."""

import asyncio
import os
import signal
import sys
from asyncio.subprocess import Process
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from subprocess import PIPE, CompletedProcess
from typing import Any, NoReturn

import tyro


@asynccontextmanager
async def _started(command: Sequence[str], **options: Any) -> AsyncIterator[Process]:
    """Leaving early, as on a cancellation, ends the program."""
    child = await asyncio.create_subprocess_exec(*command, stdout=PIPE, **options)
    try:
        yield child
    finally:
        if child.returncode is None:
            child.terminate()
            await child.wait()


async def run(command: Sequence[str], cwd: Path) -> CompletedProcess[str]:
    """Like `subprocess.run`, with the output captured."""
    async with _started(command, cwd=cwd, stderr=PIPE) as child:
        stdout, stderr = (stream.decode(errors="replace") for stream in await child.communicate())
    return CompletedProcess(command, child.returncode, stdout, stderr)


async def run_aloud(command: Sequence[str], cwd: Path) -> CompletedProcess[str]:
    """Pass the output on as it comes, and keep the standard output."""
    # On a pipe, Python would hold its output back. The program's own children inherit this.
    environment, stdout = os.environ | {"PYTHONUNBUFFERED": "1"}, b""
    async with _started(command, cwd=cwd, env=environment) as child:
        while chunk := await child.stdout.read(2**16):
            sys.stdout.buffer.write(chunk)
            sys.stdout.flush()
            stdout += chunk
        return CompletedProcess(command, await child.wait(), stdout.decode(errors="replace"))


def in_parallel(works: Iterable[Callable[[], Awaitable[None]]], jobs: int) -> None:
    """Start the works in order, `jobs` at a time. An error waits for the others to finish."""
    if jobs < 1:
        raise ValueError(f"--jobs must be 1 or more, found {jobs}.")

    async def in_turn(work: Callable[[], Awaitable[None]], slots: asyncio.Semaphore) -> None:
        async with slots:
            await work()

    async def run_all() -> list[BaseException | None]:
        slots = asyncio.Semaphore(jobs)
        return await asyncio.gather(*(in_turn(x, slots) for x in works), return_exceptions=True)

    if errors := [error for error in asyncio.run(run_all()) if error]:
        raise errors[0]


def run_script(main: Callable[[Any], int], settings: type) -> NoReturn:
    """Exit with `main`'s status, or with the message of its `ValueError`."""
    # Left to itself, SIGTERM ends Python at once, and no `finally` runs.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        sys.exit(main(tyro.cli(settings, description=sys.modules["__main__"].__doc__)))
    except ValueError as error:
        sys.exit(str(error))
