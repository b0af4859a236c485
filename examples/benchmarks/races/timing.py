"""Interleaved timing, operation counts and peak memory."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

Work = Callable[[], Any]
SECONDS_FOR_A_RACE, FEWEST_ROUNDS = 8, 3


def _seconds(work: Work, repeats: int, device: str) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    if device.startswith("cuda"):
        torch.cuda.synchronize(device)
    return (time.perf_counter() - start) / repeats


def interleave(works: dict[str, Work], rounds: int, device: str) -> dict[str, list[float]]:
    """Seconds a call in each round. Every round runs every entry, so all share the same noise."""
    repeats = {}
    for name, work in works.items():
        work()
        repeats[name] = max(1, int(0.03 / _seconds(work, 1, device)))
    times: dict[str, list[float]] = {name: [] for name in works}
    deadline = time.perf_counter() + SECONDS_FOR_A_RACE
    for index in range(rounds):
        if index >= FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        for name in list(works)[:: -1 if index % 2 else 1]:
            times[name].append(_seconds(works[name], repeats[name], device))
    return times


def ratio(slow: list[float], fast: list[float]) -> str:
    """The median ratio over the rounds, with its quartiles."""
    low, median, high = statistics.quantiles([a / b for a, b in zip(slow, fast, strict=True)])
    return f"{median:.2f}× ({low:.2f} to {high:.2f})"


def operations(work: Work) -> int:
    """How many tensor operations `work` calls, forward and backward, not counting nested ones."""
    work()
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        work()
    calls = [event for event in trace.events() if event.name.startswith("aten::")]
    return sum(not (e.cpu_parent and e.cpu_parent.name.startswith("aten::")) for e in calls)


def peak_bytes(work: Work, device: str) -> int:
    """The most tensor memory that `work` holds at once, above what was there before."""
    if device.startswith("cuda"):
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        work()
    events = [e for e in trace.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda e: e.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak
