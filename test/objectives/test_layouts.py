"""Whose an input is, flags of any dtype, and time along any dimension."""

import pytest
import torch
from tensordict import LazyStackedTensorDict, TensorDict
from tensordict.nn import TensorDictModule

import torchrl_safe as safe
from builders.batches import act, batch, estimates, outcome, q_batch, state, team_q_batch
from builders.networks import masked_actor, mlp, reads
from builders.q_learning import build_dqn, build_qmix, build_sac
from support import ACTIONS, NAN, assert_same, close, padded, results, since, stock, twins
from torchrl_safe.testing import assert_no_leak, find_leaks

pytestmark = pytest.mark.usefixtures("device", "float64")

ALIVE = ("agents", "alive")


def team(**others):
    """One step of three agents, of which the second is dead."""
    agents = state((1, 3)).update(estimates((1, 3))).set("alive", torch.tensor([[1, 0, 1]]).bool())
    data = TensorDict(agents=agents, batch_size=1).update(estimates((1, 3))).update(others)
    return act(masked_actor(safe, group=("agents",)), data)


def seen_by_the_critic(data, key, **options):
    seen = []

    def critic(x):
        seen.append(x)
        return torch.zeros(1, 3, 1)

    values = TensorDictModule(critic, [key], ["state_value"])
    loss = safe.ClipPPOLoss(
        masked_actor(safe, group=("agents",)), values, loss_mask_key=ALIVE, **options
    )
    loss(data)
    return seen[0]


def test_another_team_of_the_same_size_is_shared():
    enemies = TensorDict(observation=torch.tensor([[[1], [NAN], [1]]]), batch_size=(1, 3))
    seen = seen_by_the_critic(team(enemies=enemies), ("enemies", "observation"))
    torch.testing.assert_close(seen, enemies["observation"], equal_nan=True)


@pytest.mark.parametrize("size", [3, 4])
def test_another_team_of_unlike_members_is_shared(size):
    members = [TensorDict(x=torch.ones(1, 1 + n), batch_size=1) for n in range(size)]
    data = team().set("enemies", LazyStackedTensorDict(*members, stack_dim=1))
    seen = seen_by_the_critic(data, "enemies")
    assert all(member["x"].all() for member in seen.unbind(1))


def test_where_only_a_shape_could_tell_it_asks_for_agent_keys():
    data = team(image=torch.ones(1, 3, 4, 4))
    data["agents"].batch_size = (1,)
    with pytest.raises(ValueError, match="Pass `agent_keys`"):
        seen_by_the_critic(data, "image")
    assert seen_by_the_critic(data, "image", agent_keys=["agents"]).all()


def test_agent_keys_may_name_an_entry_outside_the_group():
    data = team(energy=torch.tensor([[1, NAN, 1]]))
    seen = seen_by_the_critic(data, "energy", agent_keys=["agents", "energy"])
    assert seen.tolist() == [[1, 0, 1]]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("agents", "must be None or a list"),
        (["agent"], "`agent_keys` entry 'agent' is not"),
        (["agents", "wide"], r"covers \('wide',\), of shape \(1, 7\)"),
    ],
)
def test_bad_agent_keys(keys, message):
    with pytest.raises((ValueError, KeyError), match=message):
        seen_by_the_critic(team(wide=torch.ones(1, 7)), "wide", agent_keys=keys)


def test_a_losss_estimator_gets_its_agent_keys():
    loss = build_dqn(safe, agent_keys=["agents"])
    assert loss.value_estimator.agent_keys == ["agents"]
    loss.agent_keys = ["team"]
    assert loss.value_estimator.agent_keys == ["team"]


def test_the_audit_follows_the_same_rule():
    enemies = TensorDict(x=torch.ones(1, 3, 2), batch_size=(1, 3))
    data = team(enemies=enemies, image=torch.ones(1, 3, 4, 4)).select("enemies", "image", "agents")

    def total(data):
        return data["enemies", "x"].sum() + data["image"].sum()

    assert_no_leak(total, data, ALIVE)
    data["agents"].batch_size = (1,)
    assert_no_leak(total, data, ALIVE, agent_keys=["agents"])
    assert {x.input for x in find_leaks(total, data, ALIVE, agent_keys=["image"])} == {"image"}


@pytest.mark.parametrize("name", ["GAE", pytest.param("MultiAgentGAE", marks=since(13))])
def test_a_terminal_observation_is_not_lent_to_the_others(name):
    def run(shifted):
        def step(alive, observation):
            agents = TensorDict(alive=alive, observation=observation, batch_size=(1, 3, 2))
            return TensorDict(agents=agents, batch_size=(1, 3))

        alive = torch.tensor([[[1, 1], [0, 1], [0, 1]]]).bool()
        later = torch.ones(1, 3, 2, 1)
        later[0, 0, 0] = 100
        data = step(alive, torch.ones(1, 3, 2, 1)).set("next", step(alive, later))
        ends = torch.zeros(1, 3, 2, 1, dtype=torch.bool)
        data["next"].update({"reward": ends.double(), "done": ends, "terminated": ends})
        critic = reads(
            lambda x: x.sum(-2, True).expand_as(x), ("agents", "observation"), "state_value"
        )
        options = {"value_network": critic, "shifted": shifted, "loss_mask_key": ALIVE}
        return getattr(safe, name)(gamma=0.5, lmbda=1, **options)(data)

    found = run(shifted=True)
    assert found["state_value"][0, :, 1, 0].tolist() == [2, 1, 1]
    close(found["advantage"], run(shifted=False)["advantage"], 0)


