"""`token_log_probs` against plain PyTorch, TRL and verl."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import torchrl_safe
from races.race import Race, Settings, installed, maybe_compile, with_gradients

VOCABULARY, TOKENS = 151_936, 512


def plain_scores(logits: torch.Tensor, tokens: torch.Tensor) -> tuple[Any, Any]:
    log_probs = logits.log_softmax(-1)
    picked = log_probs.gather(-1, tokens.unsqueeze(-1)).squeeze(-1)
    return picked, -(log_probs.exp() * log_probs).sum(-1)


def framework_scores() -> dict[str, Callable]:
    """TRL's and verl's own helpers."""
    found: dict[str, Callable] = {}
    if trl := installed("TRL", "trl.trainer.utils"):
        found["TRL"] = lambda x, ids: (
            trl.selective_log_softmax(x, ids),
            trl.entropy_from_logits(x),
        )
    if verl := installed("verl", "verl.utils.torch_functional"):
        found["verl"] = lambda x, ids: (
            verl.logprobs_from_logits(x, ids),
            verl.entropy_from_logits(x),
        )
    return found


def score_total(scores: Callable, *inputs: torch.Tensor) -> torch.Tensor:
    log_probs, entropy = scores(*inputs)
    return (log_probs + entropy).mean()


def token_races(settings: Settings) -> Iterator[Race]:
    logits = torch.randn(4, TOKENS // 4, VOCABULARY, device=settings.device, requires_grad=True)
    tokens = torch.randint(VOCABULARY, logits.shape[:-1], device=settings.device)
    peers = {"log_softmax": plain_scores} | framework_scores()
    scorers = {"ours": partial(torchrl_safe.token_log_probs, with_entropy=True)} | peers
    entries = {
        name: partial(
            with_gradients,
            partial(maybe_compile(score_total, settings, name), scores, logits, tokens),
            logits,
        )
        for name, scores in scorers.items()
    }
    title = f"token log-probs and entropy, forward and backward, {TOKENS}×{VOCABULARY}"
    yield Race(title, entries)
