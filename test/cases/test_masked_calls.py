"""What a masked call knows rides in its batch, and is never inferred from names or tensors."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict
from torchrl import objectives
from torchrl.objectives import LossModule

import torchrl_safe as safe
from cases.builders import MASK, REFUSED, SameNoise, dqn, ppo, sac, trained, transitions
from support import NAN, assert_same, close, needs_new

KEEP = torch.tensor([True, True, False, True, False])


def numbers():
    """Those that count have the mean 2."""
    return TensorDict({"x": torch.tensor([1, 2, NAN, 3, NAN]), MASK: KEEP}, [5])


COMPILED_TWICE = """
import torch
from concurrent.futures import ThreadPoolExecutor
from torchrl import objectives

import torchrl_safe as safe
from cases import builders

@safe.masked(reads_mask=True)
class Squares(objectives.LossModule):
    def forward(self, batch):
        return safe.masked_mean(batch["observation"].square().sum(-1), batch[builders.MASK])

def ddpg(library, **options):
    networks = builders.linear(2, "action"), builders.q_critic()
    return builders.with_targets(library.DDPGLoss(*networks, **options), gamma=0.9)

def check(loss, pick, right):
    compiled = torch.compile(loss, backend="eager", fullgraph=True)
    for _ in range(2):
        torch.testing.assert_close(pick(compiled(data.copy())), right)

keep = torch.arange(5) < 3
data = builders.transitions(5, is_continuous=True).set(builders.MASK, keep)
ddpg = builders.seeded(ddpg)
stock = ddpg(objectives)(data[keep])["loss_value"]
check(ddpg(safe, fill="zeros"), lambda out: out["loss_value"], stock)

squares = data["observation"][keep].square().sum(-1).mean()
ThreadPoolExecutor().submit(check, Squares(fill="zeros"), lambda out: out, squares).result()
"""


@needs_new
def test_a_compiled_loss_can_be_called_twice_in_a_new_process_and_in_a_new_thread():
    command = [sys.executable, "-c", COMPILED_TWICE]
    run = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-2000:]


@safe.masked
class Mean(LossModule):
    def forward(self, batch):
        return batch["x"].mean()

    def priorities(self, batch):
        return (batch["x"] - batch["x"].mean()).abs()

    def bonus_loss(self, tensordict, log_prob):
        return tensordict["x"].mean() + log_prob.sum()


def test_a_public_method_is_masked_whatever_its_argument_is_called():
    close(Mean().priorities(numbers()), [1, 0, 0, 1, 0])


def test_a_tensor_argument_called_log_prob_arrives_as_it_was_passed():
    close(Mean().bonus_loss(numbers(), torch.ones(5)), 2 + 5)
    close(Mean().bonus_loss(numbers(), log_prob=torch.ones(5)), 2 + 5)


def test_alpha_loss_is_exact_with_its_batch_as_a_keyword():
    data, log_prob = transitions(5, is_continuous=True).set(MASK, KEEP), torch.randn(5)
    loss = sac(safe, alpha_init=2.0)
    right = -torch.tensor(2.0).log() * (log_prob - 1) * KEEP
    close(loss.alpha_loss(log_prob, tensordict=data), right)
    close(loss.alpha_loss(log_prob, data), right)
    close(loss.alpha_loss(log_prob=log_prob, tensordict=data), right)


def test_alpha_loss_without_its_batch_is_refused_once_the_loss_has_met_a_mask():
    data, loss = transitions(5, is_continuous=True), sac(safe, alpha_init=2.0)
    log_prob = loss.actor_loss(data.copy())[1]["log_prob"].detach()
    close(loss.alpha_loss(log_prob), -torch.tensor(2.0).log() * (log_prob - 1))

    log_prob = loss.actor_loss(data.set(MASK, KEEP))[1]["log_prob"]
    with pytest.raises(REFUSED, match="alpha_loss"):
        loss.alpha_loss(log_prob.detach())


def test_a_term_that_gets_two_batches_with_masks_is_refused():
    @safe.masked
    class Pair(LossModule):
        def forward(self, batch):
            return self.pair_loss(batch, numbers().set("x", torch.tensor([1.0, 2, 0, 3, 0])))

        def pair_loss(self, first, second):
            return second["x"].mean()

    with pytest.raises(REFUSED, match="mask"):
        Pair()(numbers())


@pytest.fixture
def group(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield torch.distributed.group.WORLD
    torch.distributed.destroy_process_group()


def test_under_a_group_a_loss_may_stack_its_means_and_sum_them(group):
    def both(batch):
        x = batch["x"] * weight
        return torch.stack([x.mean(), x.square().mean()]).sum()

    weight = torch.ones((), requires_grad=True)
    loss = safe.masked(both, group=group)(numbers())
    close(loss, 2 + 14 / 3)
    close(torch.autograd.grad(loss, weight)[0], 2 + 28 / 3)


def test_skip_done_states_takes_no_gap_for_an_end_inside_a_masked_function():
    data = transitions(5, is_continuous=True)
    ours, stock = (sac(library, skip_done_states=True) for library in (safe, objectives))
    with SameNoise():
        found = safe.masked(lambda batch: ours(batch)["loss_qvalue"])(data.copy().set(MASK, KEEP))
        close(found, stock(data[KEEP])["loss_qvalue"])


@pytest.mark.parametrize("build", [sac, dqn, ppo], ids=["sac", "dqn", "ppo"])
def test_a_batch_of_size_zero_gives_zeros(build):
    data = transitions(0, is_continuous=build is sac)
    data.update({name: torch.zeros(0, 1) for name in ("advantage", "value_target")})
    found = trained(build(safe), data.set("action_log_prob", torch.zeros(0)))
    assert_same(found, {name: torch.zeros_like(x) for name, x in found.items()})
