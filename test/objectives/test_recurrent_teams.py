"""One recurrent module for a team, against a plain loop over each life of each agent."""

import itertools

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.collectors import Collector
from torchrl.collectors.utils import split_trajectories
from torchrl.data import Binary, Categorical, Composite, Unbounded
from torchrl.envs import (
    Compose,
    EnvBase,
    InitTracker,
    PettingZooWrapper,
    TransformedEnv,
    check_env_specs,
)
from torchrl.modules import set_recurrent_mode

import torchrl_safe as safe
from builders.batches import action_mask
from builders.networks import reads
from builders.recurrent_teams import AGENTS, ALIVE, CODE, OPENS, SEEN, SIZE, STATE, build
from support import ACTIONS, FEATURES, MASK, NAN, VERSION, assert_same, close, results, stock
from torchrl_safe.testing import assert_no_leak

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("ignore")]
LOSSES = ["DiscreteSAC", "QMixer", *(["MAPPO", "IPPO"] if VERSION >= 13 else [])]


class Skirmish(EnvBase):
    """Random states. Every agent but the first may die, and with `returns` come back."""

    def __init__(self, returns=False, count=2):
        super().__init__(batch_size=[count])
        self.returns, team = returns, (count, AGENTS)
        agents = Composite(
            observation=Unbounded((*team, FEATURES)),
            action_mask=Binary(shape=(*team, ACTIONS), dtype=torch.bool),
            alive=Categorical(2, team, dtype=torch.bool),
            shape=team,
        )
        self.observation_spec = Composite(agents=agents, state=Unbounded(team), shape=[count])
        action = Composite(action=Categorical(ACTIONS, team), shape=team)
        self.action_spec = Composite(agents=action, shape=[count])
        self.reward_spec = Unbounded((count, 1))

    def observe(self, alive):
        seen = {"observation": torch.randn(*alive.shape, FEATURES), "alive": alive}
        agents = TensorDict(seen, alive.shape).set(
            "action_mask", action_mask(*alive.shape, ACTIONS)
        )
        return TensorDict(agents=agents, state=torch.randn(alive.shape), batch_size=self.batch_size)

    def _reset(self, _):
        return self.observe(torch.ones(*self.batch_size, AGENTS, dtype=torch.bool))

    def _step(self, now):
        alive = (torch.rand(now[ALIVE].shape) < 0.7) & (now[ALIVE] | self.returns)
        alive[:, 0], done = True, torch.rand(*self.batch_size, 1) < 0.2
        ends = {"done": done, "terminated": done & (torch.rand(done.shape) < 0.5)}
        return self.observe(alive).update(ends).set("reward", torch.randn(done.shape))

    def _set_seed(self, seed):
        pass


class Loop(nn.Module):
    """Takes up the stored state wherever a life opens."""

    def __init__(self, gru):
        super().__init__()
        self.gru = gru

    def forward(self, x, stored, opens):
        out = x.new_zeros(*x.shape[:-1], SIZE)
        for row, agent, time in itertools.product(*(range(x.shape[dim]) for dim in (0, 2, 1))):
            at = row, time, agent
            if time == 0 or opens[at]:
                state = stored[at]
            y, state = self.gru(x[at][None], state)
            out[at] = y[0]
        return out


def memory():
    keys = {"in_keys": [SEEN, STATE], "out_keys": [CODE, ("next", *STATE)]}
    return safe.GRUModule(FEATURES, SIZE, **keys)


def collect(policy, gru, returns=False, steps=10):
    env = TransformedEnv(Skirmish(returns), Compose(InitTracker(), gru.make_tensordict_primer()))
    data = next(iter(Collector(env, policy, frames_per_batch=2 * steps)))
    for key in ("reward", "done", "terminated"):  # SAC needs them for each agent
        data["next", "agents", key] = data["next", key].unsqueeze(-2).repeat(1, 1, AGENTS, 1)
    return data


def with_lives_marked(data):
    counts = data[ALIVE] & data.get(MASK, torch.ones(data.shape, dtype=torch.bool)).unsqueeze(-1)
    opens = data["is_init"] | ~counts.roll(1, 1)
    return data.clone().set(OPENS, opens).set(("next", *OPENS), opens)


def poisoned(data):
    data, is_padding = data.clone(), ~data.get(MASK, torch.ones(data.shape, dtype=torch.bool))
    for key in (SEEN, STATE, ("next", *SEEN), ("next", *STATE)):
        data[key][~data[ALIVE] | is_padding.unsqueeze(-1)] = NAN
    return data


