"""N-step transitions, against a plain loop in float64."""

import itertools

import pytest
import torch
from tensordict import TensorDict, lazy_stack
from torch import nn
from torchrl import data as stock_data
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import GymEnv, SerialEnv, StepCounter, TransformedEnv

import torchrl_safe as safe
from builders.batches import outcome
from support import MASK, NAN, close
from torchrl_safe.testing import assert_no_leak

GAMMA, N = 0.9, 3
IDS = ("collector", "traj_ids")


def by_loop(reward, done, keep=None, ids=None):
    """For one row: each step's sum, and the last step in it."""
    size = len(reward)
    keep, ids = [True] * size if keep is None else keep, [0] * size if ids is None else ids
    sums, lasts = [], []
    for start in range(size):
        last, total = start, float(reward[start]) if keep[start] else 0
        while last + 1 < min(size, start + N) and keep[last] and keep[last + 1]:
            if done[last] or ids[last] != ids[last + 1]:
                break
            last += 1
            total += GAMMA ** (last - start) * float(reward[last])
        sums.append(total)
        lasts.append(last)
    return torch.tensor(sums, dtype=torch.float64), torch.tensor(lasts)


def assert_row(out, row):
    """`out` may lack the last steps of `row`."""
    keep, ids = row.get(MASK, None), row.get(IDS, None)
    expected = by_loop(row["next", "reward"], row["next", "done"], keep, ids)
    sums, last = (x[: len(out)] for x in expected)
    close(out["next", "reward"][:, 0], sums, 1e-5)
    assert torch.equal(out["steps_to_next_obs"], last + 1 - torch.arange(len(out)))
    for key, x in row["next"].exclude("reward").items():
        assert torch.equal(out["next", key], x[last]), key
    assert torch.equal(out["observation"], row["observation"][: len(out)])


def steps(*shape):
    later = {"observation": torch.randn(*shape, 2), **outcome(shape)}
    return TensorDict({"observation": torch.randn(*shape, 2), "next": later}, shape)


def collector(**options):
    """Of CartPole's random episodes, some terminate and some are truncated."""
    env = TransformedEnv(SerialEnv(2, lambda: GymEnv("CartPole-v1")), StepCounter(15))
    env.set_seed(0)
    torch.manual_seed(0)
    return Collector(env, env.rand_action, total_frames=80, **options)


@pytest.mark.parametrize(
    ("ending", "expected"), [("padding", [3, 3, 4, 6]), ("termination", [3, 1.75, 1.5, 1])]
)
def test_dqns_three_step_targets(ending, expected, device):
    data = steps(6).set("action", torch.zeros(6, dtype=torch.long))
    data["next", "reward"] = torch.ones(6, 1)
    ends = (torch.arange(6) == 3).unsqueeze(-1) & (ending == "termination")
    data["next"].update({"done": ends, "terminated": ends})
    if ending == "padding":
        data[MASK] = torch.arange(6) < 4
        data["next", "reward"][4:] = data["next", "observation"][4:] = NAN
    net = nn.Linear(2, 1)
    nn.init.zeros_(net.weight), nn.init.constant_(net.bias, 10)
    loss = safe.DQNLoss(net, action_space="categorical", delay_value=False)
    loss.make_value_estimator(gamma=0.5)
    loss(data := safe.MultiStep(0.5, 3)(data))
    close(10 - data["td_error"][:4, 0].sqrt(), expected)


@pytest.mark.parametrize("n_steps", [1, 3, 12])
def test_all_but_the_flags_equals_stock(n_steps):
    data = steps(3, 9).refine_names(None, "time")
    before = data.clone()
    ours, theirs = (x.MultiStep(GAMMA, n_steps)(data) for x in (safe, stock_data))
    flags = [("next", "done"), ("next", "terminated")]
    torch.testing.assert_close(*(x.exclude(*flags).to_dict() for x in (ours, theirs)))
    torch.testing.assert_close(data.to_dict(), before.to_dict())
    assert ours.names == [None, "time"]


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.float32])
def test_gaps_and_seams(dtype, device):
    data = steps(4, 12).set(MASK, (torch.rand(4, 12) < 0.8).to(dtype))
    data[IDS] = (torch.rand(4, 12) < 0.1).cumsum(-1)
    for key in ("done", "terminated"):
        data["next", key] = data["next", key].to(dtype)
    for out, row in zip(safe.MultiStep(GAMMA, N)(data), data, strict=True):
        assert_row(out, row)
    assert_no_leak(lambda x: safe.MultiStep(GAMMA, N)(x)[x[MASK] != 0].to_dict(), data, MASK)


@pytest.mark.parametrize("split_trajs", [False, True])
def test_as_a_collectors_postproc(split_trajs):
    options = {"frames_per_batch": 40, "split_trajs": split_trajs}
    plain = [batch.clone() for batch in collector(**options)]
    summed = collector(postproc=safe.MultiStep(GAMMA, N), **options)
    for outs, rows in zip(summed, plain, strict=True):
        for out, row in zip(outs, rows, strict=True):
            assert_row(out, row)


