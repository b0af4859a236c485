"""`GRPOLoss` against TorchRL's, from the same logits on."""

from collections.abc import Iterator
from functools import partial

import torch
from tensordict import TensorDict
from torchrl.modules.distributions import LLMMaskedCategorical
from torchrl.objectives import llm

import torchrl_safe
from races.race import Race, Settings, maybe_compile, with_gradients
from races.timing import Work, peak_bytes
from races.tokens import TOKENS, VOCABULARY


class StoredLogits(torch.nn.Module):
    """An actor whose own work is done already."""

    def get_dist(self, data: TensorDict, **_: str) -> LLMMaskedCategorical:
        return LLMMaskedCategorical(data["logits"], data["mask"])


def total(loss: torch.nn.Module, data: TensorDict) -> torch.Tensor:
    out = loss(data)
    return out.loss_objective + out.loss_entropy


def grpo_steps(settings: Settings) -> dict[str, Work]:
    """Forward and backward with the default options. A quarter of each row is its prompt."""
    shape = 4, TOKENS // 4
    with torch.device(settings.device):
        logits = torch.randn(*shape, VOCABULARY, requires_grad=True)
        tokens = torch.randint(VOCABULARY, shape)
        old = torchrl_safe.token_log_probs(logits.detach(), tokens) + 0.1 * torch.randn(shape)
        data = TensorDict({("tokens", "full"): tokens, ("log_probs", "full"): old}, shape[:1])
        data["logits"], data["advantage"] = logits, torch.randn(shape[0], 1, 1)
        data["mask"] = torch.arange(shape[1]).expand(shape) >= shape[1] // 4
        losses = {"ours": torchrl_safe.GRPOLoss(StoredLogits())}
        losses["TorchRL"] = llm.GRPOLoss(StoredLogits())
    steps = {name: partial(maybe_compile(total, settings, name), losses[name]) for name in losses}
    return {name: partial(with_gradients, partial(f, data), logits) for name, f in steps.items()}


def grpo_races(settings: Settings) -> Iterator[Race]:
    title = f"GRPOLoss, forward and backward, {TOKENS}×{VOCABULARY}"
    yield Race(title, grpo_steps(settings), atol=1e-8)


def run_grpo_memory(settings: Settings) -> None:
    ours, theirs = (peak_bytes(step, settings.device) for step in grpo_steps(settings).values())
    print(
        f"\nGRPOLoss, {TOKENS} tokens, peaks {ours / 2**20:.0f} MiB above its inputs, TorchRL's "
        f"{theirs / 2**20:.0f} MiB: {ours / theirs:.0%}"
    )
