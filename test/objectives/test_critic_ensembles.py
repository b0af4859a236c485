"""However SAC runs its critics (batched or under vmap), the numbers are TorchRL's."""

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

import torchrl_safe as safe
from builders.batches import batch
from builders.networks import mlp, reads
from builders.q_learning import build_sac
from support import (
    ACTIONS,
    FEATURES,
    assert_ignores_poison,
    assert_same,
    padded,
    results,
    results_when_swapped,
    stock,
    twins,
)

pytestmark = pytest.mark.usefixtures("device", "float64")

KEEP = [True] * 5 + [False] * 3
KEYS = {"in_keys": ["observation"], "out_keys": ["action_value"]}


def critic(*layers):
    return TensorDictModule(nn.Sequential(*layers), **KEYS)


def around(layer):
    return critic(nn.Linear(FEATURES, 8), layer, nn.Linear(8, ACTIONS))


def hooked(register, hook, place="module.0"):
    network = around(nn.Tanh())
    getattr(network.get_submodule(place), f"register_{register}_hook")(hook)
    return network


def tied():
    twice = nn.Linear(ACTIONS, ACTIONS)
    return critic(*mlp(ACTIONS), twice, nn.Tanh(), twice)


def patched():
    layer = nn.Tanh()
    layer.forward = torch.sin
    return around(layer)


def with_bias(bias):
    layer = nn.Linear(8, 8)
    del layer.bias
    layer.bias = bias
    return around(layer)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


ACTIVATIONS = (nn.ReLU, nn.Tanh, nn.ELU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Mish)
BATCHED = {kind.__name__: lambda kind=kind: around(kind()) for kind in ACTIVATIONS} | {
    "a slope, in place": lambda: around(nn.LeakyReLU(0.3, inplace=True)),
    "no bias": lambda: around(nn.Linear(8, 8, bias=False)),
    "SafeModule": lambda: stock.SafeModule(mlp(ACTIONS), **KEYS),
    "MLP": lambda: stock.ValueOperator(stock.MLP(FEATURES, ACTIONS, num_cells=[8, 8]), **KEYS),
}
CALLED = {
    "LayerNorm": lambda: around(nn.LayerNorm(8)),
    "nested": lambda: critic(mlp(ACTIONS)),
    "activation first": lambda: critic(nn.Tanh(), *mlp(ACTIONS)),
    "subclass": lambda: around(Doubled(8, 8)),
    "tied": tied,
    "patched": patched,
    "fixed bias": lambda: with_bias(torch.ones(8)),
    "scalar bias": lambda: with_bias(nn.Parameter(torch.tensor(0.3))),
    "weight norm": lambda: around(nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))),
    "layer hook": lambda: hooked("forward", lambda _, x, y: 2 * y),
    "body hook": lambda: hooked("forward_pre", lambda _, x: 2 * x[0], "module"),
    "wrapper hook": lambda: hooked("forward", lambda _, x, y: y.apply(torch.sin), ""),
    "two inputs": lambda: TensorDictModule(
        stock.MLP(2 * FEATURES, ACTIONS, num_cells=[8]), ["observation"] * 2, ["action_value"]
    ),
}


def pair(make_critic):
    return twins(lambda library: build_sac(library, critic=make_critic()))


@pytest.mark.parametrize("name", BATCHED | CALLED)
def test_padded_equals_stock_on_the_valid_rows(name):
    ours, theirs = pair((BATCHED | CALLED)[name])
    data = batch(ours.actor_network)
    assert_same(results(ours, padded(data, KEEP)), results(theirs, data[:5]))
    assert_ignores_poison(ours, data, torch.tensor(KEEP))


@pytest.mark.parametrize("shape", [(), (1,), (3, 2), (2, 1, 3)], ids=str)
def test_any_batch_shape(shape):
    ours, theirs = pair(BATCHED["MLP"])
    data = batch(ours.actor_network, shape)
    assert_same(results(ours, data), results(theirs, data.reshape(-1)))


@pytest.mark.parametrize("name", ["MLP", "LayerNorm"])
def test_parameters_swapped_into_the_loss_are_used(name):
    ours, theirs = pair((BATCHED | CALLED)[name])
    data = batch(ours.actor_network)
    assert_same(results_when_swapped(ours, data), results_when_swapped(theirs, data))


def test_a_batch_of_no_rows():
    loss, _ = pair(BATCHED["MLP"])
    assert loss(batch(loss.actor_network)[:0])["loss_qvalue"] == 0


def test_a_hook_on_every_module_still_runs():
    ours, theirs = pair(BATCHED["Tanh"])
    data = batch(ours.actor_network)
    with nn.modules.module.register_module_forward_hook(
        lambda module, _, y: 2 * y if isinstance(module, nn.Tanh) else y
    ):
        assert_same(results(ours, data), results(theirs, data))


def test_a_backward_hook_added_later_still_runs():
    loss = build_sac(safe, critic=BATCHED["Tanh"](), deactivate_vmap=True)  # vmap refuses them
    data, name = batch(loss.actor_network), "grad qvalue_network_params.module.0.weight"
    before = results(loss, data)[name]
    loss.qvalue_network.module[1].register_full_backward_hook(lambda _, x, y: (2 * x[0],))
    torch.testing.assert_close(results(loss, data)[name], 2 * before)


def test_an_input_of_the_wrong_width_fails_as_in_torchrl():
    messages = set()
    for loss in pair(lambda: critic(nn.Linear(FEATURES + 1, ACTIONS))):
        with pytest.raises(RuntimeError) as error:
            loss(batch(loss.actor_network))
        messages.add(str(error.value))
    assert len(messages) == 1


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


@pytest.mark.parametrize("wrap", [Checkpointed, checkpoint_wrapper])
def test_a_checkpointed_critic_fails_as_loudly_as_in_torchrl(wrap):
    for loss in pair(lambda: reads(wrap(mlp(ACTIONS)), "observation", "action_value")):
        with pytest.raises(RuntimeError, match=r"checkpoint|vmap over _NoopSaveInputs"):
            results(loss, batch(loss.actor_network))
