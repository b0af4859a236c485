"""The networks and batch layouts of real pipelines, on which stock TorchRL works."""

import pytest
import torch
from tensordict import LazyStackedTensorDict, TensorDict
from tensordict.nn import CompositeDistribution, TensorDictModule, TensorDictModuleBase
from torch import nn
from torchrl.objectives import ValueEstimators

import torchrl_safe as safe
from builders.batches import act, batch, estimates, outcome, state
from builders.networks import masked_actor, mlp, reads, sampler
from builders.pipelines import NAMES, OnTheSphere, Pooled, build, transitions
from builders.q_learning import build_sac
from support import ACTIONS, FEATURES, MASK, NAN, assert_same, close, padded, results, stock, twins
from torchrl_safe.testing import assert_no_leak

pytestmark = pytest.mark.usefixtures("device", "float64")

KEEP = [True] * 5 + [False] * 3


def outputs(module, data):
    if isinstance(module, stock.GAE):
        return {"advantage": module(data.copy())["advantage"]}
    return results(module, data)


def test_a_sac_critic_that_reads_what_the_actor_writes():
    def make(library):
        net = stock.MLP(FEATURES + ACTIONS, ACTIONS, num_cells=[8])
        critic = TensorDictModule(net, ["observation", "logits"], ["action_value"])
        return build_sac(library, critic=critic)

    ours, theirs = twins(make)
    data = batch(ours.actor_network)
    assert_same(results(ours, padded(data, KEEP)), results(theirs, data[:5]))
    assert_no_leak(ours, padded(data, KEEP), MASK)


class Centred(nn.Module):
    """Mixes rows: the agents, or else the whole batch."""

    def forward(self, x):
        return x - x.mean(-2, keepdim=True)


MIXERS = {
    "centred": Centred,
    "BatchNorm": lambda: nn.BatchNorm1d(8),
    "dropout": lambda: nn.Dropout(0.3),
}


@pytest.mark.parametrize("name", ["DiscreteSACLoss", "DQNLoss", "ClipPPOLoss", "A2CLoss"])
@pytest.mark.parametrize("layer", MIXERS)
@pytest.mark.parametrize("is_index", [False, True])
def test_with_nothing_masked_every_network_equals_stock(name, layer, is_index):
    def network(size, key):
        first = nn.Embedding(3, 8) if is_index else nn.Linear(FEATURES, 8)
        return reads(nn.Sequential(first, MIXERS[layer](), nn.Linear(8, size)), "observation", key)

    ours, theirs = twins(lambda library: build(library, name, network))
    data = transitions((32,), legal=1)
    assert data["next", "terminated"].any()
    if is_index:
        data["observation"], data["next", "observation"] = torch.randint(3, (2, 32))
    assert_same(results(ours, data), results(theirs, data))


@pytest.mark.parametrize("name", ["DiscreteSACLoss", "DQNLoss"])
@pytest.mark.parametrize("poison", [-100, 3, 50, 2**40])
def test_a_terminal_index_out_of_range_is_harmless_in_each_column(name, poison):
    class Tables(nn.Module):
        def __init__(self, size):
            super().__init__()
            self.small, self.large = nn.Embedding(3, size), nn.Embedding(100, size)

        def forward(self, x):
            return self.small(x[..., 0]) + self.large(x[..., 1])

    loss = build(safe, name, lambda size, key: reads(Tables(size), "observation", key))
    data = transitions((32,))
    for step in (data, data["next"]):
        step["observation"] = torch.stack([torch.randint(n, (32,)) for n in (3, 100)], -1)
    expected = results(loss, data)
    data["next", "observation"].masked_fill_(data["next", "terminated"], poison)
    assert_same(results(loss, data), expected, tol=0)


@pytest.mark.parametrize("has_mask", [False, True])
def test_a_shared_state_with_as_many_features_as_there_are_agents(has_mask):
    class Critic(nn.Linear):
        def forward(self, observation, shared):
            return super().forward(observation + shared.sin().sum(-1)[..., None, None])

    def make(library):
        keys = [("agents", "observation"), ("info", "state")]
        critic = TensorDictModule(Critic(FEATURES, ACTIONS), keys, ["action_value"])
        loss = build_sac(library, masked_actor(library, group=("agents",)), critic)
        loss.set_keys(**{k: ("agents", k) for k in ("action", "reward", "done", "terminated")})
        return loss

    def step(each):
        entries = {"agents": each.to_dict(), "info": {"state": torch.randn(8, 3)}}
        return TensorDict(entries, [8])

    ours, theirs = twins(make)
    data = step(state((8, 3))).set("next", step(state((8, 3)).update(outcome((8, 3)))))
    data = act(ours.actor_network, data).set(("agents", "alive"), torch.rand(8, 3) < 0.6)
    keep = data["agents", "alive"] if has_mask else torch.ones(8, 3, dtype=torch.bool)
    ours.loss_mask_key = ("agents", "alive") if has_mask else None
    ours.agent_keys, theirs.reduction = ["agents"] if has_mask else None, "none"
    close(ours(data.copy())["loss_qvalue"], theirs.qvalue_loss(data)[0][keep].mean(), 1e-9)


