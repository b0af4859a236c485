"""`own_turns` against stock TorchRL on a player's own transitions, listed by a plain loop."""

import pytest
import torch
from tensordict import NonTensorStack, TensorDict, lazy_stack
from tensordict.nn import TensorDictSequential
from torch._subclasses import FakeTensorMode
from torchrl.collectors import Collector
from torchrl.collectors.utils import split_trajectories
from torchrl.envs import PettingZooWrapper, SerialEnv

import torchrl_safe as safe
from builders.batches import batch
from builders.networks import masked_actor, mlp, reads
from builders.q_learning import build_sac
from envs.scripted import PLANS, InTurns, mover, pay
from support import FLOATS, INF, MASK, NAN, assert_same, close, results, stock, twins
from torchrl_safe import own_turns
from torchrl_safe.envs import PettingZooBatch

T, F = True, False
SEATS = ["player_1", "player_2"]
pytestmark = pytest.mark.filterwarnings(
    "ignore:PettingZoo in TorchRL is tested", "ignore:.*missing transforms", "ignore:split_trajs"
)


def game(turns, rewards=None, terminated=(), truncated=()):
    """`turns` has one entry more than there are steps. A state's observation is its index."""
    turns, steps = torch.as_tensor(turns), torch.arange(len(turns) - 1)
    ends = [torch.isin(steps, torch.tensor(x).long())[:, None] for x in (terminated, truncated)]
    outcome = {
        "turn": turns[1:],
        "observation": steps[:, None] + 1.0,
        "reward": torch.tensor(rewards or [0] * len(steps)).float()[:, None],
        "terminated": ends[0],
        "done": ends[0] | ends[1],
    }
    now = {"turn": turns[:-1], "observation": steps[:, None] + 0.0}
    return TensorDict(now | {"next": outcome}, [len(steps)]).clone()


def targets(data):
    zeros = torch.zeros(*data.shape, 1)
    data = data.copy().set("state_value", zeros).set(("next", "state_value"), zeros)
    return safe.GAE(gamma=0.5, lmbda=1.0, value_network=None)(data)["value_target"][..., 0]


def spans(row, turn="turn"):
    """For each turn that counts: its first step, its last, and whether the next turn follows on."""
    valid = [*row.get(MASK, torch.ones(len(row))).tolist(), False]
    for first in range(len(row)):
        if not (valid[first] and row[turn][first]):
            continue
        last = first
        while not row["next", "done"][last] and valid[last + 1] and not row[turn][last + 1]:
            last += 1
        goes_on = valid[last + 1] and not row["next", "done"][last]
        if goes_on or row["next", "terminated"][last] or row["next"][turn][last]:
            yield first, last, goes_on


def listed(data, turn="turn", reward="reward"):
    """The transitions, and where an estimator must stop for want of a turn that follows on."""
    transitions, stops = [], []
    for row in data.reshape(-1, data.shape[-1]):
        found = list(spans(row, turn))
        for first, last, goes_on in found:
            step = row[first].exclude("next", MASK).clone().set("next", row["next"][last].clone())
            step["next", reward] = row["next"][reward][first : last + 1].sum(0)
            transitions.append(step)
            stops.append(not (goes_on and any(other == last + 1 for other, _, _ in found)))
    return torch.stack(transitions), torch.tensor(stops)[:, None]


def random_games(shape=(3, 2, 24)):
    """Uneven turns, rewards at every step, both kinds of end, and padding anywhere."""
    data = batch(masked_actor(safe), shape).exclude("advantage", "value_target", "state_value")
    data["turn"] = torch.rand(shape) < 0.45
    data["next", "turn"] = torch.rand(shape) < 0.5
    return data.set(MASK, torch.rand(shape) < 0.85)


def assert_equal(ours, theirs):
    torch.testing.assert_close(dict(ours.items(True, True)), dict(theirs.items(True, True)))