@pytest.mark.parametrize("length", [2, 10])
def test_a_replay_buffer_sums_across_batches(length):
    buffer = ReplayBuffer(
        storage=LazyTensorStorage(200, ndim=2), transform=safe.MultiStepTransform(N, GAMMA)
    )
    batches = []
    for batch in collector(frames_per_batch=2 * length, return_same_td=True):
        batches.append(batch.clone())
        buffer.extend(batch)
    whole = torch.cat(batches, 1)
    assert whole["next", "terminated"].any()
    assert whole["next", "truncated"].any()
    assert buffer[:].shape == (2, 40 - N)
    for out, row in zip(buffer[:], whole, strict=True):
        assert_row(out, row)


@pytest.mark.parametrize("key", ["mask", MASK])
def test_the_transform_finds_either_usual_mask(key):
    data = steps(12).set(MASK, torch.arange(12) % 3 > 0)
    renamed = data.exclude(MASK).set(key, data[MASK])
    assert_row(safe.MultiStepTransform(N, GAMMA).inv(renamed), data)


@pytest.mark.parametrize("layout", ["grouped", "without the agents' dimension", "ragged"])
def test_each_agent_has_its_own_sum(layout):
    each = steps(2, 10, 3).set("alive", torch.rand(2, 10, 3) < 0.8)
    each["next", "reward"][~each["alive"]] = NAN
    agents = each["next"].copy()
    if layout == "ragged":
        members = [x.set("own", torch.zeros(2, 10, i)) for i, x in enumerate(agents.unbind(2), 1)]
        agents = lazy_stack(members, 2)
    elif layout != "grouped":
        agents.batch_size = (2, 10)
    state = torch.randn(2, 10, 3)  # as many features as there are agents
    data = TensorDict(agents=each.exclude("next"), next={"state": state}, batch_size=(2, 10))
    keys = {"done_key": ("agents", "done"), "mask_key": ("agents", "alive")}
    out = safe.MultiStep(GAMMA, N, reward_keys=[("agents", "reward")], **keys)(
        data.set(("next", "agents"), agents)
    )
    assert out["next", "agents"].shape == agents.shape
    for row, agent in itertools.product(range(2), range(3)):
        own = each[row, :, agent]
        sums, last = by_loop(own["next", "reward"], own["next", "done"], own["alive"])
        close(out["next", "agents", "reward"][row, :, agent, 0], sums)
        assert torch.equal(out["steps_to_next_obs"][row, :, agent], last + 1 - torch.arange(10))
        for key in ("observation", "done", "terminated"):
            assert torch.equal(out["next", "agents", key][row, :, agent], own["next", key][last])
    for row in range(2):
        alive = each["alive"][row]
        goes_on = alive & alive.roll(-1, 0) & ~each["next", "done"][row, ..., 0]
        last = by_loop(state[row, :, 0], ~goes_on.any(-1))[1]
        assert torch.equal(out["next", "state"][row], state[row, last])


def test_the_teams_end_serves_agents_with_their_own_rewards():
    data, each = steps(10), steps(10, 3)["next"]
    data["next", "agents"] = each.set("state_value", torch.randn(10, 3, 1))
    out = safe.MultiStep(GAMMA, N, reward_keys=[("agents", "reward")])(data)
    estimator = safe.TD0Estimator(gamma=GAMMA, value_network=None)
    estimator.set_keys(**{key: ("agents", key) for key in ("reward", "done", "terminated")})
    target = estimator.value_estimate(out, next_value=out["next", "agents", "state_value"])
    for agent in range(3):
        sums, last = by_loop(each["reward"][:, agent], data["next", "done"])
        later = (each["state_value"] * ~each["terminated"])[last, agent, 0]
        close(target[:, agent, 0], sums + GAMMA ** (last + 1 - torch.arange(10)) * later)


def test_bad_input_is_named():
    data = steps(3, 5)
    for argument, value in (("mask_key", "x"), ("done_key", "x"), ("reward_keys", ["x"])):
        with pytest.raises(KeyError, match=f"{argument}=..."):
            safe.MultiStep(GAMMA, N, **{argument: value})(data)
    with pytest.raises(ValueError, match="nested tensordict"):
        safe.MultiStepTransform(N, GAMMA).inv(data.copy().set("mask", torch.ones(3, 5, 4)))
    with pytest.raises(ValueError, match="time as its last"):
        safe.MultiStep(GAMMA, N)(data.refine_names("time", None))
    with pytest.raises(ValueError, match="`gamma` must be between"):
        safe.MultiStepTransform(N, 1.5)
    for kind in (safe.MultiStep, safe.MultiStepTransform):
        with pytest.raises(TypeError, match=r"`reward_keys` must be a list.*\['reward'\]"):
            kind(gamma=GAMMA, n_steps=N, reward_keys="reward")
    transform = safe.MultiStepTransform(N, GAMMA)
    transform.inv(steps(2, 5))
    with pytest.raises(ValueError, match="must continue one of the last"):
        transform.inv(steps(3, 5))


