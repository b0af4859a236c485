"""A call leaves nothing on its module. The batch is [1, _, 3], and its mean is 2."""

import copy
import dataclasses
import functools
import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from tensordict import TensorDict
from torch.utils.checkpoint import checkpoint
from torchrl.envs import set_exploration_type
from torchrl.modules import set_recurrent_mode
from torchrl.objectives import LossModule

import torchrl_safe as safe
from builders.batches import batch
from builders.continuous import build, transitions
from builders.networks import masked_actor, mlp, reads
from support import (
    FEATURES,
    MASK,
    VERSION,
    assert_same,
    close,
    padded,
    results,
    spoiled,
    stock,
    trained,
    twins,
)

pytestmark = pytest.mark.usefixtures("device")
STATIC = {"fill": "copy", "loss_mask_key": "valid"}
each_way = pytest.mark.parametrize("options", [{}, {"loss_mask_key": "valid"}, STATIC], ids=str)


def rows(x=(1, 1000, 3), keep=(1, 0, 1), **options):
    data = TensorDict(x=torch.tensor(x).float(), batch_size=len(x))
    return data.set(options.get("loss_mask_key", MASK), torch.tensor(keep).bool())


def mean(data, x=None):
    return safe.masked_mean(data["x"] if x is None else x, data[MASK])


@safe.masked(reads_mask=True)
class Mean(LossModule):
    def __init__(self, during=None):
        super().__init__()
        self.during, self.w = during, torch.nn.Parameter(torch.ones(()))

    def forward(self, data):
        return mean(data) if self.during is None else self.during(self, data)

    def mean_loss(self, data):
        return mean(data)

    def square_loss(self, data):
        return mean(data, (self.w * data["x"]).square())

    def scaled_loss(self, weights):
        return weights.sum()

    @safe.unmasked
    def total_loss(self, out):
        return out["x"].sum()


@each_way
def test_a_term_on_a_second_batch(options):
    other = rows(**options)
    loss = Mean(lambda self, _: self.mean_loss(other), **options)
    assert loss(rows((5, 7, 9), (1, 1, 0), **options)) == 2
    assert loss(rows((5, 7, 9), (1, 1, 1), **options)) == 2


@each_way
@pytest.mark.parametrize(
    "derive", [TensorDict.copy, TensorDict.clone, lambda x: x.exclude("valid")]
)
def test_a_term_on_what_was_made_from_the_batch(derive, options):
    assert Mean(lambda self, x: self.mean_loss(derive(x)), **options)(rows(**options)) == 2


@each_way
def test_a_term_on_a_clone_of_some_entries_and_the_mask(options):
    loss = Mean(lambda self, x: self.mean_loss(x.select("x", MASK).clone()), **options)
    assert loss(rows(**options)) == 2


@pytest.mark.parametrize("options", [{"fill": "zeros"}, STATIC], ids=str)
def test_a_batch_without_a_mask_is_refused_while_its_callers_has_masked_rows(options):
    with pytest.raises(ValueError, match="got a batch without a mask"):
        Mean(lambda self, x: self.mean_loss(x.select("x")), **options)(rows(**options))


@pytest.mark.parametrize("options", [{}, {"loss_mask_key": "valid"}], ids=str)
def test_a_selection_of_skipped_rows_needs_no_mask(options):
    assert Mean(lambda self, x: self.mean_loss(x.select("x")), **options)(rows(**options)) == 2


def test_a_term_on_a_clone_whose_handed_mask_was_narrowed():
    def during(self, data):
        return self.mean_loss(data.clone().set(MASK, data[MASK] & (data["x"] < 4)))

    assert Mean(during, **STATIC)(rows((1, 1000, 3, 8), (1, 0, 1, 1), **STATIC)) == 2


