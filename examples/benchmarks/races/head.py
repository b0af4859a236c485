"""`token_log_probs_from_hidden` against plain PyTorch, and TRL's and verl's chunked heads.

Half of the tokens are masked, and each peer is handed only those that count.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import torchrl_safe
from races.race import Race, Settings, installed, with_gradients

TOKENS, FEATURES = 1024, 896
ROUNDS_BY_VOCABULARY = {18_992: 7, 151_936: 3}
DTYPES = (torch.float32, torch.bfloat16)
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


def head_races(settings: Settings) -> Iterator[Race]:
    if settings.compile:
        return  # a compiled head cannot skip the masked tokens
    device, chunked = settings.device, chunked_log_probs()
    peers = {"cross_entropy": plain_log_probs} | chunked
    totals = {"ours": our_total} | {name: partial(peer_total, f) for name, f in peers.items()}
    for (vocabulary, rounds), dtype in itertools.product(ROUNDS_BY_VOCABULARY.items(), DTYPES):
        # The logits then have a variance of 1, and both gradients one scale.
        leaves = [
            (torch.randn(rows, FEATURES, device=device) / FEATURES**0.25).to(dtype).requires_grad_()
            for rows in (TOKENS, vocabulary)
        ]
        tokens = torch.randint(vocabulary, (TOKENS,), device=device)
        mask = torch.randperm(TOKENS, device=device) < TOKENS // 2
        entries = {
            name: partial(with_gradients, partial(total, *leaves, tokens, mask), *leaves)
            for name, total in totals.items()
        }
        precision = str(dtype).removeprefix("torch.")
        title = f"head, forward and backward, {TOKENS}×{FEATURES}×{vocabulary}, {precision}"
        tolerance = {"rtol": 0.02, "atol": 0.01} if dtype == torch.bfloat16 else {}
        yield Race(title, entries, max_rounds=rounds, **tolerance)
