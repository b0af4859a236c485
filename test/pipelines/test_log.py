"""Whichever way TorchRL wraps, collects, splits or samples a game, we give the returns of its log.

A cell is a source, a way and a reader, with a plain or a recurrent network. It equals the log's
value, but for the refusals in `refusal`. Where a wrapper changes what the game said, `Game` says
so, the expected values follow, and a test below shows that the wrapper still does it.
"""

import functools
import itertools

import pytest
import torch
from torchrl.objectives import LossModule

from pipelines import expected
from pipelines.networks import MEMORIES, Networks
from pipelines.readers import READERS
from pipelines.sources import SOURCES, TEAM_GAMES, played, with_team_reward
from pipelines.ways import WAYS
from support import VERSION, close
from torchrl_safe.testing import assert_no_leak

pytestmark = [
    pytest.mark.xdist_group("pipelines"),  # the cells share their batches
    pytest.mark.filterwarnings("ignore:PettingZoo in TorchRL is tested"),
]
TOLERANCE = 1e-4  # the wrappers write float32


def is_a_pipeline(source, way, reader, network):
    """A mixer needs the team's entries, and nobody sums along a shuffled batch.

    PPO does get one, with the advantages from before the shuffle. Only where episodes lie whole
    can a recurrent network do without its stored states.
    """
    if network == "unstored" and way not in ("rollout", "flattened", "split_trajectories"):
        return False
    if READERS[reader].mixes:
        return SOURCES[source].has_team_flags and SOURCES[source].has_team_reward
    return not (WAYS[way].is_shuffled and READERS[reader].sums_along_time and reader != "ppo")


def refusal(way, reader):
    """What the error must name, if the cell is refused."""
    if way.n_steps > 1 and reader.sums_along_time:  # it would add overlapping sums up
        return "steps_to_next_obs|MultiStep|n-step"
    return None


@functools.cache
def built(source, reader, is_recurrent):
    return reader.build(Networks(source.game, is_recurrent), source.keys)


@functools.cache
def collected(source, way, is_recurrent):
    data, log = played(source.game, is_recurrent, way.copies, way.collector)
    data = data.clone()
    return with_team_reward(data, source.game) if source.has_team_reward else data, log


@functools.cache
def delivered(source, way, is_recurrent):
    data, log = collected(source, way, is_recurrent)
    data = way.then(data.clone(), source)
    return data, expected.stretches(data, log, source.game, way)


@pytest.mark.parametrize(
    ("source", "way", "reader", "network"),
    [
        cell
        for cell in itertools.product(SOURCES, WAYS, READERS, ["plain", "recurrent", "unstored"])
        if is_a_pipeline(*cell) and WAYS[cell[1]].since <= VERSION
    ],
)
@torch.no_grad()
def test_pipeline(source, way, reader, network):
    source, way, reader = SOURCES[source], WAYS[way], READERS[reader]
    is_recurrent = network != "plain"
    module = built(source, reader, is_recurrent)
    data, stretches = delivered(source, way, is_recurrent)
    truth = expected.Truth(source, is_recurrent, has_rows=data.ndim > 1)
    if network == "unstored":
        states = [source.game.key(f"{role}_state") for role in MEMORIES]
        data = data.exclude(*states, *[("next", key) for key in states])

    if named := refusal(way, reader):
        with pytest.raises((ValueError, RuntimeError), match=named):
            module(data.copy())
        return
    if way.is_shuffled and reader.sums_along_time:
        whole, log = collected(source, way, is_recurrent)
        data = way.then(module.value_estimator(whole.clone()), source)
        before = expected.stretches(whole, log, source.game, WAYS["rollout"])
        right = reader.expected(truth, stretches, way.n_steps, whole=before)
    else:
        right = reader.expected(truth, stretches, way.n_steps)

    found = module(data.copy())
    if isinstance(module, LossModule):
        close(torch.stack([found[name].mean() for name in right]), [*right.values()], TOLERANCE)
        return
    targets = found["value_target"].reshape(data.numel(), -1)
    table = torch.zeros_like(targets)  # and 0 wherever nobody acted
    for place, value in right.items():
        table[place] = float(value)
    close(targets, table, TOLERANCE)


@pytest.mark.parametrize("source", SOURCES)
def test_the_batches_hold_deaths_time_limits_and_an_unfinished_episode(source):
    _, stretches = delivered(SOURCES[source], WAYS["rollout"], False)
    steps = [step for stretch in stretches for _, step in stretch]
    assert any(step.dying for step in steps) and any(step.out_of_time for step in steps)
    assert set(steps[-1].views) - steps[-1].dying - steps[-1].out_of_time


def test_the_pettingzoo_wrapper_allows_every_action_at_a_time_limit():
    data, _ = played(TEAM_GAMES["done_on_any"], False, None, None)
    at_limit = data["next", "agents", "truncated"].squeeze(-1)
    assert at_limit.any() and data["next", "agents", "action_mask"][at_limit].all()
    assert not data["agents", "action_mask"].all(-1).any()


def test_the_pettingzoo_wrapper_terminates_the_team_at_its_first_death():
    later = played(TEAM_GAMES["done_on_any"], False, None, None)[0]["next"]
    has_survivors = later["agents", "mask"].any(-1, keepdim=True)
    assert (later["terminated"] & has_survivors).any()


def test_split_trajs_makes_a_row_of_each_step_after_a_death():
    data, _ = played(TEAM_GAMES["done_on_all"], False, 2, WAYS["split_trajs"].collector)
    starts_with_dead = ~data["agents", "mask"][:, 0].all(-1)
    assert starts_with_dead.any() and not data["collector", "mask"][starts_with_dead, 1:].any()


def test_the_audit_leaves_the_first_state_of_one_who_takes_over_alone():
    source = SOURCES["pettingzoo_batch-team_reward"]
    data = delivered(source, WAYS["rollout"], False)[0][8:13]
    assert not (data["agents", "mask"] & data["next", "agents", "mask"]).any(-1)[2]
    assert_no_leak(built(source, READERS["dqn"], False), data, ("agents", "mask"))
