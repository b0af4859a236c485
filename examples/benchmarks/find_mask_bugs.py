"""Measure check_masks on published games: false alarms, bugs found, memory and time."""

import logging
import re
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import torch
from tensordict import TensorDict, TensorDictBase

from common.children import run_script
from common.machine import hardware
from mask_bugs.batches import LAYOUTS, Game
from mask_bugs.bugs import BUGS, Bug
from mask_bugs.games import COOPERATIVE, HALVES, IN_TURNS, rollout
from races.timing import peak_bytes
from torchrl_safe import own_turns
from torchrl_safe.testing import check_masks

Section = Literal["built on", "held out", "size"]


@dataclass
class Settings:
    sections: tuple[Section, ...] = ("built on", "held out", "size")
    cache: Path = Path.home() / ".cache" / "torchrl_safe" / "rollouts"
    """Where the rollouts are kept for the next run."""


def sound_batches(game: Game) -> Iterator[tuple[str, TensorDictBase, list]]:
    """Each layout without a loss and with each group's, and each group's own turns."""
    for layout, arrange in LAYOUTS.items():
        for steps in (game.steps, game.steps[:1, :60]):
            torch.manual_seed(0)
            batch, name = arrange(steps), f"{layout} from {steps.numel()} steps"
            yield name, batch, [None]
            if not game.needs_own_turns:
                yield f"{name}, with a loss", batch, game.losses()
    for group, loss in zip(game.groups, game.losses(), strict=True):
        if turn := game.turn(group):
            batch = own_turns(game.steps, turn, reward_key=game.reward(group))
            yield "own turns", batch, [None]
            yield "own turns, with a loss", batch, [loss]


def planted(game: Game, bug: Bug) -> Iterator[tuple[str, TensorDictBase]]:
    """The layouts in which the bug has changed something."""
    torch.manual_seed(0)
    given = bug.plant(game, steps := game.steps.clone())
    for layout in bug.layouts:
        batches = []
        for each in () if bug.lays_out else (game.steps, steps if given is None else given):
            torch.manual_seed(0)
            batches.append(LAYOUTS[layout](each))
        if given is not None:
            yield layout, batches[1] if batches else given
        elif batches and differ(*batches):
            yield layout, batches[1]


def differ(sound: TensorDictBase, batch: TensorDictBase) -> bool:
    return any(not torch.equal(x, batch[key]) for key, x in sound.items(True, True))


def measure(half: str, cache: Path) -> None:
    tally: Counter[str] = Counter()
    for title, wrappers in HALVES[half].items():
        for wrapper, build in wrappers.items():
            name = f"{title}, {wrapper}"
            game = Game(
                rollout(build, cache / f"{name}.pt"), title in IN_TURNS, title in COOPERATIVE
            )
            for layout, batch, losses in sound_batches(game):
                findings = [x for loss in losses for x in check_masks(batch, loss).findings]
                tally.update(sound=1, alarms=bool(findings))
                if findings:
                    print(f"False alarm: {name}, {layout}: {findings[0]}")
            usual = [None] if game.needs_own_turns else game.losses()
            for kind, bug in BUGS.items():
                losses, missed = bug.losses(game) if bug.losses else usual, []
                for layout, batch in planted(game, bug):
                    findings = [x for loss in losses for x in check_masks(batch, loss).findings]
                    found = [x for x in findings if re.search(bug.entry, str(x.key))]
                    is_named = any(re.search(bug.cause, x.message) for x in found)
                    order = "shuffled" if layout == "shuffled" else "in order"
                    tally.update({order: 1, f"found {order}": bool(found), "named": is_named})
                    missed += [] if is_named else [layout + " (another cause)" * bool(found)]
                if missed:
                    print(f"Missed: {name}, {kind}: {', '.join(missed)}", flush=True)
    bugs, found = (tally[f"{x}in order"] + tally[f"{x}shuffled"] for x in ("", "found "))
    print(f"\n{half}: {tally['alarms']} false alarms in {tally['sound']} sound batches")
    print(f"  found {found} of {bugs} bugs ({found / bugs:.1%}), {tally['named']} with their cause")
    for order in ("in order", "shuffled"):
        print(f"  {order}: {tally[f'found {order}']} of {tally[order]}")


def walk(steps: int, pictures: bool) -> TensorDictBase:
    """A random walk through 500 states, each with a mask, and a number or a picture."""
    states, legal = torch.randint(500, (steps + 1,)), torch.rand(500, 6) < 0.5
    seen = (
        torch.randint(256, (500, 3, 84, 84), dtype=torch.uint8) if pictures else torch.arange(500)
    )
    done = torch.rand(steps, 1) < 0.02
    now, later = (
        {"observation": seen[x], "action_mask": legal[x]} for x in (states[:-1], states[1:])
    )
    later |= {"reward": torch.rand(steps, 1), "done": done, "terminated": done.clone()}
    action = (torch.rand(steps, 6) + now["action_mask"]).argmax(-1)
    return TensorDict(now | {"action": action, "next": later}, steps)


def measure_size() -> None:
    print(f"\n| Batch | Its size | Peak above it | CPU time, on {hardware('cpu')} |")
    print("|---|---|---|---|")
    for steps, unit in ((250_000, "steps"), (10**6, "steps"), (2500, "images"), (10**4, "images")):
        work = partial(check_masks, batch := walk(steps, unit == "images"))
        peak, start = peak_bytes(work, "cpu"), time.process_time()
        assert not work().findings
        sizes = f"{batch.bytes() / 1e6:.0f} MB | {peak / 1e6:.0f} MB"
        print(f"| {steps:,} {unit} | {sizes} | {time.process_time() - start:.2f} s |")


def main(settings: Settings) -> int:
    warnings.simplefilter("ignore")
    logging.getLogger("torchrl").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    for section in settings.sections:
        torch.manual_seed(0)
        measure_size() if section == "size" else measure(section, settings.cache)
    return 0


if __name__ == "__main__":
    run_script(main, Settings)