@safe.masked
class Inner(LossModule):
    def forward(self, data, call):
        return call(self, data)

    def first_loss(self, data):
        return data["x"].sum(0).mean()

    def product_loss(self, data, other):
        return (data["x"] * other["x"]).mean()


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda self, x: self.first_loss(x.expand(4, 2)), 8),
        (lambda self, x: self.first_loss(x.reshape(1, 2)), 2),
        (lambda self, x: self.product_loss(x, x.select("x") + 1), 7),
        (lambda self, x: self.first_loss(x.to_dict()), 4),
        (lambda self, x: torch.vmap(self.first_loss)(x).mean(), 2),
    ],
    ids=["expanded", "reshaped", "two views", "a dict", "under vmap"],
)
def test_a_term_gets_the_skipped_rows_in_the_form_that_its_caller_gave_them(call, expected):
    assert Inner(fill="skip")(rows(), call) == expected


def test_an_estimator_keeps_the_discount_that_its_loss_chose():
    @safe.masked
    class FrameSkip(LossModule):
        def make_value_estimator(self, value_type=None, *, gamma):
            self._value_estimator = stock.TD0Estimator(gamma=gamma**4, value_network=None)

    (loss := FrameSkip()).make_value_estimator(gamma=0.5)
    assert loss.value_estimator.gamma == 0.0625


def test_a_returned_dataclass_is_not_built_again():
    @dataclasses.dataclass(frozen=True)
    class Halved:
        loss: torch.Tensor

        def __post_init__(self):
            object.__setattr__(self, "loss", self.loss / 2)

    assert safe.masked(lambda x: Halved(x["x"].mean()))(rows()).loss == 1


@each_way
def test_a_copy_that_is_made_during_a_call(options):
    copies = []

    def during(self, data):
        self.during = None
        copies.extend([copy.deepcopy(self), pickle.loads(pickle.dumps(self))])
        assert self.loss_mask_key == options.get("loss_mask_key", "auto")
        assert self.fill == options.get("fill")
        return mean(data)

    Mean(during, **options)(rows(**options))
    assert [each(rows(**options)) for each in copies] == [2, 2]


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.parametrize("kind", ["class", "function", "estimator"])
def test_two_threads_that_are_inside_at_once(kind):
    barrier = threading.Barrier(2, timeout=30)

    def meet(x):
        barrier.wait()
        return x

    critic = reads(meet, "x", "state_value")
    gae = safe.GAE(gamma=0.0, lmbda=0.0, value_network=critic, fill="skip")

    def advantages(data):
        data["x"] = data["x"][:, None]
        data["next"] = {"x": data["x"], "reward": 2 * data["x"], "done": data["x"] < 0}
        return gae(data)["advantage"].sum() / 2

    call = {
        "class": Mean(lambda self, x: meet(self.mean_loss(meet(x)))),
        "function": safe.masked(lambda x: meet(x["x"]).mean()),
        "estimator": advantages,
    }[kind]
    # TorchRL's losses set these two for the whole process, and threads restore them out of order.
    with set_exploration_type(None), set_recurrent_mode(None), ThreadPoolExecutor(2) as pool:
        for _ in range(3):
            assert list(pool.map(call, [rows(), rows((1000, 4, 1000, 6), (0, 1, 0, 1))])) == [2, 5]


def test_one_masked_function_calls_another():
    inner = safe.masked(mean, reads_mask=True, **STATIC)
    assert safe.masked(inner, reads_mask=True, **STATIC)(rows(**STATIC)) == 2


@each_way
def test_a_term_under_activation_checkpointing(options):
    loss = Mean(lambda self, x: checkpoint(self.square_loss, x, use_reentrant=False), **options)
    data = rows(**options)
    data["x"].requires_grad_()
    loss(data).backward()
    assert loss.w.grad == 10 and data["x"].grad.tolist() == [1, 0, 3]


class Sizing:
    def forward(self, tensordict):
        return super().forward(tensordict).set("size", tensordict["observation"].mean())


class FromAMixin(Sizing, safe.ClipPPOLoss):
    pass


