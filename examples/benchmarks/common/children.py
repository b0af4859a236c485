"""Programs that a benchmark starts, and that end when it does."""

import asyncio
import signal
import sys
from collections.abc import Awaitable, Callable, Iterable, Sequence
from pathlib import Path
from subprocess import PIPE, CompletedProcess
from typing import Any, NoReturn

import tyro


async def run(command: Sequence[str], cwd: Path) -> CompletedProcess[str]:
    """Like `subprocess.run`, with the output captured. Cancelling it ends the program."""
    child = await asyncio.create_subprocess_exec(*command, cwd=cwd, stdout=PIPE, stderr=PIPE)
    try:
        output = await child.communicate()
    finally:
        if child.returncode is None:
            child.terminate()
            await child.wait()
    stdout, stderr = (stream.decode(errors="replace") for stream in output)
    return CompletedProcess(command, child.returncode, stdout, stderr)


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