def assert_alike(ours, plain):
    """`ESS` takes the shape of the batch, which "skip" flattens."""
    plain = {name.replace("module.gru", "gru"): x for name, x in plain.items()}
    assert_same(ours, plain, skip=["ESS", "explained_variance"])


@pytest.mark.parametrize(
    ("is_padded", "fill"), [(False, "zeros"), (True, "zeros"), (True, "copy"), (True, "skip")]
)
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_runs_each_life_on_its_own(name, is_padded, fill):
    policy, loss = build(name, gru := memory(), fill=fill)
    data = collect(policy, gru)
    assert data["is_init"][:, 1:].any() and not data[ALIVE].all()
    if is_padded:
        data = split_trajectories(data, prefix="collector")
    _, plain = build(name, TensorDictModule(Loop(gru.gru), [SEEN, STATE, OPENS], [CODE]))
    ours, expected = results(loss, poisoned(data)), results(plain, with_lives_marked(data))
    assert_alike(ours, expected)


@pytest.mark.parametrize("fill", ["zeros", "skip"])
@pytest.mark.parametrize("name", LOSSES)
def test_nothing_of_one_life_reaches_the_next(name, fill):
    policy, loss = build(name, gru := memory(), fill=fill)
    data = collect(policy, gru, returns=True)
    assert (data[ALIVE] & ~data[ALIVE].roll(1, 1) & ~data["is_init"])[:, 1:].any()
    _, plain = build(name, TensorDictModule(Loop(gru.gru), [SEEN, STATE, OPENS], [CODE]))
    assert_alike(results(loss, poisoned(data)), results(plain, with_lives_marked(data)))


def test_a_policy_that_blanks_the_states_of_the_dead_forgets_in_collection_too():
    policy, _ = build("QMixer", gru := memory())
    later = ("next", *STATE)
    forget = TensorDictModule(
        lambda x, alive: x.where(alive[..., None, None], 0), [later, ALIVE], [later]
    )
    data = collect(TensorDictSequential(policy, forget), gru, returns=True)
    is_back = data[ALIVE][:, 1:] & ~data[ALIVE][:, :-1]
    assert is_back.any() and not data[STATE][:, 1:][is_back].any() and data[STATE].any()


def test_the_audit_finds_no_leak():
    policy, loss = build("QMixer", gru := memory(), unroll_targets=True)
    assert_no_leak(loss, collect(policy, gru, returns=True, steps=5), ALIVE)


def test_where_the_state_is_kept_does_not_matter_to_an_unrolled_target():
    policy, _ = build("QMixer", gru := memory())
    data, found = collect(policy, gru, returns=True).exclude(STATE, ("next", *STATE)), []
    at_root = safe.GRUModule(FEATURES, SIZE, in_key=SEEN, out_key=CODE)
    at_root.load_state_dict(gru.state_dict())
    for trunk in (gru, at_root):
        found.append(build("QMixer", trunk, unroll_targets=True)[1](data.clone())["loss"])
    close(*found, 1e-12)


def test_a_recurrent_mixer_starts_from_its_stored_next_state():
    policy, _ = build("QMixer", gru := memory())
    data, seen = collect(policy, gru), []
    for step in (data, data["next"]):
        step["recurrent_state"] = torch.randn(2, 10, 1, AGENTS)
    trunk = safe.GRUModule(AGENTS, AGENTS, in_key="state", out_key="summary")
    trunk.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]["recurrent_state"]))
    mix, each = stock.QMixer((AGENTS,), 4, AGENTS, "cpu"), ("agents", "chosen_action_value")
    mixer = TensorDictSequential(
        trunk, TensorDictModule(mix, [each, "summary"], ["chosen_action_value"])
    )
    safe.QMixerLoss(policy, mixer, action_space="categorical", delay_value=False)(data.clone())
    close(seen[-1], data["next", "recurrent_state"], 0)
    with pytest.raises(ValueError, match="`mixer_network` is recurrent too"):
        safe.QMixerLoss(policy, mixer, action_space="categorical", unroll_targets=True)


def central_critic(library):
    torch.manual_seed(3)
    trunk = library.GRUModule(AGENTS, SIZE, in_key="state", out_key="summary")
    return TensorDictSequential(trunk, reads(nn.Linear(SIZE, 1), "summary", "state_value"))


def test_a_state_that_the_team_shares_outlives_each_agent():
    policy, _ = build("QMixer", gru := memory())
    data, found = collect(policy, gru, returns=True), []
    for library, key in [(safe, ALIVE), (stock, None)]:
        options = {"value_network": central_critic(library), "deactivate_vmap": True}
        with set_recurrent_mode(True):
            gae = safe.GAE(gamma=0.9, lmbda=0.8, loss_mask_key=key, **options)
            found.append(gae(data.clone())["advantage"])
    close(*found, 1e-12)