class UnderWraps(safe.ClipPPOLoss):
    @functools.wraps(safe.ClipPPOLoss.forward)
    def forward(self, tensordict):
        return super().forward(tensordict).set("size", tensordict["observation"].mean())


@pytest.mark.parametrize("kind", [FromAMixin, UnderWraps])
def test_however_forward_is_overridden(kind):
    loss = kind(masked_actor(safe), reads(mlp(1), "observation", "state_value"), fill="skip")
    data = padded(batch(loss.actor_network), torch.arange(8) < 5)
    close(loss(data)["size"], data["observation"][:5].mean())


@pytest.mark.parametrize("base", [safe.ReinforceLoss, safe.A2CLoss])
def test_a_subclass_that_sums_its_own_return(base):
    class Summing(base):
        def forward(self, tensordict):
            returns, later = [], tensordict["next"]
            for reward, done in zip(later["reward"].flip(0), later["done"].flip(0), strict=True):
                returns.insert(0, reward + ~done * (returns[0] if returns else 0))
            return torch.cat(returns)

    loss = Summing(masked_actor(safe), reads(mlp(1), "observation", "state_value"), fill="skip")
    later = {"reward": torch.ones(2, 3, 1), "done": torch.zeros(2, 3, 1, dtype=torch.bool)}
    data = padded(TensorDict(next=later, batch_size=(2, 3)), [[1, 1, 0], [1, 1, 1]])
    assert loss(data).tolist() == [[2, 1, 0], [3, 2, 1]]
    assert not data["next", "done"].any()


def test_the_marks_at_the_gaps_do_not_reach_our_estimator():
    """Under `auto_reset_env`, a step that is truncated bootstraps from its own value."""
    data = padded(transitions((2, 4)), [[1, 1, 0, 1], [1, 1, 1, 0]])
    data["next", "truncated"] = data["next", "done"] & ~data["next", "terminated"]
    loss = build(safe, "ReinforceLoss", fill="skip")
    loss.make_value_estimator(gamma=0.9, auto_reset_env=True)
    expected = loss.value_estimator(data.clone())["advantage"]
    loss(data)
    close(data["advantage"], expected)


def test_helpers():
    loss = Mean(**STATIC)
    loss(rows(**STATIC))
    assert loss.total_loss(rows().select("x")) == 1004
    assert loss.scaled_loss(torch.ones(3)) == 3
    with pytest.raises(KeyError, match="@unmasked"):
        loss.mean_loss(rows().select("x"))


def test_an_estimator_leaves_a_frozen_layer_frozen():
    critic = reads(mlp(1), "observation", "state_value")
    critic.module[2].requires_grad_(False)
    safe.GAE(gamma=0.9, lmbda=0.9, value_network=critic)(transitions())
    assert [x.requires_grad for x in critic.parameters()] == [True, True, False, False]


def test_a_loss_builds_an_estimator_of_ours_with_its_options():
    loss = safe.A2CLoss(masked_actor(safe), reads(mlp(1), "observation", "value"))
    loss.set_keys(value="value")
    loss.make_value_estimator(gamma=0.5, average_gae=True)
    options = {"gamma": 0.5, "lmbda": 0.95, "average_gae": True, "differentiable": True}
    twin = copy.deepcopy(loss)
    twin.make_value_estimator(safe.GAE(value_network=twin.critic_network, **options))
    twin.value_estimator.set_keys(value="value")
    data = batch(loss.actor_network).exclude("advantage")
    assert type(loss.value_estimator) is safe.GAE
    assert_same(results(loss, data), results(twin, data))


@each_way
def test_a_second_batch_that_borrows_an_entry_of_the_first(options):
    loss = Mean(lambda self, x: self.mean_loss(rows(**options).set("goal", x["x"])), **options)
    assert loss(rows((5, 7, 9), (1, 1, 0 if options == STATIC else 1), **options)) == 2