def test_a_player_sees_the_loss_that_the_opponents_move_brings():
    data = game([F, T, F, T, F, T], [0, 0, 0, 0, -1], terminated=[4])
    before, out = data.clone(), own_turns(data.lock_(), "turn")
    assert out[MASK].tolist() == [T, T, F, F, F]
    close(targets(out), [-0.5, -1, 0, 0, 0])
    assert out["observation"][:, 0].tolist() == [1, 3, 0, 0, 0]
    assert out["next", "observation"][:, 0].tolist() == [3, 5, 0, 0, 0]
    assert out["next", "terminated"][:, 0].tolist() == [F, T, F, F, F]
    assert_equal(data, before)


@pytest.mark.parametrize("is_on_turn", [T, F])
@pytest.mark.parametrize("cut", ["end", "truncation", "padding", "seam"])
def test_a_turn_that_is_cut_off_turn_is_masked(cut, is_on_turn):
    data = game([T, F, T, F, is_on_turn], [1, 2, 4, 8], truncated=[3] * (cut == "truncation"))
    if cut != "end":
        data = torch.cat([data, game([F, F, F], [16, 32], terminated=[1])])
    if cut == "padding":
        data[MASK] = torch.arange(6) != 4
    if cut == "seam":
        data["collector", "traj_ids"] = torch.tensor([0, 0, 0, 0, 7, 7])
    out = own_turns(data, "turn")
    assert out[MASK][:3].tolist() == [T, is_on_turn, F]
    assert out["next", "reward"][:3, 0].tolist() == [3, 12 * is_on_turn, 0]


@pytest.mark.parametrize("missing", [[], [("next", "terminated")]], ids=str)
def test_a_seam_is_a_truncation(missing):
    data = game([T, F, T, F, F], [1, 1, 100, 100], terminated=[3]).exclude(*missing)
    data["collector", "traj_ids"] = torch.tensor([0, 0, 1, 1])
    data["is_init"] = torch.zeros(4, 1, dtype=torch.bool)
    out = own_turns(data, "turn")
    close(targets(out), [2, 200, 0, 0])
    assert out["next", "terminated"][:2, 0].tolist() == [F, T]
    assert out["is_init"][:2, 0].tolist() == [F, T]


def test_an_estimator_stops_at_a_masked_turn_and_at_padding():
    truncated = game([T, T, F, T, F], [1, 2, 4, 8], truncated=[2], terminated=[3])
    truncated["next", "turn"][2] = False
    close(targets(own_turns(truncated, "turn")), [1, 0, 8, 0])
    paused = game([T, T, T, F], [1, NAN, 8], terminated=[2]).set(MASK, torch.tensor([T, F, T]))
    close(targets(own_turns(paused, "turn")), [1, 0, 8])


@pytest.mark.parametrize("shape", [(60,), (4, 30), (3, 2, 24), (40, 1), (40, 2)])
def test_the_transitions_are_those_of_a_plain_loop(shape, device):
    data = random_games(shape)
    out = own_turns(data, "turn")
    assert out.batch_size == data.batch_size
    assert_equal(out[out[MASK]].exclude("collector"), listed(data)[0].exclude("collector"))
    assert not any(x.any() for x in out[~out[MASK]].values(True, True))


def ppo_results(library, loss, data, stops=None, **keys):
    """The estimator stops at `stops`. Two metrics are left out: their shape is the batch's."""
    estimator = library.GAE(gamma=0.9, lmbda=0.8, value_network=loss.critic_network)
    estimator.set_keys(**keys)
    data = data.copy()
    if stops is not None:
        done = ("next", estimator.tensor_keys.done)
        data[done] = stops.view_as(data[done])
    found = results(loss, estimator(data))
    return {name: x for name, x in found.items() if name not in ("ESS", "explained_variance")}


def test_ppo_and_sac_equal_stock_on_the_listed_transitions(float64):
    data = random_games()
    out, (transitions, stops) = own_turns(data, "turn"), listed(data)
    ours, theirs = twins(build_sac)
    assert_same(results(ours, out), results(theirs, transitions))
    ours, theirs = twins(
        lambda rl: rl.ClipPPOLoss(masked_actor(rl), reads(mlp(1), "observation", "state_value"))
    )
    expected = ppo_results(stock, theirs, transitions, stops)
    assert_same(ppo_results(safe, ours, out), expected, tol=1e-6)