def test_a_lazy_stack_of_steps_stays_as_it_was():
    data = steps(4).set(("next", "reward"), torch.tensor([[1.0], [2], [4], [8]]))
    data["next", "done"][:] = data["next", "terminated"][:] = False
    stack = lazy_stack([step.clone() for step in data])
    assert safe.MultiStep(1.0, 2)(stack)["next", "reward"].flatten().tolist() == [3, 6, 12, 8]
    assert stack["next", "reward"].flatten().tolist() == [1, 2, 4, 8]


def test_one_further_flag_needs_no_list():
    data = steps(12).set(("next", "life_lost"), torch.arange(12)[:, None] % 2 == 0)
    sums = [safe.MultiStep(GAMMA, N, done_keys=x)(data) for x in ("life_lost", ["life_lost"])]
    assert (sums[0] == sums[1]).all() and (sums[0]["steps_to_next_obs"][::2] == 1).all()


def test_a_saved_buffer_keeps_the_steps_that_were_held_back(tmp_path):
    def buffer():
        return ReplayBuffer(
            storage=LazyTensorStorage(20), transform=safe.MultiStepTransform(N, GAMMA)
        )

    data, first, second = steps(20), buffer(), buffer()
    for flag in ("done", "terminated"):  # the episodes go on across both batches' ends
        data["next", flag][10 - N : 10] = data["next", flag][20 - N :] = False
    first.extend(data[:10])
    first.dumps(tmp_path)
    second.loads(tmp_path)
    second.extend(data[10:])
    assert len(second) == 20 - N
    assert_row(second[:], data)


def test_a_stream_that_has_a_mask_goes_on_across_batches():
    transform, data = safe.MultiStepTransform(N, GAMMA), steps(2, 12)
    data["next", "done"][:, 1] = data["next", "terminated"][:, 1] = False
    data["next", "done"][0, -N:] = data["next", "terminated"][0, -N:] = False
    data[MASK] = (torch.arange(12) != 7).expand(2, 12)
    outs = [out for part in data.split(2, 1) if (out := transform.inv(part)) is not None]
    for sums, row in zip(torch.cat(outs, 1), data, strict=True):
        assert len(sums) == 12 - N
        assert_row(sums, row)


def test_what_was_held_back_leaves_with_the_first_padded_episodes():
    transform, first = safe.MultiStepTransform(N, GAMMA), steps(2, 6).set(MASK, torch.ones(2, 6))
    first["next", "done"][:, -1] = first["next", "terminated"][:, -1] = False
    early = transform.inv(first)
    late = transform.inv(steps(3, 5).set(MASK, torch.ones(3, 5)))
    assert early[MASK].sum() + late[MASK].sum() == 2 * 6 + 3 * 5
    assert_row(late[0, :N], first[0, -N:])


@pytest.mark.parametrize("key", [MASK, "valid"])
def test_padded_episodes_pass_whole(key):
    transform = safe.MultiStepTransform(N, GAMMA, mask_key=key)
    for count in (2, 3):
        data = steps(count, 6).set(MASK, torch.arange(6) < torch.arange(4, 4 + count)[:, None])
        out = transform.inv(data.exclude(MASK).set(key, data[MASK]))
        assert out.shape == data.shape
        for sums, row in zip(out, data, strict=True):
            assert_row(sums, row)


def test_a_done_for_each_agent_at_the_root():
    each = steps(10, 3)
    data = each.copy()
    data.batch_size = data["next"].batch_size = (10,)
    out = safe.MultiStep(GAMMA, N)(data)
    assert out.shape == (10,)
    for agent in range(3):
        assert_row(out.apply(lambda x, agent=agent: x[:, agent]), each[:, agent])


def test_one_who_leaves_within_the_teams_sum_gets_nothing_of_a_step_that_masks_it():
    alive = torch.tensor([[True, True], [True, False], [True, False]])
    data = steps(3).set("agents", TensorDict(mask=alive, batch_size=(3, 2)))
    data["next", "done"][:] = data["next", "terminated"][:] = False
    poison = {"observation": torch.full((3, 2, 1), torch.nan), "mask": torch.ones_like(alive)}
    data["next", "agents"] = TensorDict(**poison, terminated=~poison["mask"], batch_size=(3, 2))
    data["next", "agents", "observation"][:, 0] = torch.arange(3.0)[:, None]
    first = safe.MultiStep(1.0, 2)(data)["next", "agents"][0]
    assert first["observation"].flatten().tolist() == [1, 0]
    assert first["mask"].tolist() == (~first["terminated"]).tolist() == [True, False]
    assert data["next", "agents", "mask"].all()
