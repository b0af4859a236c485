"""How the token functions' memory and time grow with the number of tokens."""

import statistics
from collections.abc import Callable
from functools import partial

import torch

import torchrl_safe
from races.head import divergence_total
from races.race import Settings, with_gradients
from races.timing import Work, interleave, peak_bytes, ratio
from races.tokens import TOKENS, VOCABULARY, score_total


def token_work(function: Callable, count: int, device: str) -> Work:
    if function is torchrl_safe.token_log_probs:
        leaves = [torch.randn(count, VOCABULARY, device=device)]
    else:
        leaves = [torch.randn(rows, 64, device=device) for rows in (count, VOCABULARY)]
        leaves[1] /= 8
    leaves = [leaf.requires_grad_() for leaf in leaves]
    tokens = torch.randint(VOCABULARY, (count,), device=device)
    forward = partial(score_total, partial(function, with_entropy=True), *leaves, tokens)
    return partial(with_gradients, forward, *leaves)


def divergence_work(count: int, device: str) -> Work:
    inputs = [torch.randn(rows, 64, device=device) / 64**0.25 for rows in (count, VOCABULARY) * 2]
    student = [x.requires_grad_() for x in inputs[:2]]
    forward = partial(divergence_total, torchrl_safe.token_divergence_from_hidden, *inputs)
    return partial(with_gradients, forward, *student)


def print_row(name: str, count: int, peak: int, time: str) -> None:
    share = peak / (4 * count * VOCABULARY)
    print(f"| `{name}` | {count} | {peak / 2**20:.0f} MiB | {share:.3f}× | {time} |")


def run_memory(settings: Settings) -> None:
    """Peak memory and time at one batch size and at ten times that."""
    device, counts = settings.device, (TOKENS, 10 * TOKENS)
    print("\n| Forward and backward | Tokens | Peak above the inputs | Of the logits | Time |")
    print("|---|---|---|---|---|")
    for function in (torchrl_safe.token_log_probs, torchrl_safe.token_log_probs_from_hidden):
        works = {str(count): token_work(function, count, device) for count in counts}
        peaks = [peak_bytes(work, device) for work in works.values()]
        short, long = interleave(works, 3, device).values()
        times = (f"{statistics.median(short):.2f} s", f"{ratio(long, short)} that")
        for count, peak, time in zip(counts, peaks, times, strict=True):
            print_row(function.__name__, count, peak, time)
    for count in counts:  # the head section times it
        peak = peak_bytes(divergence_work(count, device), device)
        print_row("token_divergence_from_hidden", count, peak, "")