@pytest.mark.parametrize("name", ["GAE", "TDLambdaEstimator"])
@pytest.mark.parametrize("has_padding", [False, True])
def test_shifted_along_the_first_dimension(name, has_padding):
    critic = reads(mlp(1), "observation", "state_value")
    data = state((5, 3)).set("next", state((5, 3)).update(outcome((5, 3))))
    data["next", "observation"][:-1] = data["observation"][1:]
    options = {"gamma": 0.9, "lmbda": 0.8, "value_network": critic, "vectorized": False}
    rows = 3 if has_padding else 5
    expected = getattr(stock, name)(**options)(data[:rows].transpose(0, 1).clone())["advantage"]
    data = padded(data, (torch.arange(5) < rows)[:, None].expand(5, 3)) if has_padding else data
    found = getattr(safe, name)(shifted=True, time_dim=0, **options)(data)["advantage"]
    close(found[:rows], expected.transpose(0, 1))


DTYPES = [torch.uint8, torch.int8, torch.int64, torch.float32]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["GAE", "TD1Estimator"])
def test_flags_of_any_dtype_in_an_estimator(name, dtype):
    ones, ends = torch.ones(4, 1), torch.tensor([[0], [0], [1], [0]], dtype=dtype)
    later = {"reward": ones, "state_value": ones, "done": ends, "terminated": ends}
    data = TensorDict(state_value=0 * ones, next=later, batch_size=4)
    options = {"lmbda": 1} if name == "GAE" else {}
    found = getattr(safe, name)(gamma=0.5, value_network=None, **options)(data)["value_target"]
    assert found.flatten().tolist() == ([2.5, 2, 1, 1.5] if name == "GAE" else [1.75, 1.5, 1, 1.5])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_flags_of_any_dtype_in_a_loss(dtype):
    foreign = build_dqn(safe)
    foreign.make_value_estimator(stock.TD1Estimator(gamma=0.9, value_network=None))
    qmix, teams = build_qmix(safe, loss_mask_key=ALIVE), team_q_batch()
    for step in (teams, teams["next"]):
        step[ALIVE] = torch.rand(8, 3) < 0.6
    cases = [(build_sac(safe), batch(masked_actor(safe))), (foreign, q_batch()), (qmix, teams)]
    for loss, data in cases:
        data = padded(data, [True] * 6 + [False] * 2)
        flags = {("next", key): data["next", key].to(dtype) for key in ("done", "terminated")}
        assert_same(results(loss, data.copy().update(flags)), results(loss, data), tol=0)


@pytest.mark.parametrize("rates", [{"gamma": -0.1, "lmbda": 0.9}, {"gamma": 0.9, "lmbda": -0.1}])
def test_a_negative_rate_is_refused(rates):
    message = f"`{min(rates, key=rates.get)}` must be 0 or more"
    with pytest.raises(ValueError, match=message):
        safe.GAE(value_network=None, **rates)
    with pytest.raises(ValueError, match=message):
        build_dqn(safe).make_value_estimator(stock.ValueEstimators.TDLambda, **rates)


def test_a_mixer_reads_what_the_agents_network_has_written():
    def make(library):
        loss = build_qmix(library)
        keys = [("agents", name) for name in ("chosen_action_value", "action_value", "action")]
        mixer = TensorDictModule(
            lambda each, q, action: each.sum(-2) * (q.mean((-1, -2)) + action.sum(-1))[..., None],
            keys,
            ["chosen_action_value"],
        )
        options = {"action_space": "categorical", "delay_value": False}
        return library.QMixerLoss(loss.local_value_network, mixer, **options)

    ours, theirs = twins(make)
    data = team_q_batch(legal=1).set(("agents", "action_value"), torch.randn(8, 3, ACTIONS))
    assert_same(results(ours, data), results(theirs, data), tol=1e-7)


@pytest.mark.parametrize("poison", [NAN, torch.inf])
def test_the_state_of_a_step_in_which_no_agent_can_act(poison):
    ours, theirs = twins(build_qmix)
    data = team_q_batch()
    data["agents", "action_mask"][0], data["state"][0] = False, poison
    assert_same(results(ours, data), results(theirs, data[1:]))


@pytest.mark.parametrize("fill", ["zeros", "skip"])
def test_the_temperatures_term_of_discrete_sac(fill, device):
    loss, log_prob = build_sac(safe, target_entropy="auto", fill=fill), -torch.rand(8)
    whole = batch(loss.actor_network, legal=1)
    close(loss.alpha_loss(log_prob), build_sac(stock, target_entropy="auto").alpha_loss(log_prob))

    loss.log_alpha.data.fill_(0.3)
    keep = [True, False] * 4
    for data in (batch(loss.actor_network), padded(whole, keep)):
        log_prob = loss.actor_loss(data)[1]["log_prob"]
        with pytest.raises(TypeError, match="`alpha_loss` got no `tensordict`"):
            loss.alpha_loss(log_prob)
        rows = 4 if "collector" in data else 8
        close(loss.alpha_loss(log_prob, data).sum() / rows, loss(data)["loss_alpha"], 1e-12)