def test_a_term_on_the_callers_own_batch_leaves_nothing_behind():
    data = rows(keep=(1, 1, 1))
    loss = Mean(lambda self, _: self.mean_loss(data))
    loss(data)
    data[MASK][1] = False
    assert loss.mean_loss(data) == 2


DERIVED = {
    "in_keys": lambda loss, data: data.select(*loss.in_keys, MASK, strict=False),
    "a clone of them": lambda loss, data: data.select(*loss.in_keys, MASK, strict=False).clone(),
    "by hand": lambda _, data: data.select("observation", "action", "next", MASK, strict=False),
}


@pytest.mark.parametrize("derive", DERIVED)
@pytest.mark.parametrize("fill", ["zeros", "copy", "skip"])
def test_a_subclass_that_selects_entries_and_the_mask(derive, fill):
    class Selecting(safe.DDPGLoss):
        def forward(self, tensordict):
            return super().forward(DERIVED[derive](self, tensordict))

    ours, theirs = twins(
        lambda x: build(x if x is stock else SimpleNamespace(DDPGLoss=Selecting), "DDPGLoss")
    )
    ours.fill, data, keep = fill, transitions(), torch.arange(8) % 3 < 2
    assert_same(
        trained(results(ours, spoiled(data, keep))), trained(results(theirs, data[keep])), tol=1e-6
    )


@pytest.mark.parametrize("fill", ["zeros", "skip"])
@pytest.mark.parametrize("base", [safe.A2CLoss, safe.ReinforceLoss])
def test_a_clone_does_not_take_the_gaps_for_truncations(base, fill):
    if (base, fill) == (safe.ReinforceLoss, "zeros") and VERSION < 14:
        pytest.skip("this TorchRL cannot mask it")

    class Cloning(base):
        def forward(self, tensordict):
            return super().forward(tensordict.clone())

    data = padded(batch(masked_actor(safe), (2, 4)), [[1, 1, 0, 1], [1, 1, 1, 0]])
    data["next", "truncated"] = data["next", "done"] & ~data["next", "terminated"]
    found = []
    for kind in (base, Cloning):
        torch.manual_seed(1)
        loss = kind(masked_actor(safe), reads(mlp(1), "observation", "state_value"), fill=fill)
        loss.make_value_estimator(gamma=0.9, auto_reset_env=True)
        found.append(results(loss, data.exclude("advantage")))
    assert_same(*found, tol=1e-6)


def test_a_mixins_helper_on_a_loss_that_we_compute_is_no_term():
    class Totals:
        def total_loss(self, out):
            return out["loss_objective"]

    class WithTotals(Totals, safe.A2CLoss):
        pass

    critic = reads(mlp(1), "observation", "state_value")
    loss = WithTotals(masked_actor(safe), critic, fill="skip", loss_mask_key="valid")
    assert loss.total_loss(TensorDict(loss_objective=torch.ones(()))) == 1


@pytest.mark.parametrize("kind", [safe.A2CLoss, safe.ReinforceLoss])
def test_no_statistic_learns_from_a_batch_with_nothing_valid(kind):
    norm = safe.MaskedRunningNorm(FEATURES)
    critic = reads(mlp(1).insert(0, norm), "observation", "state_value")
    norm.update(torch.randn(2, FEATURES))
    critic.module.append(batch_norm := torch.nn.BatchNorm1d(1))
    loss = kind(masked_actor(safe), critic, fill="skip")
    loss(padded(batch(loss.actor_network), [False] * 8))
    assert norm.count == 2 and not batch_norm.running_mean.any()


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_the_prepared_batch_is_freed_without_the_garbage_collector():
    seen = []
    loss = Mean(lambda _, data: seen.append(weakref.ref(data["x"])) or mean(data).detach())
    gc.disable()
    try:
        loss(rows())
        assert seen[0]() is None
    finally:
        gc.enable()
