"""`[batch, time, agent]` data, under a mask for each step or for each agent."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

import torchrl_safe as safe
from builders.batches import act, estimates, outcome, state
from builders.networks import masked_actor, mlp, reads, sampler
from builders.teams import build
from support import (
    ACTIONS,
    FEATURES,
    MASK,
    VERSION,
    assert_same,
    close,
    needs_new,
    padded,
    results,
    since,
    stock,
    twins,
)
from torchrl_safe.testing import assert_no_leak

pytestmark = pytest.mark.usefixtures("device", "float64")

SHAPE = (2, 5, 3)
ALIVE = ("agents", "alive")
NAMES = ["ClipPPOLoss", "KLPENPPOLoss", "DiscreteSACLoss"] + (
    [] if VERSION < 13 else ["MAPPOLoss", "IPPOLoss"]
)
PER_COLUMN = ["ESS", "explained_variance", "kl"]


def team_batch():
    later = TensorDict({"agents": state(SHAPE).update(outcome(SHAPE))}, SHAPE[:2])
    data = TensorDict({"agents": state(SHAPE).update(estimates(SHAPE)), "next": later}, SHAPE[:2])
    return act(masked_actor(safe, group=("agents",)), data.set(ALIVE, torch.rand(SHAPE) < 0.6))


@pytest.mark.parametrize("name", NAMES)
def test_nothing_masked_and_padded_steps(name):
    ours, theirs = twins(lambda library: build(library, name))
    data = team_batch()
    assert_same(results(ours, data), results(theirs, data))
    keep = (torch.arange(5) < 3).expand(2, 5)
    assert_same(results(ours, padded(data, keep)), results(theirs, data[:, :3]), skip=PER_COLUMN)
    assert_no_leak(ours, padded(data, keep), MASK)


@pytest.mark.filterwarnings("ignore:You requested advantage normalization")
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("is_grouped", [True, False])
def test_dead_agents_equal_stock_on_the_living(name, is_grouped):
    options = (
        {}
        if "SAC" in name
        else {"normalize_advantage": True, "normalize_advantage_exclude_dims": ()}
    )
    ours, theirs = twins(lambda library: build(library, name, **options))
    ours.loss_mask_key = ALIVE
    data = team_batch()
    alive = data[ALIVE]
    living = {"agents": data["agents"][alive], "next": {"agents": data["next", "agents"][alive]}}
    expected = results(theirs, TensorDict(living, [alive.sum()]))
    if not is_grouped:
        data["agents"].batch_size = data["next", "agents"].batch_size = SHAPE[:2]
        ours.agent_keys = ["agents"]
    assert_same(results(ours, data), expected, skip=PER_COLUMN)
    assert_no_leak(ours, data, ALIVE)


@pytest.mark.parametrize("is_grouped", [True, False])
def test_a_global_state_as_long_as_the_team_is_not_cleared_by_agent(is_grouped):
    seen = []

    def critic(state):
        seen.append(state)
        return state.unsqueeze(-1)

    values = TensorDictModule(critic, ["state"], ["state_value"])
    loss = safe.ClipPPOLoss(masked_actor(safe, group=("agents",)), values, loss_mask_key=ALIVE)
    data = team_batch().update(estimates(SHAPE)).set("state", torch.randn(SHAPE))
    data[ALIVE][0, 0] = False
    if not is_grouped:
        data["agents"].batch_size, loss.agent_keys = SHAPE[:2], ["agents"]
    loss(data)
    close(seen[0], data["state"] * data[ALIVE].any(-1, keepdim=True), 0)


def test_a_team_advantage_counts_while_any_agent_lives():
    loss = build(safe, "ClipPPOLoss", normalize_advantage=True, loss_mask_key=ALIVE)
    loss.set_keys(advantage="team")
    data = team_batch().set("team", torch.randn(2, 5, 1))
    data[ALIVE][0, :2] = False
    found = loss(data)["loss_objective"]
    counted = data["team"][data[ALIVE].any(-1)]
    scaled = (data["team"] - counted.mean()) / counted.std()
    loss.normalize_advantage = False
    close(found, loss(data.set("team", scaled.unsqueeze(-2).expand(*SHAPE, 1)))["loss_objective"])


@pytest.mark.parametrize("name", ["ClipPPOLoss", "DiscreteSACLoss"])
def test_a_centralised_critic(name):
    def centralised(library):
        outputs = ACTIONS if "SAC" in name else 1
        net = stock.MultiAgentMLP(
            FEATURES, outputs, 3, centralized=True, share_params=False, num_cells=[8]
        )
        return build(library, name, net)

    ours, theirs = twins(centralised)
    data = team_batch()
    for key in ("done", "terminated"):  # the team ends together
        data["next", "agents", key] = data["next", "agents", key][:, :, :1].expand(*SHAPE, 1)
    assert_same(results(ours, data), results(theirs, data))
    ours.loss_mask_key = ALIVE
    assert_no_leak(ours, data, ALIVE)


@since(13)
@pytest.mark.parametrize(
    ("name", "norm"), [("MAPPOLoss", "PopArtValueNorm"), ("IPPOLoss", "RunningValueNorm")]
)
def test_value_norm_learns_from_valid_steps_only(name, norm):
    ours, theirs = twins(
        lambda lib: build(lib, name, value_norm=getattr(stock, norm)(), clip_value=0.2)
    )
    data, keep = team_batch(), (torch.arange(5) < 3).expand(2, 5)
    assert_same(results(ours, padded(data, keep)), results(theirs, data[:, :3]), PER_COLUMN, 1e-7)
    theirs.load_state_dict(ours.state_dict(), strict=True)
    ours.load_state_dict(theirs.state_dict(), strict=True)
    assert_same(results(ours, data), results(theirs, data), tol=1e-7)
    ours.loss_mask_key = ALIVE
    assert_no_leak(ours, data, ALIVE)
    ours.value_norm = getattr(stock, norm)(shape=(3, 1))
    with pytest.raises(ValueError, match="shape=1"):
        ours(data)


@needs_new
@pytest.mark.parametrize(
    "options", [{}, {"average_gae": True}, {"average_gae": True, "group_key": "task"}], ids=str
)
def test_multi_agent_gae(options):
    def make(library):
        critic = reads(mlp(1), ("agents", "observation"), "state_value")
        return library.MultiAgentGAE(gamma=0.9, lmbda=0.8, value_network=critic, **options)

    ours, theirs = twins(make)
    data = team_batch().set("task", torch.arange(2)[:, None].expand(2, 5))
    data["next"].update(outcome(SHAPE[:2]))
    close(ours(data.clone())["advantage"], theirs(data.clone())["advantage"])
    keep = (torch.arange(5) < 3).expand(2, 5)
    close(ours(padded(data, keep))["advantage"][:, :3], theirs(data[:, :3].clone())["advantage"])
    ours.loss_mask_key, ours.cooperative = ALIVE, False  # as TorchRL's cuts each return
    theirs.set_keys(valid=ALIVE)
    close(ours(data.clone())["advantage"], theirs(data.clone())["advantage"])
    assert_no_leak(ours, data, ALIVE)


@pytest.mark.parametrize(
    ("key", "size", "message"),
    [
        (ALIVE, 2, "`loss_mask_key` has shape"),
        (("agents", "action_log_prob"), 1, "stored `sample_log_prob`"),
    ],
)
def test_an_entry_for_too_few_agents(key, size, message):
    loss, data = build(safe, "ClipPPOLoss", loss_mask_key=ALIVE), team_batch()
    data["agents"].batch_size, loss.agent_keys = SHAPE[:2], ["agents"] if size == 1 else []
    with pytest.raises(ValueError, match=message):
        loss(data.set(key, data[key][..., :size]))


@pytest.mark.parametrize("has_action_mask", [True, False])
def test_a_joint_policy_has_the_entropy_of_its_living_agents(has_action_mask):
    def joint(logits, mask):
        masking = {"mask": mask} if has_action_mask else {}
        return torch.distributions.Independent(safe.MaskedCategorical(logits, **masking), 1)

    net = reads(mlp(ACTIONS), ("agents", "observation"), "logits")
    actor = sampler(net, joint, {"logits": "logits", "mask": ("agents", "action_mask")})
    loss = safe.ClipPPOLoss(actor, None, critic_coeff=None, loss_mask_key=ALIVE)
    data = act(actor, team_batch()).set("advantage", torch.randn(*SHAPE[:2], 1))
    alive = data[ALIVE]
    logits = net(data.copy())["logits"]
    if has_action_mask:
        logits = logits.masked_fill(~data["agents", "action_mask"], -torch.inf)
    total = torch.distributions.Categorical(logits=logits).entropy()[alive].sum()
    close(loss(data)["entropy"], total / alive.any(-1).sum(), 1e-9)
