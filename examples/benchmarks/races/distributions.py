"""The distributions against TorchRL's and sb3-contrib's."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torchrl import modules

import torchrl_safe
from common.workloads import ACTIONS, random_mask
from races.race import Race, Settings, installed, maybe_compile, with_gradients
from races.tokens import plain_scores, score_total
from torchrl_safe import MaskedCategorical, MaskedMultiCategorical, MaskedSubset

NVEC = [6, 4, 4, 4, 4, 7, 49]


def act(distribution: type, logits: torch.Tensor, mask: torch.Tensor) -> tuple[Any, ...]:
    dist = distribution(logits=logits, mask=mask)
    dist_action = dist.sample()
    return dist_action, dist.log_prob(dist_action)


def learn(distribution: Callable, logits: torch.Tensor, mask: torch.Tensor, action: Any) -> Any:
    dist = distribution(logits=logits, mask=mask)
    return (dist.log_prob(action) + dist.entropy()).mean()


def learn_unguarded(logits: torch.Tensor, mask: torch.Tensor, action: Any) -> torch.Tensor:
    """No class and no checks. Wrong for an empty row, an illegal action or a logit of -inf."""
    return score_total(plain_scores, torch.where(mask, logits, -1e9), action)


def single_head_races(settings: Settings) -> Iterator[Race]:
    classes = {"ours": torchrl_safe.MaskedCategorical, "TorchRL": modules.MaskedCategorical}
    for shape in ((1, 16), (256, 16), (4096, 64), (512, 4672)):
        logits, mask = (
            torch.randn(shape).to(settings.device),
            random_mask(*shape).to(settings.device),
        )
        action, log_prob = act(classes["ours"], logits, mask)
        torch.testing.assert_close(log_prob, classes["TorchRL"](logits, mask=mask).log_prob(action))
        leaf, size = logits.clone().requires_grad_(), "×".join(map(str, shape))
        acting, learning = {}, {}
        for name, cls in classes.items():
            acting[name] = partial(maybe_compile(act, settings, name), cls, logits, mask)
            forward = partial(maybe_compile(learn, settings, name), cls, leaf, mask, action)
            learning[name] = partial(with_gradients, forward, leaf)
        title = f"build, sample, log-prob, {size}"
        yield Race(title, acting, is_random=True)
        bare = partial(with_gradients, partial(learn_unguarded, leaf, mask, action), leaf)
        # On a large batch the formula's `where` and `exp` are slower than our guards.
        limits = {"the unguarded formula": bare} if shape[-1] == ACTIONS else {}
        title = f"build, log-prob, entropy, backward, {size}"
        yield Race(title, learning, limits)


def several_head_races(settings: Settings) -> Iterator[Race]:
    sb3 = installed("sb3-contrib", "sb3_contrib.common.maskable.distributions")
    if sb3 is None:
        return

    def theirs(logits: torch.Tensor, mask: torch.Tensor) -> Any:
        dist = sb3.MaskableMultiCategoricalDistribution(NVEC).proba_distribution(logits)
        dist.apply_masking(mask)
        return dist

    builders = {"ours": partial(MaskedMultiCategorical, nvec=NVEC), "sb3-contrib": theirs}
    mask = torch.cat([random_mask(256, size) for size in NVEC], -1).to(settings.device)
    leaf = torch.randn(mask.shape, device=settings.device, requires_grad=True)
    action = builders["ours"](leaf, mask=mask).sample()
    entries = {}
    for name, build in builders.items():
        forward = partial(maybe_compile(learn, settings, name), build, leaf, mask, action)
        entries[name] = partial(with_gradients, forward, leaf)
    title = f"build, log-prob, entropy, backward, 256 rows of nvec={NVEC}"
    yield Race(title, entries)


def subset_races(settings: Settings) -> Iterator[Race]:
    def at_once(logits: torch.Tensor, mask: torch.Tensor, action: torch.Tensor) -> torch.Tensor:
        return MaskedSubset(logits, k=action.shape[-1], mask=mask).log_prob(action).mean()

    def in_turn(logits: torch.Tensor, mask: torch.Tensor, action: torch.Tensor) -> torch.Tensor:
        log_probs = []
        for pick in action.unbind(-1):
            log_probs.append(MaskedCategorical(logits, mask=mask).log_prob(pick))
            mask = mask.scatter(-1, pick.unsqueeze(-1), False)
        return sum(log_probs).mean()

    mask = random_mask(256, 1000).to(settings.device)
    leaf = torch.randn(mask.shape, device=settings.device, requires_grad=True)
    action, loop, entries = MaskedSubset(leaf, k=16, mask=mask).sample(), "a loop over ours", {}
    for name, score in {"ours": at_once, loop: in_turn}.items():
        forward = partial(maybe_compile(score, settings, name), leaf, mask, action)
        entries[name] = partial(with_gradients, forward, leaf)
    yield Race("build, log-prob, backward, 256 rows of 16 picks from 1000", entries)


def distribution_races(settings: Settings) -> Iterator[Race]:
    yield from single_head_races(settings)
    yield from several_head_races(settings)
    yield from subset_races(settings)