@pytest.mark.parametrize("other", ["TorchRL's", "another team's", "with no stored state"])
def test_a_module_that_cannot_restart_single_agents_gets_the_teams_flag(other):
    policy, _ = build("QMixer", gru := memory())
    data = collect(policy, gru)
    for step in (data, data["next"]):
        step.update(
            {"foes": torch.randn(2, 10, 5, 4), "recurrent_state": torch.randn(2, 10, 5, 1, SIZE)}
        )
    second = safe.GRUModule(4, SIZE, in_key="foes", out_key="summary")
    if other != "another team's":
        data = data.exclude("recurrent_state", ("next", "recurrent_state"))
    second = central_critic(stock) if other == "TorchRL's" else second
    _, loss = build("QMixer", TensorDictSequential(second, gru))
    data = data.exclude(("next", ALIVE), ("next", "agents", "done"), "collector")
    data["next", "done"][:] = data["is_init"][:, 1:] = False
    data[ALIVE][:], data[ALIVE][:, -1, 0] = True, False
    assert loss(data)["loss"].isfinite()
    data[ALIVE][:, -1, 0], data[ALIVE][:, -2, 0] = True, False
    with pytest.raises(RuntimeError, match="An agent comes back"):
        loss(data)


def test_training_sees_what_collection_saw():
    policy, _ = build("QMixer", gru := memory())
    data = collect(policy, gru)
    with set_recurrent_mode(True):
        close(gru(data.exclude(CODE))[CODE], data[CODE], 1e-12)


@pytest.mark.parametrize(
    ("kind", "keys", "state", "shape"),
    [
        ("GRUModule", {"in_key": SEEN, "out_key": "code"}, "recurrent_state", (AGENTS,)),
        ("LSTMModule", {"in_key": CODE, "out_key": CODE}, "recurrent_state_c", (AGENTS,)),
        ("GRUModule", {"in_keys": ["a", STATE], "out_keys": ["b", ("next", *STATE)]}, STATE, (3,)),
        ("GRUModule", {"in_key": "embedding", "out_key": "code"}, "recurrent_state", ()),
    ],
)
def test_the_primer_finds_the_agents(kind, keys, state, shape):
    primer = getattr(safe, kind)(FEATURES, SIZE, **keys).make_tensordict_primer()
    env = TransformedEnv(Skirmish(), Compose(InitTracker(), primer))
    assert env.reset()[state].shape == (2, *shape, 1, SIZE)  # before anything has read the specs
    check_env_specs(env)
    assert env.rollout(2, break_when_any_done=False)[state].shape == (2, 2, *shape, 1, SIZE)


class Respawning(Skirmish):
    """It restarts single agents itself."""

    def __init__(self):
        super().__init__()
        self.observation_spec["is_init"] = Categorical(2, (2, AGENTS, 1), dtype=torch.bool)

    def observe(self, alive):
        return super().observe(alive).set("is_init", torch.rand(2, AGENTS, 1) < 0.3)


def test_training_sees_what_collection_saw_where_single_agents_restart():
    policy, _ = build("QMixer", gru := memory())
    env = TransformedEnv(Respawning(), gru.make_tensordict_primer())
    data = env.rollout(8, policy, break_when_any_done=False)
    data["is_init"] |= data["next", "done"].roll(1, 1).unsqueeze(-1)
    with set_recurrent_mode(True):
        close(gru(data.exclude(CODE))[CODE], data[CODE], 1e-12)


def test_it_collects_from_pettingzoo_whose_agents_have_flags_of_their_own():
    game = pytest.importorskip("pettingzoo.classic.rps_v2").parallel_env(max_cycles=3)
    env = PettingZooWrapper(game, group_map={"agents": game.possible_agents}, use_mask=True)
    gru = safe.GRUModule(SIZE, 3, in_keys=[CODE, STATE], out_keys=[CODE, ("next", *STATE)])
    embed = reads(lambda one_hot: one_hot[..., :SIZE].double(), SEEN, CODE)
    act = reads(lambda code: code.argmax(-1), CODE, ("agents", "action"))
    policy = TensorDictSequential(embed, gru, act)
    env = TransformedEnv(env, Compose(InitTracker(), gru.make_tensordict_primer()))
    data = next(iter(Collector(env, policy, frames_per_batch=7)))
    assert data["is_init"].sum() == 3 and data[STATE].shape == (7, 2, 1, 3)
    with set_recurrent_mode(True):
        close(policy(data.clone())[CODE], data[CODE], 1e-12)
