"""`cooperative`: against sums done by hand, stock TorchRL on the team alone, and poison."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictSequential
from torch import nn

import torchrl_safe as safe
from builders.batches import q_batch, team_q_batch
from builders.networks import masked_actor, mlp, reads
from builders.own_estimators import OwnTD0
from builders.q_learning import build_qmix as qmix
from builders.teams import ALIVE, OBSERVATION, Central, transitions
from builders.teams import build_cooperative as build
from support import FEATURES, MASK, NAN, assert_same, close, results, since, stock
from torchrl_safe.testing import assert_no_leak

pytestmark = pytest.mark.usefixtures("device", "float64")

T, F = True, False
ESTIMATORS = ["GAE", "TD0Estimator", "TD1Estimator", "TDLambdaEstimator"]
every_estimator = pytest.mark.parametrize("name", ESTIMATORS)


def estimator(name, library=safe, gamma=0.9, lmbda=0.8, value_network=None, **options):
    rates = {"gamma": gamma} | ({} if name.startswith(("TD0", "TD1")) else {"lmbda": lmbda})
    if library is safe:
        options = {"loss_mask_key": ALIVE, "cooperative": True} | options
    return getattr(library, name)(value_network=value_network, **rates, **options)


def episode(alive, reward, value=0.0, next_value=0.0, next_alive=None, **flags):
    """`[1, time, agents]`. Whatever belongs to an absent agent is NaN."""
    alive = torch.tensor([alive])

    def each(x):
        x = torch.tensor(x) if isinstance(x, list) else torch.full((1, 1), x)
        x = x.view(len(x), -1).expand(alive.shape).unsqueeze(-1)
        return x.where(alive.unsqueeze(-1), True if x.dtype == torch.bool else NAN)

    flags = {"terminated": flags.get("done", False), "done": False} | flags
    later = {"reward": reward, "state_value": next_value} | flags
    data = TensorDict({"state_value": each(value)}, alive.shape[:2])
    data["agents"] = TensorDict(alive=alive, batch_size=alive.shape)
    data["next"] = {key: each(x) for key, x in later.items()}
    return data if next_alive is None else data.set(("next", ALIVE), torch.tensor([next_alive]))


def targets(name, data, **options):
    return estimator(name, **{"gamma": 1, "lmbda": 1} | options)(data)["value_target"][0, ..., 0]


@pytest.mark.parametrize("name", ["GAE", "TD1Estimator", "TDLambdaEstimator"])
@pytest.mark.parametrize(("cooperative", "first"), [(T, [10, 10]), (F, [10, 0]), (None, [10, 0])])
def test_one_who_dies_is_credited_with_the_teams_win(name, cooperative, first):
    data = episode([[T, T], [T, F]], [0.0, 10.0], done=[[F, T], [T, T]])
    close(targets(name, data, cooperative=cooperative), [first, [10, 0]])


@every_estimator
@pytest.mark.parametrize(
    "told",
    [
        {"done": [[F, F, T], [T, T, T]]},
        {"done": [F, T], "next_alive": [[T, T, F], [F, F, F]]},
        {"done": [F, T]},
    ],
    ids=["terminated", "next mask", "following step"],
)
def test_the_absent_have_the_mean_of_those_that_are_there(name, told):
    value, reward = [[0.0, 0, 0], [2, 4, 0]], [[1.0, 1, 1], [10, 10, 0]]
    data = episode([[T, T, T], [T, T, F]], reward, value, [[2, 4, NAN], [NAN] * 3], **told)
    lmbda = {"TD0Estimator": 0, "TD1Estimator": 1}.get(name, 0.5)
    first = [1 + (1 - lmbda) * v + lmbda * r for v, r in [(2, 10), (4, 10), (3, 10)]]
    close(targets(name, data, lmbda=0.5), [first, [10, 10, 0]])


@every_estimator
@pytest.mark.parametrize(
    ("told", "expected"),
    [
        ({"terminated": [[F, F, F]], "next_alive": [[F, F, F]]}, [2, 4, 9]),
        ({"terminated": [[F, F, T]], "next_alive": [[F, F, F]]}, [2, 4, 3]),
        ({"terminated": [[F, F, F]], "next_alive": [[T, T, F]]}, [2, 4, 3]),
        ({"terminated": [[T, T, T]], "next_alive": [[T, T, T]]}, [0, 0, 0]),
        ({"terminated": [[F, F, F]], "next_alive": [[T, T, F]], "done": [[F, F, T]]}, [2, 4, 9]),
        ({"terminated": [[F, F, F]], "next_alive": [[F, F, F]], "done": [[F, F, F]]}, [0, 0, 0]),
    ],
    ids=["all truncated", "one terminated", "one masked", "over", "one truncated", "wiped out"],
)
def test_those_who_are_merely_truncated_are_there(name, told, expected):
    data = episode([[T, T, T]], 0.0, 0.0, [[2.0, 4, 9]], **{"done": [[T, T, T]]} | told)
    close(targets(name, data), [expected])


@pytest.mark.parametrize("name", ["GAE", "TD1Estimator", "TDLambdaEstimator"])
@pytest.mark.parametrize("middle", [[T, F], [F, T]], ids=["comes back", "takes over"])
def test_whoever_is_there_gets_the_whole_return(name, middle):
    value = [[5.0, 7], [11, 13], [17, 19], [23, 29]]
    alive = [[T, T], [T, F], middle, [T, T]]
    data = episode(alive, [1.0, 2, 4, 8], value, [*value[1:], [0, 0]], done=[F, F, F, T])
    close(targets(name, data), torch.tensor([[15], [14], [12], [8]]) * torch.tensor(alive))


@pytest.mark.parametrize("name", ["GAE", "TD1Estimator", "TDLambdaEstimator"])
def test_one_who_is_truncated_alone_gets_the_whole_return(name):
    alive, value = [[T, T], [T, F]], [[5.0, 7], [11, 13]]
    ends = {"done": [[F, T], [T, F]], "terminated": [[F, F], [T, F]]}
    data = episode(
        alive, [1.0, 2], value, [[11.0, 13], [0, 0]], next_alive=[[T, F], [F, F]], **ends
    )
    close(targets(name, data), [[3, 3], [2, 0]])


def test_a_replay_samples_neighbours_say_nothing_of_deaths():
    data = episode([[T, T], [T, F]], 0.0, 0.0, [[2.0, 4], [2, 4]])[0]
    close(estimator("TD0Estimator", gamma=1)(data.copy())["value_target"][0, :, 0], [2, 4])
    named = data.clone().refine_names("time")  # as a shuffled rollout still is
    close(estimator("TD0Estimator", gamma=1)(named)["value_target"][0, :, 0], [2, 4])
    close(estimator("TD0Estimator", gamma=1)(data[None])["value_target"][0, 0, :, 0], [2, 2])


def battles(shape=(3, 12), agents=4):
    """A team's own steps, padded, and the same for agents that come and go. One always stays."""
    terminated = torch.rand(*shape, 1) < 0.1
    ends = {"terminated": terminated, "done": terminated | (torch.rand(*shape, 1) < 0.1)}
    state = torch.randn(shape[0], shape[1] + 1, FEATURES)
    team = TensorDict({"state": state[:, :-1]}, shape)
    team["next"] = {"state": state[:, 1:], "reward": torch.randn(*shape, 1), **ends}
    alive = (torch.rand(*shape, agents) < 0.6).index_fill(-1, torch.tensor(1), True)
    data = team.clone().set("agents", TensorDict(alive=alive, batch_size=alive.shape))
    for key in ("reward", "done", "terminated"):
        x = team["next", key].unsqueeze(-2)
        data["next", key] = x.where(alive.unsqueeze(-1), NAN if key == "reward" else ~x)
    return team, data.set(MASK, (torch.arange(shape[1]) < 9).expand(shape))


