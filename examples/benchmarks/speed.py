"""Time torchrl_safe against its peers, side by side, after checking that they agree.

Exits with 1 if a target is missed.
"""

import copy
import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
import tyro
from torchrl import modules

import torchrl_safe
from machine import default_device, hardware
from timing import Work, interleave, operations, peak_bytes, ratio
from workloads import ACTIONS, build_loss, mlp, random_mask, record_batch, total

Section = Literal["distribution", "loss", "tokens", "memory"]
VOCABULARY, TOKENS = 151_936, 512


@dataclass
class Settings:
    sections: tuple[Section, ...] = ("distribution", "loss", "tokens", "memory")
    device: str = default_device()
    compile: bool = False
    """Compile ours with fullgraph=True, and each peer as far as it goes. Targets do not apply."""
    profile: bool = False
    """Count each entry's tensor operations instead of timing it."""
    rounds: int = 21
    threads: int = torch.get_num_threads()


@dataclass
class Race:
    """Functions that return the same tensors, "ours" among them, and the ratio to reach."""

    title: str
    entries: dict[str, Work]
    targets: dict[str, float]
    limits: dict[str, Work] = field(default_factory=dict)
    """Less work than ours must do, by name."""
    is_random: bool = False
    """Then the entries cannot be compared, and the caller has checked them another way."""
    max_rounds: int = 1000


def maybe_compile(function: Any, settings: Settings, name: str) -> Any:
    if not settings.compile:
        return function
    return torch.compile(function, fullgraph=name == "ours", dynamic=False)


def with_gradients(function: Callable, *leaves: torch.Tensor) -> tuple[torch.Tensor, ...]:
    value = function()
    return value.detach(), *torch.autograd.grad(value, leaves)


def act(distribution: type, logits: torch.Tensor, mask: torch.Tensor) -> tuple[Any, ...]:
    dist = distribution(logits=logits, mask=mask)
    dist_action = dist.sample()
    return dist_action, dist.log_prob(dist_action)


def learn(distribution: type, logits: torch.Tensor, mask: torch.Tensor, action: Any) -> Any:
    dist = distribution(logits=logits, mask=mask)
    return (dist.log_prob(action) + dist.entropy()).mean()


def learn_unguarded(logits: torch.Tensor, mask: torch.Tensor, action: Any) -> torch.Tensor:
    """No class and no checks. Wrong for an empty row, an illegal action or a logit of -inf."""
    return score_total(plain_scores, torch.where(mask, logits, -1e9), action)


def distribution_races(settings: Settings) -> Iterator[Race]:
    classes = {"ours": torchrl_safe.MaskedCategorical, "TorchRL": modules.MaskedCategorical}
    for shape, target in (((1, 16), 2), ((256, 16), 2), ((4096, 64), 3), ((512, 4672), 3)):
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
        yield Race(f"build, sample, log-prob, {size}", acting, {"TorchRL": target}, is_random=True)
        bare = partial(with_gradients, partial(learn_unguarded, leaf, mask, action), leaf)
        # On a large batch the formula's `where` and `exp` are slower than our guards.
        limits = {"the unguarded formula": bare} if shape[-1] == ACTIONS else {}
        title = f"build, log-prob, entropy, backward, {size}"
        yield Race(title, learning, {"TorchRL": target}, limits)


def networks_alone(name: str, width: int, batch: Any) -> Work:
    """The passes through plain networks that the loss cannot do without."""
    is_sac = name == "DiscreteSACLoss"
    sizes = (ACTIONS,) * 3 if is_sac else (ACTIONS, 1)
    nets = torch.nn.ModuleList(mlp(size, width) for size in sizes).to(batch["action"].device)
    now, later = batch["observation"], batch["next", "observation"]
    targets = [nets[0], *copy.deepcopy(nets[1:])] if is_sac else []
    parameters = list(nets.parameters())

    def work() -> Any:
        with torch.no_grad():
            for net in targets:
                net(later)
        return with_gradients(lambda: sum(net(now).sum() for net in nets), *parameters)

    return work


def loss_step(loss: Any, batch: Any) -> torch.Tensor:
    return total(loss(batch))


def loss_races(settings: Settings) -> Iterator[Race]:
    for width, target in ((64, 1.5), (256, 1.25)):
        for name in ("DiscreteSACLoss", "ClipPPOLoss"):
            # TorchRL's SAC is NaN on a masked batch without a finite neg_inf.
            options = {"neg_inf": -1e9} if name == "DiscreteSACLoss" else {}
            if settings.compile and name == "ClipPPOLoss":
                options = {"use_cross_entropy": False}  # its default fails to compile
            losses = {
                "ours": build_loss(name, torchrl_safe, width),
                "TorchRL": build_loss(name, None, width, **options),
            }
            batch = record_batch(losses["ours"].actor_network, (256,)).to(settings.device)
            entries = {}
            for who, loss in losses.items():
                parameters = [p for p in loss.to(settings.device).parameters() if p.requires_grad]
                forward = partial(maybe_compile(loss_step, settings, who), loss, batch)
                entries[who] = partial(with_gradients, forward, *parameters)
            title = f"{name}, forward and backward, layers of {width}"
            limits = {"the networks alone": networks_alone(name, width, batch)}
            yield Race(title, entries, {"TorchRL": target}, limits)


