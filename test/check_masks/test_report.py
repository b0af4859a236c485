"""What `check_masks` reads, what it leaves alone, and how it reports."""

import copy
import functools
import pickle
import random
import re
import runpy
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack, tensorclass
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torchrl_safe as safe
from builders.collected import (
    ALIVE,
    board_game,
    doors,
    dqn,
    foraging,
    padded,
    ppo,
    sample,
    taxi,
    tokens,
    zombies,
)
from builders.networks import mlp, reads, sampler
from support import MASK, NAN, since, stock
from torchrl_safe.testing import MaskReport, check_masks

AGENTS = ("agents",)


def keys(batch, loss=None):
    return [finding.key for finding in check_masks(batch, loss).findings]


def two_episodes():
    """Of three steps and two. The second opens with an illegal action."""
    states = torch.tensor([[1, 2, 3], [5, 6, 0]])
    legal = torch.tensor([True, True, False, False]).repeat(2, 3, 1)
    done = torch.tensor([[0, 0, 1], [0, 1, 0]]).bool()[..., None]
    later = {"observation": states + 1, "action_mask": legal, "done": done}
    entries = {"observation": states, "action_mask": legal, MASK: states > 0, "next": later}
    return TensorDict(entries | {"action": torch.tensor([[0, 1, 0], [3, 1, 3]])}, [2, 3])


def test_the_printed_report(device):
    report = check_masks(two_episodes().to(device), ppo())
    assert str(report).startswith(
        "Mask                   Kind      Keeps  Read by\n"
        "'action_mask'          actions   50.0%  the policy\n"
        "('collector', 'mask')  padding   83.3%  ClipPPOLoss\n\n"
        "Certain: 'action_mask' forbids the stored action at 1 position, at [1, 0]. Probably"
    )
    ((key, is_certain),) = [(x.key, x.is_certain) for x in report.findings]
    assert (key, is_certain) == ("action_mask", True)
    assert "Not judged: unmarked ends, for want of steps in order." in str(report)
    assert pickle.loads(pickle.dumps(report)).findings == report.findings
    assert MaskReport.__module__ == "torchrl_safe.testing"


def test_the_last_line_says_how_little_was_judged():
    assert str(check_masks(taxi(), ppo())).endswith(
        "\n10 of 10 checks could run, with no findings."
    )
    assert str(check_masks(taxi()[:3])).splitlines()[-1] == (
        "3 of 10 checks could run, with no findings. The others need a loss; steps in order; "
        "more episodes; more telling observations; more truncations."
    )


def marks(report):
    axes = report.plot(pytest.importorskip("matplotlib.figure").Figure().subplots()).axes[0]
    found = {x.get_label(): x.get_offsets().tolist() for x in axes.collections}
    return axes.images[0].get_array().tolist(), found


def test_the_picture(device):
    grid, found = marks(check_masks(two_episodes().to(device)))
    assert grid == [[2, 2, 2], [2, 2, 0]]
    assert found == {"episode's end": [[2, 0], [1, 1]], "death": [], "finding": [[0, 1]]}


def test_the_picture_of_a_team():
    grid, found = marks(check_masks(zombies()[:14]))
    alive = zombies()[ALIVE][:14].all(-1)
    assert grid == [(1 + alive).tolist()]
    assert found["death"] == [[alive.sum() - 1, 0]]


def test_a_large_picture_is_cut_around_the_first_finding():
    batch = taxi().clone()
    batch["next", "reward"][700] = NAN
    grid, found = marks(check_masks(batch))
    assert (len(grid[0]), found["finding"]) == (256, [[700, 0]])


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_only_the_picture_needs_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    runpy.run_module("torchrl_safe.testing._masks.report")
    report = check_masks(two_episodes())
    with pytest.raises(ModuleNotFoundError, match="matplotlib"):
        report.plot()


@pytest.mark.parametrize("library", [safe, stock])
def test_nothing_is_changed(library):
    batch, loss = padded(taxi()).rename_key_(MASK, "valid").lock_(), dqn(library)

    def state():
        generators = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2]
        own = [{key: id(x) for key, x in vars(module).items()} for module in loss.modules()]
        return generators, own, list(loss.state_dict())

    before, original = state(), copy.deepcopy(batch)
    assert keys(batch, loss) == ["valid"]
    assert state() == before
    assert (batch == original).all()


def chooser(distribution, **options):
    names = {"logits": "logits", "mask": "action_mask"}
    actor = sampler(reads(mlp(5), "x", "logits"), distribution, names, distribution_kwargs=options)
    return safe.ClipPPOLoss(actor, reads(mlp(1), "x", "state_value"))


MULTI = functools.partial(safe.MaskedMultiCategorical, nvec=[2, 3])
USES = torch.tensor([[True, False], [True, True]])