class EachAgent(TensorDictModuleBase):
    """A layer for each agent, whose observations differ in size."""

    def __init__(self, size, key):
        super().__init__()
        self.in_keys, self.out_keys = ["agents"], [key]
        self.layers = nn.ModuleList([nn.Linear(3, size), nn.Linear(5, size)])

    def forward(self, data):
        agents = zip(self.layers, data["agents"].unbind(-1), strict=True)
        return data.set(self.out_keys[0], sum(f(agent["observation"]) for f, agent in agents))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("fill", ["zeros", "copy"])
def test_a_lazy_stack_of_unlike_agents(name, fill):
    options = {"deactivate_vmap": True} if name in ("GAE", "DiscreteSACLoss") else {}
    ours, theirs = twins(lambda library: build(library, name, EachAgent, **options))
    ours.fill, data = fill, transitions()
    for step in (data, data["next"]):
        # Stock's GAE stops looking for NaN at the first entry that is not a float.
        agents = [
            TensorDict(id=torch.zeros(8).long(), observation=torch.randn(8, n), batch_size=8)
            for n in (3, 5)
        ]
        step["agents"] = LazyStackedTensorDict(*agents, stack_dim=1)
    expected = outputs(theirs, data)
    assert_same(outputs(ours, data), expected)
    assert_same(outputs(ours, padded(data, [True] * 8)), expected)

    expected = outputs(theirs, data[:5])
    for step in (data, data["next"]):
        for agent in step["agents"].tensordicts:
            agent["observation"][5:] = NAN
    found = outputs(ours, padded(data, KEEP))
    assert_same({k: x[:5] if k == "advantage" else x for k, x in found.items()}, expected)


@pytest.mark.parametrize("name", ["ClipPPOLoss", "A2CLoss", "DQNLoss"])
@pytest.mark.parametrize("fill", ["zeros", "copy"])
def test_a_jagged_observation(name, fill):
    def network(size, key):
        return reads(Pooled(FEATURES, size), "observation", key)

    def with_sets(data, rows):
        for step in (data, data["next"]):
            step["observation"] = torch.nested.nested_tensor(rows, layout=torch.jagged)
        return data

    ours, theirs = twins(lambda library: build(library, name, network))
    ours.fill, data = fill, transitions()
    rows = [torch.randn(1 + index % 3, FEATURES) for index in range(8)]
    whole = with_sets(data.clone(), rows)
    assert_same(results(ours, padded(whole, [True] * 8)), results(theirs, whole))
    spoiled = padded(with_sets(data.clone(), rows[:5] + [x * NAN for x in rows[5:]]), KEEP)
    assert_same(results(ours, spoiled), results(theirs, with_sets(data[:5].clone(), rows[:5])))


@pytest.mark.parametrize("name", ["ClipPPOLoss", "PPOLoss"])
@pytest.mark.parametrize("coeff", [0.1, {"move_log_prob": 0.1, "count_log_prob": 0.7}], ids=str)
def test_a_head_with_neither_an_entropy_nor_rsample(name, coeff):
    def make(library):
        def parameters(x):
            return x[..., :ACTIONS], x[..., ACTIONS].exp(), x[..., ACTIONS]

        keys = [("params", "move", "logits")]
        keys += [("params", "count", key) for key in ("total_count", "logits")]
        module = stock.SafeSequential(
            reads(mlp(ACTIONS + 1), "observation", "x"), TensorDictModule(parameters, ["x"], keys)
        )
        heads = {
            "move": torch.distributions.Categorical,
            "count": torch.distributions.NegativeBinomial,
        }
        actor = sampler(
            module,
            CompositeDistribution,
            ["params"],
            out_keys=list(heads),
            distribution_kwargs={"distribution_map": heads},
        )
        critic = reads(mlp(1), "observation", "state_value")
        return getattr(library, name)(actor, critic, entropy_coeff=coeff, samples_mc_entropy=3)

    ours, theirs = twins(make)
    data = act(ours.actor_network, state((8,)).update(estimates((8,))))
    assert_same(results(ours, data), results(theirs, data))
    assert_no_leak(ours, padded(data, KEEP), MASK)


