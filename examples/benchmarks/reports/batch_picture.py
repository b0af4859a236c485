"""The picture of how a batch is read. Each number in it is a return that `GAE` gave."""

from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from tensordict import TensorDict

from torchrl_safe import GAE

STEPS = 8
VALUE = 100  # of every state, so that it can be told from the rewards
TIME = torch.arange(STEPS)


def at(*steps: int) -> torch.Tensor:
    return torch.isin(TIME, torch.tensor(steps, dtype=torch.long)).unsqueeze(-1)


def one_agent(terminated: torch.Tensor, truncated: torch.Tensor, **entries: object) -> TensorDict:
    value = torch.full((STEPS, 1), float(VALUE))
    later = {"reward": torch.ones(STEPS, 1), "value": value}
    later |= {"terminated": terminated, "done": terminated | truncated}
    return TensorDict({"value": value, "next": later, **entries}, STEPS)


def two_agents(reward: tuple[str, ...]) -> TensorDict:
    """The second dies in the third step, which only the masks show."""
    lives, value = torch.tensor([STEPS + 1, 3]), torch.full((STEPS, 2, 1), float(VALUE))
    now, later = (
        TensorDict(mask=time[:, None] < lives, value=value, batch_size=(STEPS, 2))
        for time in (TIME, TIME + 1)
    )
    batch = TensorDict({"agents": now, "next": {"agents": later, "done": at(STEPS - 1)}}, STEPS)
    return batch.set(("next", *reward), torch.ones(value.shape if reward[:-1] else (STEPS, 1)))


def returns(batch: TensorDict) -> list[list[int]]:
    """For each agent and step: the rewards to come, plus `VALUE` if their sum bootstraps."""
    gae = GAE(gamma=1.0, lmbda=1.0, value_network=None)
    gae.set_keys(value=("agents", "value") if "agents" in batch else "value")
    if ("next", "agents", "reward") in batch:
        gae.set_keys(reward=("agents", "reward"))
    return gae(batch)["value_target"].reshape(STEPS, -1).T.round().int().tolist()


def draw_row(axes: Axes, y: float, targets: list[int], notes: dict[int, str]) -> None:
    for step, target in enumerate(targets):
        bootstraps, rewards = divmod(target, VALUE)
        colour = "#cfe5f7" if bootstraps else "#fde3c0" if rewards else "#e4e4e4"
        label = f"{rewards} + V" if bootstraps else str(rewards or "masked")
        axes.add_patch(Rectangle((step, y), 1, 1, facecolor=colour, edgecolor="white", lw=2))
        ink = "black" if rewards else "#666666"
        axes.text(step + 0.5, y + 0.52, label, ha="center", va="center", color=ink)
        if rewards == 1:
            axes.plot([step + 1] * 2, [y + 0.06, y + 0.94], color="black", lw=3)
    for step, note in notes.items():
        axes.text(step + 0.5, y + 1.3, note, ha="center", va="center", size=8.5, style="italic")


def draw(path: Path) -> None:
    joined = {"collector": {"traj_ids": (TIME > 2).long()}, "is_init": at(6)}
    cases = {
        "Episodes,\nand then padding": (
            one_agent(at(1), at(4), collector={"mask": TIME < 6}),
            {1: "terminated", 4: "truncated", 5: "before padding"},
        ),
        "Pieces that\nwere joined": (
            one_agent(at(), at(), **joined),
            {3: "new traj_ids", 6: "is_init", 7: "the batch ends"},
        ),
        "Two agents,\na reward each": (
            two_agents(("agents", "reward")),
            {2: "leaves the mask", 7: "terminated"},
        ),
        "Two agents,\none reward": (
            two_agents(("reward",)),
            {2: "leaves the mask", 7: "terminated"},
        ),
    }
    figure = Figure(figsize=(9, 4), layout="constrained")
    axes, y = figure.subplots(), 0.0
    for name, (batch, notes) in cases.items():
        rows = returns(batch)
        axes.text(-0.15, y + len(rows) / 2, name, ha="right", va="center")
        for agent, targets in enumerate(rows, 1):
            draw_row(axes, y + agent - 1, targets, notes if agent == len(rows) else {})
        y += len(rows) + 0.85
    axes.set(xlim=(-0.05, STEPS + 0.1), ylim=(y - 0.2, -0.1))
    axes.set_axis_off()
    figure.savefig(path, dpi=110)