@pytest.mark.parametrize("poison", [NAN, INF, -1e30])
def test_poison_in_what_is_not_read_reaches_nothing(poison):
    data = random_games((6, 24))
    for key in ("turn", ("next", "turn"), ("next", "done"), ("next", "terminated")):
        data[key] = data[key].float()
    is_first, is_last, is_in_span = torch.zeros(3, *data.shape, dtype=torch.bool)
    for index, row in enumerate(data):
        for first, last, _ in spans(row):
            is_first[index, first] = is_last[index, last] = True
            is_in_span[index, first : last + 1] = True
    poisoned = data.clone()
    for key, x in poisoned.exclude(MASK).items(True, True):
        read = is_last if key[0] == "next" else is_first
        if key in ("turn", ("next", "turn"), ("next", "done"), ("next", "terminated")):
            read = data[MASK]
        x[~(is_in_span if key == ("next", "reward") else read)] = (
            poison if x.is_floating_point() else 99
        )
    reward = poisoned["next", "reward"].requires_grad_()
    out = own_turns(poisoned, "turn")
    assert (out == own_turns(data, "turn")).all()
    out["next", "reward"].sum().backward()
    assert torch.equal(reward.grad[..., 0], is_in_span.float())


def test_a_reward_that_counts_stays_in_its_span():
    data = game([T, F] * 4 + [T], [1e30, 1, NAN, 1, 1e-3, 1e-3, -INF, 1])
    found = own_turns(data, "turn")["next", "reward"][:4, 0]
    expected = torch.tensor([1e30, NAN, 2e-3, -INF])
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int64])
def test_a_long_span_of_several_rewards_keeps_its_dtype_and_its_sum(dtype):
    data = game([T] + [F] * 4095 + [T])
    data["next", "reward"] = torch.tensor([1, -2], dtype=dtype).expand(4096, 2)
    reward = own_turns(data, "turn")["next", "reward"]
    assert reward.dtype == dtype
    assert reward[0].tolist() == [4096, -8192]


def test_done_stands_in_for_a_missing_terminated():
    data = game([T, F, F], [0, -1], terminated=[1]).exclude(("next", "terminated"))
    close(targets(own_turns(data, "turn")), [-1, 0])


def test_a_recurrent_state_does_not_run_into_an_episode_that_opens_off_turn():
    data = game([F, T, F, T, F, T, F, T, F], terminated=[3, 7])
    data["is_init"] = torch.tensor([T, F, F, F] * 2)[:, None]
    assert own_turns(data, "turn")["is_init"][1:5, 0].tolist() == [F, T, F, F]


def test_an_episode_starts_after_a_masked_turn_too():
    data = game([T, F, T, F, F], truncated=[0], terminated=[3])
    out = own_turns(data.set("is_init", torch.zeros(4, 1, dtype=torch.bool)), "turn")
    assert out[MASK].tolist() == out["is_init"][:, 0].tolist() == [F, T, F, F]


def test_small_integer_rewards_do_not_wrap():
    data = game([T, F, F], terminated=[1])
    data["next", "reward"] = torch.full((2, 1), 100, dtype=torch.int8)
    assert own_turns(data, "turn")["next", "reward"][0].item() == 200


@pytest.mark.parametrize("turns", [[F], [F, F, F]])
def test_a_player_that_never_acts(turns):
    assert own_turns(game(turns), "turn")[MASK].tolist() == turns[1:]


def test_lazy_stacks_ragged_groups_text_and_names_come_through():
    data = game([F, T, F, T, T]).set("note", NonTensorStack(*"abcd"))
    parts = [TensorDict(x=torch.arange(4.0)[:, None].expand(4, n), batch_size=[4]) for n in (3, 5)]
    data["others"] = lazy_stack(parts, 1)
    out = own_turns(lazy_stack([data, data.clone()]), "turn")[1]
    assert out["note"][:2] == ["b", "d"]
    assert out["others"][:, 1]["x"].sum(-1).tolist() == [5, 15, 0, 0]
    assert own_turns(game([T, T]).refine_names("time"), "turn").names == ["time"]


def test_no_value_is_read_and_the_operations_do_not_grow_with_time():
    def operations(length):
        data = random_games((2, length))
        with torch.profiler.profile() as profile:
            own_turns(data, "turn")
        return [event.name for event in profile.events()]

    assert operations(8) == operations(64)
    data, mode = random_games(), FakeTensorMode()
    fake = data.apply(mode.from_tensor)
    with mode:
        assert own_turns(fake, "turn").shape == data.shape