class Attending(nn.Linear):
    """Attends over the features that are present, of which a row of False has none."""

    def __init__(self, inputs, size):
        super().__init__(inputs, size)
        self.attention = nn.MultiheadAttention(1, 1, batch_first=True)

    def forward(self, x, present):
        x = x.unsqueeze(-1)
        return super().forward(self.attention(x, x, x, key_padding_mask=~present)[0].squeeze(-1))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("kind", [OnTheSphere, Attending])
def test_a_network_that_fails_on_zeros_gets_a_copy_by_default(name, kind):
    def network(size, key):
        return TensorDictModule(kind(FEATURES, size), ["observation", "present"], [key])

    ours, theirs = twins(lambda library: build(library, name, network))
    data = transitions()
    for step in (data, data["next"]):
        step["present"] = (torch.rand(8, FEATURES) < 0.5) | (torch.arange(FEATURES) == 0)
    keep = torch.tensor([False, False, True, True, True, True, True, False])
    if name != "GAE":
        ours.fill = "zeros"
        assert not all(x.isfinite().all() for x in results(ours, padded(data, keep)).values())
    ours.fill = None
    found = outputs(ours, padded(data, keep))
    found = {k: x[keep] if k == "advantage" else x for k, x in found.items()}
    assert_same(found, outputs(theirs, data[keep]))
    assert_no_leak(ours, padded(data, keep), MASK)
    nothing = outputs(ours, padded(data, [False] * 8))
    assert not any(x.any() for k, x in nothing.items() if k.startswith(("loss", "grad", "adv")))


def test_the_fill_is_checked_and_reaches_the_estimator():
    critic = reads(mlp(1), "observation", "state_value")
    loss = safe.ClipPPOLoss(masked_actor(safe), critic, fill="copy")
    assert loss.value_estimator.fill == "copy"
    with pytest.raises(
        ValueError, match=r"`fill` must be one of \['zeros', 'copy', 'skip'\], found 'ones'"
    ):
        loss.fill = "ones"


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("first", ["auto", MASK])
def test_a_list_of_masks_must_all_hold(name, first):
    def network(size, key):
        return reads(mlp(size), "observation", key)

    ours, theirs = twins(lambda library: build(library, name, network))
    ours.loss_mask_key = [first, "ready"]
    data = transitions()
    ready = torch.tensor([0, 1, 1, 1, 1, 1, NAN, -1])  # read only where the first mask counts
    found = outputs(ours, padded(data, KEEP).set("ready", ready))
    found = {k: x[1:5] if k == "advantage" else x for k, x in found.items()}
    assert_same(found, outputs(theirs, data[1:5]))
    assert "ready" in ours.in_keys
    with pytest.raises(KeyError, match=r"loss_mask_key.*ready"):
        ours(padded(data, KEEP))


@pytest.mark.parametrize("kind", ["GAE", "TD1", "TDLambda"])
def test_long_padded_rows_take_little_memory(kind):
    loss = safe.PPOLoss(masked_actor(safe), reads(nn.Linear(FEATURES, 1), "observation", "value"))
    loss.set_keys(value="value")
    options = {"vectorized": True} if kind == "GAE" else {}
    loss.make_value_estimator(ValueEstimators[kind], gamma=0.9, **options)
    data = state((16, 3000)).set("next", state((16, 3000)).update(outcome((16, 3000))))
    data["next", "done"][:] = data["next", "terminated"][:] = False
    lengths = torch.linspace(3000, 1, 16).long()
    sizes = []

    class Largest(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            sizes.append(out.numel() if isinstance(out, torch.Tensor) else 0)
            return out

    with Largest():
        found = loss.value_estimator(padded(data, torch.arange(3000) < lengths[:, None]))
    assert max(sizes) <= 2 * data["observation"].numel()

    theirs = (stock.GAE if kind == "GAE" else stock.TDLambdaEstimator)(
        gamma=0.9,
        lmbda=getattr(loss.value_estimator, "lmbda", torch.tensor(1.0)).item(),
        value_network=loss.critic_network,
        vectorized=False,
    )
    theirs.set_keys(value="value")
    expected = theirs(data[9, : lengths[9]].clone())["value_target"]
    close(found["value_target"][9, : lengths[9]], expected, 1e-9)


@pytest.mark.parametrize("name", ["ClipPPOLoss", "A2CLoss"])
def test_normalising_after_a_shifted_estimator_equals_stock(name):
    def make(library):
        critic = reads(mlp(1), "observation", "state_value")
        options = {"normalize_advantage": True} if "PPO" in name else {}
        gae = library.GAE(gamma=0.9, lmbda=0.8, value_network=critic, shifted=True)
        return gae, getattr(library, name)(masked_actor(library), critic, **options)

    data = transitions((2, 6), legal=1)
    data["next", "done"] = data["next", "terminated"].clone()
    assert_same(*(results(loss, gae(data.clone())) for gae, loss in twins(make)))