def one_value_for_all(net, agents=4):
    return reads(
        lambda x: net(x).unsqueeze(-2).repeat_interleave(agents, -2), "state", "state_value"
    )


@every_estimator
@pytest.mark.parametrize(
    "options", [{}, {"fill": "copy"}, {"fill": "skip"}, {"shifted": True}, {"time_dim": 0}], ids=str
)
def test_with_one_value_for_all_each_gets_stocks_result_for_the_team(name, options):
    (team, data), net = battles(), mlp(1)
    theirs = estimator(name, stock, value_network=reads(net, "state", "state_value"))
    expected, alive = theirs(team[:, :9]), data[ALIVE][:, :9].unsqueeze(-1)
    call = {"time_dim": options["time_dim"]} if "time_dim" in options else {}
    built = {key: x for key, x in options.items() if key not in call}
    ours = estimator(name, value_network=one_value_for_all(net), **built)
    found = ours(data.transpose(0, 1), **call).transpose(0, 1) if call else ours(data)
    for key in ("advantage", "value_target"):
        close(found[key][:, :9], expected[key].unsqueeze(-2) * alive, 1e-6)
        assert not found[key][:, 9:].any()


@pytest.mark.parametrize("option", ["auto_reset_env", "steps_to_next_obs"])
def test_gaes_other_options_hold_for_the_absent_too(option):
    (team, data), net = battles(), mlp(1)
    options = {option: True} if option == "auto_reset_env" else {}
    for x in (team, data):
        x["next", "truncated"] = x["next", "done"] & ~x["next", "terminated"]
    if not options:
        team[option] = torch.randint(1, 4, (*team.shape, 1))
        data[option] = team[option].unsqueeze(-2) * data[ALIVE].unsqueeze(-1)
    alone = reads(net, "state", "state_value")
    expected = estimator("GAE", value_network=alone, loss_mask_key=None, cooperative=F, **options)
    expected = expected(team)["advantage"].unsqueeze(-2) * data[ALIVE].unsqueeze(-1)
    ours = estimator("GAE", value_network=one_value_for_all(net), loss_mask_key=ALIVE, **options)
    close(ours(data.exclude(MASK))["advantage"], expected)