@pytest.mark.parametrize(
    ("make", "legal", "sound", "illegal"),
    [
        (lambda: None, [1, 0, 1, 0, 0], [2], [1]),
        (lambda: None, [1, 0, 1, 0, 0], [0, 0, 1, 0, 0], [0, 1, 0, 0, 0]),
        (lambda: None, [[1, 0, 1], [0, 0, 0]], [2, 1], [1, 1]),
        (lambda: chooser(MULTI), [1, 0, 0, 0, 1], [0, 2], [0, 1]),
        (lambda: chooser(MULTI), [1, 0, 0, 0, 0], [0, 1], [1, 1]),
        (lambda: chooser(MULTI), [1, 0, 0, 0, 0], [1, 0, 1, 0, 0], [0, 1, 1, 0, 0]),
        (lambda: chooser(MULTI, uses=USES), [1, 1, 0, 0, 1], [0, 0], [1, 0]),
        (lambda: chooser(safe.MaskedSubset, k=3), [0, 1, 0, 1, 0], [3, 1, -1], [3, 4, -1]),
    ],
    ids=["column", "one-hot", "rows", "flat", "empty head", "flat one-hot", "uses", "subset"],
)
def test_each_form_of_action(make, legal, sound, illegal, device):
    entries = {"action_mask": torch.tensor([legal] * 2), "action": torch.tensor([sound, illegal])}
    entries["advantage"] = torch.zeros(2, 1)
    (finding,) = check_masks(TensorDict(entries, [2]), make()).findings
    assert "at 1 position, at [1]." in finding.message


@tensorclass
class Steps:
    action_mask: torch.Tensor
    action: torch.Tensor


def test_any_container_and_any_place_for_time():
    rollout = foraging().clone()
    rollout["next", "agents", "action_mask"] = rollout["agents", "action_mask"]
    for batch in (rollout.transpose(0, 1), lazy_stack(list(rollout))):
        assert keys(batch) == [("next", "agents", "action_mask")]
    assert keys(Steps(torch.eye(2), torch.zeros(2), batch_size=2)) == ["action_mask"]


def ragged():
    return lazy_stack([TensorDict(x=torch.ones(n), mask=torch.ones(n)) for n in (2, 3)])


def ragged_class():
    rows = [Steps(torch.ones(n), torch.ones(n)) for n in (2, 3)]
    return TensorDict(steps=lazy_stack(rows), batch_size=2)


@pytest.mark.parametrize(
    ("batch", "loss", "said"),
    [
        (lambda: taxi()[:0], None, "a batch of size [0]"),
        (lambda: taxi()[0], None, "a batch of size []"),
        (lambda: taxi().exclude("action"), None, "actions that fit the mask"),
        (lambda: taxi().exclude("next"), None, "wrong next mask of 'action_mask'"),
        (lambda: taxi().clone().set("action", torch.ones(1000, 2)), None, "tells their heads"),
        (lambda: taxi()[:5].clone().set(MASK, torch.zeros(5)), None, "steps that count"),
        (lambda: sample(taxi(), 200), None, "steps in order"),
        (lambda: padded(taxi()), lambda: safe.masked(len), "a loss of ours or TorchRL's"),
        (lambda: taxi()[:8], None, "more telling observations"),
        (lambda: tokens().exclude("attention_mask"), None, "an 'attention_mask'"),
        (lambda: taxi().clone().set("legal_moves", torch.full((1000, 2), 3)), None, "legal_moves"),
        (lambda: lazy_stack([taxi()[:3], taxi()[:5]]), None, "a batch of size [2, -1]"),
        (ragged, lambda: safe.BCLoss(reads(mlp(1), "x", "action")), "'mask', for want of dense"),
        (ragged_class, None, "steps"),
    ],
)
def test_what_cannot_be_judged_is_said(batch, loss, said):
    report = check_masks(batch(), loss and loss())
    assert not report.findings
    assert said in " ".join(report.unjudged)


def test_wrong_arguments_are_refused():
    with pytest.raises(TypeError, match="`batch` must be a tensordict, found dict"):
        check_masks({"mask": torch.ones(2)})
    with pytest.raises(TypeError, match="`loss` must be a loss or an estimator, found str"):
        check_masks(taxi(), "mask")


def test_masks_that_are_for_something_else_are_no_finding():
    assert not keys(taxi(), safe.GAE(gamma=0.9, lmbda=0.9, value_network=None))
    assert "turns" in str(report := check_masks(board_game())) and not report.findings
    batch = zombies().clone()
    batch["enemies"] = batch["agents"].clone()
    batch["enemies", "observation"][0] = NAN
    assert not keys(batch, dqn(safe, AGENTS, None))
    assert keys(batch) == [("enemies", "observation")]


