"""Scoring from hidden states, against plain PyTorch and TRL's and verl's chunked heads.

Half of the tokens are masked, and each peer is handed only those that count.
"""

import itertools
import sys
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import torchrl_safe
from races.race import Race, Settings, installed, with_gradients

TOKENS, FEATURES = 1024, 896
VOCABULARIES = (18_992, 151_936)
TRL_CHUNK = 32_768  # what its trainers use


def our_total(hidden: Tensor, weight: Tensor, tokens: Tensor, mask: Tensor) -> Tensor:
    return torchrl_safe.token_log_probs_from_hidden(
        hidden, weight, tokens, mask, compute_dtype=hidden.dtype
    ).sum()


def peer_total(
    log_probs: Callable, hidden: Tensor, weight: Tensor, tokens: Tensor, mask: Tensor
) -> Tensor:
    return log_probs(hidden[mask], weight, tokens[mask]).float().sum()


def plain_log_probs(hidden: Tensor, weight: Tensor, tokens: Tensor) -> Tensor:
    return -torch.nn.functional.cross_entropy(hidden @ weight.T, tokens, reduction="none")


def chunked_log_probs() -> dict[str, Callable]:
    found: dict[str, Callable] = {}
    # The backward pass of TRL's function imports its trainer's helpers.
    if installed("TRL", "trl.trainer.utils"):
        from trl.kernels import ChunkedLogProbFunction

        # No bias, temperature 1, no cap, no scale, and no output but the log-probs.
        found["TRL"] = lambda hidden, weight, tokens: ChunkedLogProbFunction.apply(
            hidden, weight, None, tokens, 1.0, TRL_CHUNK, None, 1.0, ()
        )[0]
    if verl := installed("verl", "verl.utils.experimental.torch_functional"):
        found["verl"] = lambda *inputs: verl.FusedLinearForPPO()(*inputs)[0]
    return found


def plain_kl(
    hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor, mask: Tensor
) -> Tensor:
    log_p = (hidden[mask] @ weight.T).log_softmax(-1)
    log_q = (teacher_hidden[mask] @ teacher_weight.T).log_softmax(-1)
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def divergence_total(divergence: Callable, *inputs: Tensor) -> Tensor:
    return divergence(*inputs).sum()


def head_inputs(tokens: int, vocabulary: int, device: str) -> list[Tensor]:
    """The logits have a variance of 1, and both gradients one scale."""
    return [torch.randn(n, FEATURES, device=device) / FEATURES**0.25 for n in (tokens, vocabulary)]


def head_races(settings: Settings) -> Iterator[Race]:
    if not settings.compile:  # a compiled head cannot skip the masked tokens
        yield from log_prob_races(settings)
        yield divergence_race(settings.device)


def divergence_race(device: str) -> Race:
    tokens, vocabulary = TOKENS // 2, max(VOCABULARIES)
    student = [x.requires_grad_() for x in head_inputs(tokens, vocabulary, device)]
    mask = torch.randperm(tokens, device=device) < tokens // 2
    inputs = *student, *head_inputs(tokens, vocabulary, device), mask
    functions = {"ours": torchrl_safe.token_divergence_from_hidden, "log_softmax": plain_kl}
    entries = {
        name: partial(with_gradients, partial(divergence_total, function, *inputs), *student)
        for name, function in functions.items()
    }
    title = f"KL to a teacher, forward and backward, {tokens}×{FEATURES}×{vocabulary}"
    return Race(title, entries)


def dtypes_for(device: str) -> list[torch.dtype]:
    if device == "cpu" and torch.backends.cpu.get_cpu_capability() != "AVX512":
        print("bfloat16 is left out: without AVX-512, one call takes minutes", file=sys.stderr)
        return [torch.float32]
    return [torch.float32, torch.bfloat16]


def log_prob_races(settings: Settings) -> Iterator[Race]:
    device, chunked = settings.device, chunked_log_probs()
    peers = {"cross_entropy": plain_log_probs} | chunked
    totals = {"ours": our_total} | {name: partial(peer_total, f) for name, f in peers.items()}
    for vocabulary, dtype in itertools.product(VOCABULARIES, dtypes_for(device)):
        leaves = [x.to(dtype).requires_grad_() for x in head_inputs(TOKENS, vocabulary, device)]
        tokens = torch.randint(vocabulary, (TOKENS,), device=device)
        mask = torch.randperm(TOKENS, device=device) < TOKENS // 2
        entries = {
            name: partial(with_gradients, partial(total, *leaves, tokens, mask), *leaves)
            for name, total in totals.items()
        }
        precision = str(dtype).removeprefix("torch.")
        title = f"head, forward and backward, {TOKENS}×{FEATURES}×{vocabulary}, {precision}"
        tolerance = {"rtol": 0.02, "atol": 0.01} if dtype == torch.bfloat16 else {}
        yield Race(title, entries, **tolerance)