def test_vtrace_on_policy_gives_the_teams_return():
    (team, data), net = battles(), mlp(1)
    actor = masked_actor(safe, group=("agents",))
    data["agents"].update(q_batch(data[ALIVE].shape).select("observation", "action_mask"))
    with torch.no_grad():
        actor(data)
    options = {"actor_network": actor, "loss_mask_key": ALIVE, "cooperative": True}
    ours = safe.VTrace(gamma=0.9, value_network=one_value_for_all(net), **options)
    ours.set_keys(sample_log_prob=("agents", "action_log_prob"))
    theirs = estimator("TD1Estimator", stock, value_network=reads(net, "state", "state_value"))
    expected = theirs(team)["value_target"].unsqueeze(-2) * data[ALIVE].unsqueeze(-1)
    close(ours(data.exclude(MASK))["value_target"], expected)


def with_the_teams_signals(team, data):
    return data.update({"next": team["next"].select("reward", "done", "terminated")})


@since(13)
def test_multi_agent_gae_takes_the_teams_reward_and_flags():
    (team, data), net = battles(), mlp(1)
    ours = estimator("MultiAgentGAE", value_network=one_value_for_all(net), cooperative=None)
    theirs = estimator("GAE", stock, value_network=reads(net, "state", "state_value"))
    found = ours(with_the_teams_signals(team, data).exclude(MASK))["advantage"]
    close(found, theirs(team)["advantage"].unsqueeze(-2) * data[ALIVE].unsqueeze(-1))


OURS = [
    "ClipPPOLoss",
    "A2CLoss",
    "DiscreteSACLoss",
    "DQNLoss",
    "DiscreteCQLLoss",
    "DiscreteIQLLoss",
]
DROP_INS = [pytest.param(x, marks=since(14)) for x in ("TD3Loss", "IQLLoss", "SACLoss", "DDPGLoss")]


@pytest.mark.parametrize("name", OURS + DROP_INS)
def test_a_loss_reads_nothing_of_one_who_has_just_died(name):
    loss, data = build(name), transitions(name)
    assert loss.value_estimator.cooperative and ("next", *ALIVE) in loss.in_keys
    expected = results(loss, data)
    data["next", OBSERVATION][~data["next", ALIVE]] = NAN
    assert_same(results(loss, data), expected, tol=0)
    if name in ("ClipPPOLoss", "DiscreteSACLoss", "DQNLoss", "DDPGLoss"):
        assert_no_leak(loss, data, ALIVE)