@pytest.mark.parametrize(
    ("change", "options", "error", "message"),
    [
        (lambda d: d.to_dict(), {}, TypeError, "`data` must be a tensordict, found dict"),
        (lambda d: d[0], {}, ValueError, "time as its last batch dimension"),
        (lambda d: d[:, None].refine_names("time", None), {}, ValueError, "time as its last"),
        (lambda d: d.exclude("turn"), {}, KeyError, "`turn_key` entry"),
        (lambda d: d.exclude(("next", "turn")), {}, KeyError, "'next', 'turn'"),
        (lambda d: d, {"reward_key": "score"}, KeyError, "reward_key="),
        (lambda d: d, {"terminated_key": "over"}, KeyError, "terminated_key="),
        (lambda d: d.set("turn", {}), {}, TypeError, "`turn_key` must name a tensor"),
        (
            lambda d: d.set("turn", torch.ones(2, 3)),
            {},
            ValueError,
            "batch size includes the seats",
        ),
        (lambda d: d.set("turn", torch.tensor([0, 2])), {}, RuntimeError, "0 and 1 alone"),
        (lambda d: d.set("turn", torch.tensor([0, -INF])), {}, RuntimeError, "negative"),
    ],
)
def test_bad_input(change, options, error, message):
    with pytest.raises(error, match=message):
        own_turns(change(game([T, F, T])), "turn", **options)


def tic_tac_toe(**options):
    tictactoe = pytest.importorskip("pettingzoo.classic.tictactoe.tictactoe")
    return PettingZooWrapper(tictactoe.env(), use_mask=True, **options)


def on_board(outputs, group, name):
    net = mlp(outputs, 18)
    net.register_forward_pre_hook(lambda _, board: board[0].flatten(-3).double())
    return reads(net, (group, "observation", "observation"), (group, name))


def player(library, group):
    return masked_actor(library, group=(group,), module=on_board(9, group, "logits"))


def assert_trains_as_stock(data, group):
    data = data.copy().set(("next", group, "reward"), data["next", group, "reward"].double())
    keys = {name: (group, name) for name in ("reward", "done", "terminated")}
    out = own_turns(data, (group, "mask"), **{f"{name}_key": key for name, key in keys.items()})
    transitions, stops = listed(data, (group, "mask"), keys["reward"])
    assert out["next", keys["reward"]].any()

    def ppo(library):
        loss = library.ClipPPOLoss(player(library, group), on_board(1, group, "state_value"))
        loss.set_keys(action=(group, "action"), value=(group, "state_value"), **keys)
        return loss

    def sac(library):
        loss = build_sac(library, player(library, group), on_board(9, group, "action_value"))
        loss.set_keys(action=(group, "action"), action_value=(group, "action_value"), **keys)
        return loss

    ours, theirs = twins(sac)
    assert_same(results(ours, out), results(theirs, transitions))
    ours, theirs = twins(ppo)
    keys["value"] = (group, "state_value")
    expected = ppo_results(stock, theirs, transitions, stops, **keys)
    assert_same(ppo_results(safe, ours, out, **keys), expected, tol=1e-6)


def collect(env, policy, **options):
    collector = Collector(env, policy, frames_per_batch=70, total_frames=140, **options)
    *_, data = collector  # the second batch starts in the middle of a game
    collector.shutdown()
    return data


@pytest.mark.parametrize("layout", ["one game", "two games", "padded games"])
def test_pettingzoo_with_a_policy_for_each_seat(layout, float64):
    env = SerialEnv(2, tic_tac_toe) if layout == "two games" else tic_tac_toe()
    policy = TensorDictSequential(*[player(safe, seat) for seat in SEATS])
    data = collect(env, policy, split_trajs=layout == "padded games")
    for seat in SEATS:
        assert_trains_as_stock(data, seat)