def plain_scores(logits: torch.Tensor, tokens: torch.Tensor) -> tuple[Any, Any]:
    log_probs = logits.log_softmax(-1)
    picked = log_probs.gather(-1, tokens.unsqueeze(-1)).squeeze(-1)
    return picked, -(log_probs.exp() * log_probs).sum(-1)


def framework_scores() -> dict[str, Callable]:
    """TRL's and verl's own helpers, if their packages are installed."""
    found: dict[str, Callable] = {}
    try:
        from trl.trainer import utils as trl

        found["TRL"] = lambda x, ids: (
            trl.selective_log_softmax(x, ids),
            trl.entropy_from_logits(x),
        )
    except ImportError as error:
        print(f"TRL is left out: {error}", file=sys.stderr)
    try:
        from verl.utils import torch_functional as verl

        found["verl"] = lambda x, ids: (
            verl.logprobs_from_logits(x, ids),
            verl.entropy_from_logits(x),
        )
    except ImportError as error:
        print(f"verl is left out: {error}", file=sys.stderr)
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
    yield Race(title, entries, dict.fromkeys(peers, 1.0) | {"log_softmax": 3.0}, max_rounds=5)


def run_race(race: Race, settings: Settings) -> bool:
    if not race.is_random:
        ours = race.entries["ours"]()
        for name in race.targets:
            torch.testing.assert_close(race.entries[name](), ours, rtol=1e-3, atol=1e-5)
        del ours
    limits = {} if settings.compile else race.limits
    rounds = min(settings.rounds, race.max_rounds)
    times = interleave(race.entries | limits, rounds, settings.device)
    note = ", ".join(f"{ratio(times['ours'], times[name])[1]} {name}" for name in limits)
    milliseconds, is_met = 1e3 * statistics.median(times["ours"]), True
    for name, target in race.targets.items():
        median, text = ratio(times[name], times["ours"])
        is_reached = settings.compile or median >= target
        goal = "" if settings.compile else f"{target:g}×{'' if is_reached else ', missed'}"
        print(f"| {race.title} | {name} | {text} | {goal} | {milliseconds:.3f} ms | {note} |")
        is_met &= is_reached
    return is_met


def run_profile(race: Race) -> None:
    entries = race.entries | race.limits
    counts = ", ".join(f"{name} {operations(work)}" for name, work in entries.items())
    print(f"{race.title}: {counts}")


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


def run_memory(settings: Settings) -> bool:
    """Peak memory and time at one batch size and at ten times that."""
    device, counts, is_met = settings.device, (TOKENS, 10 * TOKENS), True
    print("\n| Forward and backward | Tokens | Peak above the inputs | Of the logits | Time |")
    print("|---|---|---|---|---|")
    for function, growth in (
        (torchrl_safe.token_log_probs, 10.1),
        (torchrl_safe.token_log_probs_from_hidden, 2),
    ):
        works = {str(count): token_work(function, count, device) for count in counts}
        peaks = [peak_bytes(work, device) for work in works.values()]
        short, long = interleave(works, 7, device).values()
        times = (f"{statistics.median(short):.2f} s", f"{ratio(long, short)[1]} that")
        for count, peak, time in zip(counts, peaks, times, strict=True):
            share = peak / (4 * count * VOCABULARY)
            print(
                f"| `{function.__name__}` | {count} | {peak / 2**20:.0f} MiB "
                f"| {share:.3f}× | {time} |"
            )
            is_met &= share <= 1.1
        is_met &= peaks[1] <= growth * peaks[0]
    return is_met


def main(settings: Settings) -> int:
    torch.set_num_threads(settings.threads)
    torch.manual_seed(0)
    torch._dynamo.config.recompile_limit = 64
    print(f"{hardware(settings.device)}, {settings.threads} threads\n")
    sources = {"distribution": distribution_races, "loss": loss_races, "tokens": token_races}
    races = (
        race for name in settings.sections if name in sources for race in sources[name](settings)
    )
    if settings.profile:
        for race in races:
            run_profile(race)
        return 0
    print("| Work | Against | Speed-up (quartiles) | Target | Ours | Ours takes |")
    print("|---|---|---|---|---|---|")
    met = [run_race(race, settings) for race in races]
    if "memory" in settings.sections and not settings.compile:
        met.append(run_memory(settings))
    if not settings.compile:
        print(f"\nverdict: {'every target met' if all(met) else 'a target was missed'}")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main(tyro.cli(Settings, description=__doc__)))