@pytest.mark.parametrize("name", [*OURS[2:], *DROP_INS])
@pytest.mark.parametrize("told", ["terminated", "next mask", "following step"])
def test_among_equals_a_death_changes_nothing(name, told, monkeypatch):
    """With one next state for all, the survivors' mean is what the dead would have had."""
    data = transitions(name)
    later = data["next", "agents"]
    for key in {"observation", "action_mask"} & set(later.keys()):
        later[key] = later[key][:, :, :1].expand_as(later[key])
    has_died = ~later["alive"].unsqueeze(-1)
    marked = data.clone().update({"next": {"agents": {"terminated": has_died, "done": has_died}}})
    given = {"terminated": marked, "next mask": data}.get(told, data)
    given = given if told == "next mask" else given.exclude(("next", ALIVE))

    unmarked = data.exclude(("next", ALIVE))  # so that each bootstraps from its own next state

    def zeros(shape, dtype, device):
        return torch.zeros(shape, dtype=dtype, device=device)

    def outcome(cooperative, batch):
        torch.manual_seed(1)
        loss = build(name, cooperative, mlp)
        return results(loss, batch if told == "following step" else batch.flatten())

    monkeypatch.setattr("torch.distributions.normal._standard_normal", zeros)  # so one action too
    assert_same(outcome(True, given), expected := outcome(False, unmarked), ["next_state_value"])
    with pytest.raises(AssertionError):
        assert_same(outcome(False, marked), expected, ["next_state_value"])


@pytest.mark.parametrize("name", ["DQNLoss", "DiscreteCQLLoss", "DiscreteIQLLoss"])
def test_an_agent_with_no_legal_action_is_not_taken_for_dead(name):
    """With nobody absent, a shared return is each agent's own."""
    data, found = transitions(name), []
    data[ALIVE][:] = data["next", ALIVE][:] = True
    data["agents", "action_mask"][:, 2, 1] = data["next", "agents", "action_mask"][:, 1, 1] = False
    for cooperative in (True, False):
        torch.manual_seed(1)
        found.append(results(build(name, cooperative, mlp), data))
    assert_same(*found)


@pytest.mark.parametrize("fill", ["zeros", "skip"])
def test_an_n_step_target_reads_who_is_there_that_many_steps_later(fill):
    later = [[2.0, 4], [2, NAN], [2, NAN], [2, NAN]]
    data = episode([[T, T], [T, T], [T, F], [T, F]], 0.0, 0.0, later)
    data["next", "reward"].zero_()  # the team's, which a death does not stop
    data["next", "over"] = torch.zeros(1, 4, 1, dtype=torch.bool)
    data = safe.MultiStep(1.0, 2, done_key="over", done_keys=[])(data)
    close(targets("TD0Estimator", data, fill=fill), [[2, 2], [2, 2], [2, 0], [2, 0]])


def test_c51_gives_the_dead_the_mixture_of_the_survivors():
    support, table = torch.tensor([0.0, 1, 2]), nn.Embedding(3, 3)
    now = torch.tensor([0.2, 0.3, 0.5]).log()
    table.weight.data = torch.stack([now, torch.tensor([99.0, 0, 0]), torch.tensor([0, 0, 99.0])])
    net = nn.Sequential(table, nn.Unflatten(-1, (3, 1)))
    actor = safe.DistributionalQValueActor(
        net, support, action_space="categorical", action_mask_key="legal"
    )
    options = {
        "loss_mask_key": "alive",
        "agent_keys": ["observation", "legal"],
        "reduction": "none",
    }
    loss = safe.DistributionalDQNLoss(actor, gamma=1.0, delay_value=False, **options)
    zeros, ends = torch.zeros(1, 3, dtype=torch.long), torch.tensor([[[F], [F], [T]]])
    data = TensorDict(observation=zeros, action=zeros, alive=zeros == 0, batch_size=1)
    data["next"] = {"observation": torch.tensor([[1, 2, 0]]), "reward": 0.0 * ends, "done": ends}
    data["legal"] = data["next", "legal"] = ends | True
    close(loss(data)["loss"], -now[None, [0, 2, 0]])
    loss.make_value_estimator(cooperative=True)
    close(loss(data)["loss"], -torch.stack([now[0], now[2], (now[0] + now[2]) / 2])[None])
    data["next", "legal"] = torch.tensor([[[T], [F], [T]]])
    data["next", "observation"][0, 0] = 2  # and the second agent, which cannot act, is worth 0
    close(loss(data)["loss"], -now[None, [2, 0, 2]])