def test_pettingzoo_with_one_policy_for_all_seats(float64):
    group = "players"
    data = collect(tic_tac_toe(group_map={group: SEATS}), player(safe, group))
    seats = [data.copy() for _ in SEATS]
    for seat, view in enumerate(seats):
        view[group], view["next", group] = data[group][:, seat], data["next", group][:, seat]
    assert_trains_as_stock(torch.stack(seats), group)
    keys = {f"{name}_key": (group, name) for name in ("reward", "done", "terminated")}
    assert_equal(*(own_turns(x, (group, "mask"), **keys) for x in (data, torch.stack(seats))))


def test_no_text_of_an_off_turn_step_is_left():
    turn, ends = torch.tensor([False, True, False, True]), torch.arange(4)[:, None] == 3
    later = {"turn": ~turn, "reward": torch.ones(4, 1), "done": ends, "terminated": ends}
    data = TensorDict(turn=turn, next=later, batch_size=4)
    data["said"] = NonTensorStack("theirs", "mine", "theirs", "mine too")
    data["next", "said"] = NonTensorStack("theirs", "theirs", "a reply", "the end")
    found = own_turns(data, "turn")
    assert found["said"] == ["mine", "mine too", None, None]
    assert found["next", "said"] == ["a reply", "the end", None, None]


def planned_turns(plan, seat, is_team):
    """A seat's turns in one episode: the time, the reward, and how the span ends."""
    length, row = len(plan[0]) - 1, plan[seat]
    for start in (time for time in range(length) if mover(plan, time) == seat):
        total = 0
        for time in range(start + 1, length + 1):
            paid = range(len(plan)) if is_team else [seat]
            total += sum(pay(time, each) for each in paid if plan[each][time - 1] == "a")
            is_done = time == length or (row[time] != "a" and not is_team)
            if is_done or mover(plan, time) == seat:
                break
        is_cut = any(other[time] == "t" for other in plan) if is_team else row[time] == "t"
        if not (is_done and is_cut) or mover(plan, time) == seat:
            yield [start, total, is_done, is_done and not is_cut]


@pytest.mark.parametrize("team_reward", [None, "sum"])
@pytest.mark.parametrize("plan", PLANS.values(), ids=PLANS)
def test_all_seats_at_once_with_players_that_leave_and_come_back(plan, team_reward, device):
    env = PettingZooBatch(lambda: InTurns(plan), 2, team_reward=team_reward, device=device)
    data = env.rollout(2 * (len(plan[0]) - 1), break_when_any_done=False)
    before, out = data.clone(), own_turns(data, ("unit", "turn"))
    assert out.shape == out["unit"].shape == (2, 3, data.shape[-1]) and out.names[-1] == "time"
    for seat in range(3):
        turns = out[1, seat][out[1, seat][MASK]]
        reward = turns["next", "reward"] if team_reward else turns["next", "unit", "reward"]
        found = [turns["state"], reward, turns["next", "done"], turns["next", "terminated"]]
        assert torch.cat(found, -1).tolist() == 2 * list(planned_turns(plan, seat, team_reward))
        assert (turns["unit", "observation"][:, 1] == seat + 1).all()
    assert_equal(data, before)


def test_the_teams_reward_and_the_seats_are_both_summed():
    env = PettingZooBatch(lambda: InTurns(("aaaaax",) * 2), team_reward="mean")
    for key in ("reward", ("unit", "reward")):
        later = own_turns(env.rollout(5), ("unit", "turn"), reward_key=key)["next"][0, 0]
        assert later["unit", "reward"][:3, 0].tolist() == [11 + 21, 31 + 41, 51]
        assert later["reward"][:3, 0].tolist() == [11.5 + 21.5, 31.5 + 41.5, 51.5]


def test_a_split_rollouts_padding_is_no_turn():
    env = PettingZooBatch(lambda: InTurns(("aaaax",) * 2))
    data = split_trajectories(env.rollout(7, break_when_any_done=False)[0])
    data["unit", "turn"][~data["mask"]] = True
    assert own_turns(data, ("unit", "turn"))[MASK].sum(-1).tolist() == [[2, 2], [1, 1]]


def test_a_missing_terminated_leaves_a_time_limit_as_one():
    data = game([T, F, T], [1, 2], truncated=[1]).exclude(("next", "terminated"))
    data["next", "truncated"] = data["next", "done"]
    assert not own_turns(data, "turn")["next", "terminated"].any()