def test_nan_that_no_loss_reads_is_no_finding():
    batch = foraging().clone()
    is_over = batch["next", "terminated"][..., 0]
    batch["next", "agents", "observation"][is_over] = NAN
    batch["agents", "logits"] = torch.where(batch["agents", "action_mask"], 0, -torch.inf)
    batch["agents", "unit_mask"] = torch.arange(9).expand(8, 100, 2, 9) < 7
    batch["agents", "observation"][..., 7:] = NAN
    assert is_over.any() and not keys(batch)

    batch = foraging().clone()
    batch["agents", "action_mask"][0, 0, 1] = False
    batch["agents", "observation"][0, 0, 1] = NAN
    loss = dqn(safe, AGENTS)
    loss.set_keys(done="done", terminated="terminated")
    assert not keys(batch, loss)
    assert keys(batch, ppo(safe, AGENTS)) == [("agents", "observation")]  # its critic learns there

    batch = zombies().clone()
    assert not keys(batch.set("advantage", torch.where(batch[ALIVE], 0, NAN)[..., None]))


def test_a_team_that_has_chosen_is_not_asked_again():
    reward = ("agents", "reward")
    batch = zombies().clone().set(("next", *reward), torch.rand(140, 1, 1).expand(-1, 4, 1))
    estimator = safe.GAE(gamma=0.9, lmbda=0.9, value_network=None)
    estimator.set_keys(reward=reward)
    assert keys(batch, estimator) == [("next", *reward)]
    for estimator.cooperative in (True, False):
        assert not keys(batch, estimator)
    loss = ppo(safe, AGENTS, False)
    loss.set_keys(reward=reward)
    assert not keys(batch.set("advantage", torch.zeros(140, 4, 1)), loss)


def test_a_true_mask_after_a_truncation_is_no_finding():
    batch = doors()
    batch["next", "agent", "action_mask"] = batch["next", "agent", "observation", "observation"] > 0
    assert not keys(batch)


class Work(TorchDispatchMode):
    """Counts the elements that are written, and the most bytes that are held at once."""

    elements = held = peak = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        is_new = not any(x.alias_info for x in function._schema.returns)
        for x in tree_leaves(out) if is_new else ():
            if isinstance(x, torch.Tensor):
                self.elements += x.numel()
                self.hold(size := x.untyped_storage().nbytes())
                weakref.finalize(x.untyped_storage(), self.hold, -size)
        return out

    def hold(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)


def numbers(copies):
    length = taxi()["next", "done"].nonzero()[-1, 0] + 1
    return torch.cat([taxi().exclude("collector")[:length]] * 125 * copies)


def pictures(copies):
    """With a collector's ids and the agents' own flags, the reader compares observations too."""
    batch = torch.cat([zombies(0, True)] * copies)
    for state in (batch["agents"], batch["next", "agents"]):
        state["observation"] = (100 * state["observation"]).byte().flatten(2).repeat(1, 1, 200)
    return batch


@pytest.mark.parametrize(
    ("make", "loss"), [(numbers, ppo), (pictures, lambda: dqn(safe, AGENTS, None))]
)
def test_the_work_is_linear_and_needs_no_more_memory_than_the_batch(make, loss):
    small, large = Work(), Work()
    for copies, work in ((1, small), (4, large)):
        batch, reader = make(copies), loss()
        with work:
            assert not keys(batch, reader)
    assert large.elements < 4.1 * small.elements
    assert large.peak < batch.bytes()


def test_the_manual_shows_what_its_code_prints(capsys):
    page = (Path(__file__).parents[2] / "docs/check-masks.md").read_text("utf-8")
    code, shown = re.findall(r"```\w+\n(.*?)```", page, re.S)[:2]
    exec(code, {})
    assert re.sub(r"\d+", "0", shown) in re.sub(r"\d+", "0", capsys.readouterr().out)


@since(14)
def test_a_nan_under_a_pad_mask_or_in_a_joint_that_is_off_is_no_finding():
    keep = torch.rand(8, 6) < 0.5
    log = TensorDict(observation=torch.randn(8, 3), joints=keep, gaps=~keep, batch_size=8)
    log["action"] = torch.randn(8, 6).masked_fill(~keep, torch.nan)
    actor = stock.ProbabilisticActor(
        reads(torch.nn.Linear(3, 6), "observation", "loc"),
        in_keys={"loc": "loc", "mask": "joints"},
        distribution_class=safe.MaskedDistribution,
    )
    chunks = safe.BCLoss(reads(torch.nn.Linear(3, 6), "observation", "action"))
    assert check_masks(log, chunks).findings
    chunks.set_keys(pad_mask="gaps")
    assert not check_masks(log, chunks).findings + check_masks(log, safe.BCLoss(actor)).findings