def test_a_mixers_return_is_the_teams_already():
    loss, data = qmix(safe, loss_mask_key=ALIVE), team_q_batch((2, 4))
    data[ALIVE] = torch.rand(2, 4, 3) < 0.6
    expected = results(loss, data)
    loss.make_value_estimator(gamma=0.9, cooperative=True)
    assert_same(results(loss, data), expected, tol=0)


def test_it_compiles_whole(pytestconfig):
    data = episode([[T, T], [T, F]], [0.0, 10.0], done=[F, T], next_alive=[[T, F], [F, F]])
    gae, backend = estimator("GAE", gamma=1, lmbda=1), pytestconfig.getoption("backend")
    found = torch.compile(gae, fullgraph=True, backend=backend)(data)
    close(found["advantage"][0, ..., 0], [[10, 10], [10, 0]])


@pytest.mark.parametrize("mask", [ALIVE, None])
def test_a_recurrent_critic_reads_nothing_of_one_who_has_just_died(mask):
    memory, features = ("agents", "memory"), ("agents", "features")
    gru = safe.GRUModule(
        FEATURES,
        FEATURES,
        in_keys=[OBSERVATION, memory, "is_init"],
        out_keys=[features, ("next", *memory)],
        default_recurrent_mode=True,
    )
    critic = TensorDictSequential(gru, reads(Central(1), features, "state_value"))
    gae = estimator("GAE", value_network=critic, loss_mask_key=mask)
    gae.set_keys(**{key: ("agents", key) for key in ("reward", "done", "terminated")})
    data = transitions("GAE")
    for step in (data, data["next"]):
        step["is_init"] = torch.zeros(2, 4, 1, dtype=torch.bool)
        step[memory] = torch.zeros(2, 4, 3, 1, FEATURES)
    has_died = ~data["next", ALIVE]
    data["next", "agents", "terminated"] = data["next", "agents", "done"] = has_died.unsqueeze(-1)
    expected = gae(data.clone())["advantage"]
    data["next", OBSERVATION][has_died] = 1000
    close(gae(data)["advantage"], expected, 0)


def test_what_cannot_be_honoured_is_refused():
    with pytest.raises(TypeError, match="`cooperative` must be True, False or None, found 'yes'"):
        estimator("GAE", cooperative="yes")
    with pytest.raises(TypeError, match="`cooperative` needs one of torchrl_safe's estimators"):
        build("DQNLoss").make_value_estimator(
            OwnTD0(gamma=0.9, value_network=None), cooperative=True
        )


@since(13)
def test_agents_among_the_batchs_dimensions_are_refused():
    data = battles()[0].update({"state_value": torch.ones(3, 12, 1)})
    data["next", "state_value"] = data["state_value"]
    with pytest.raises(ValueError, match="`cooperative` needs the agents right after the batch"):
        estimator("MultiAgentGAE", agent_dim=0, loss_mask_key=None)(data)


def two_agents(alive):
    """Steps without rewards, whose next values are 0 for the first agent and 4 for the second."""
    alive = torch.tensor(alive).bool()
    later = {"alive": alive, "reward": torch.zeros(len(alive), 2, 1)}
    later |= {
        "done": later["reward"] != 0,
        "state_value": later["reward"] + torch.tensor([[0], [4]]),
    }
    return TensorDict({"alive": alive, "next": later}, len(alive))


def one_step_targets(data):
    options = {"value_network": None, "loss_mask_key": "alive", "cooperative": True}
    return safe.TD0Estimator(gamma=1.0, **options).value_estimate(data)[..., 0]


def test_a_shuffled_sample_that_is_still_named_time_goes_by_its_next_mask():
    data = two_agents([[1, 1], [1, 0]]).refine_names("time")
    assert one_step_targets(data).tolist() == [[0, 4], [0, 0]]


@pytest.mark.parametrize("device", ["cpu"], indirect=True)  # on CUDA it would end the context
def test_sums_that_stop_at_each_agents_death_are_refused():
    data = two_agents([[1, 1], [1, 0]]).set("steps_to_next_obs", torch.tensor([[2, 1], [1, 1]]))
    with pytest.raises(RuntimeError, match="Give MultiStep the team's reward"):
        one_step_targets(data)
