"""Random combinations of losses, options, networks and layouts, held to the three comparisons.

Each also runs with every quicker path turned off, which must change nothing.

`python test/test_differential.py 5000` tries that many seeds, and lists those that fail.
"""

import logging
import random
import sys
import tempfile
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from tensordict import TensorDict, lazy_stack
from torch import nn

import torchrl_safe as safe
from builders.batches import act, estimates, outcome, state
from builders.differential import AGENTS, ALIVE, ENEMIES, LAYERS, build
from builders.networks import masked_actor, reads
from support import ACTIONS, FEATURES, INF, MASK, NAN, VERSION, assert_same, results, stock
from torchrl_safe.networks import _calling
from torchrl_safe.objectives import _ppo, _sac

DISTANCES, REDUCTIONS = ["l1", "l2", "smooth_l1"], ["mean", "mean", "sum", "none"]
A2C = {
    "reduction": REDUCTIONS,
    "loss_critic_type": DISTANCES,
    "entropy_bonus": [False],
    "entropy_coeff": [0.3],
    "critic_coeff": [0.5],
    "clip_value": [0.2],
    "functional": [False],
    "separate_losses": [True],
}
PPO = A2C | {"normalize_advantage": [True], "log_explained_variance": [False]}
if VERSION >= 14:
    PPO |= {"max_importance_ratio": [1.1], "delay_actor": [True]}
CLIP = PPO | {"clip_epsilon": [0.05]}
GAE = {
    "average_gae": [True],
    "shifted": [True],
    "differentiable": [True],
    "deactivate_vmap": [True],
    "auto_reset_env": [True],
}
OPTIONS = {
    "PPOLoss": PPO,
    "ClipPPOLoss": CLIP,
    "KLPENPPOLoss": PPO | {"dtarg": [1e-4, 10.0]},
    "A2CLoss": A2C,
    "GAE": GAE,
    "DiscreteSACLoss": {
        "reduction": REDUCTIONS,
        "loss_function": DISTANCES,
        "num_qvalue_nets": [1, 3],
        "fixed_alpha": [True],
        "min_alpha": [2.0],
        "delay_qvalue": [False],
        "separate_losses": [True],
        "deactivate_vmap": [True],
        "skip_done_states": [True],
    },
    "DQNLoss": {"reduction": REDUCTIONS, "loss_function": DISTANCES, "double_dqn": [True]},
    "QMixerLoss": {"loss_function": DISTANCES, "delay_value": [False]},
}
if VERSION >= 13:
    OPTIONS |= {"MAPPOLoss": CLIP, "IPPOLoss": CLIP, "MultiAgentGAE": GAE}


LAYOUTS = {
    "plain": lambda data, _: data,
    "lazy": lambda data, _: lazy_stack([row.clone() for row in data.unbind(0)]),
    "lazy in time": lambda data, _: lazy_stack([x.clone() for x in data.unbind(-1)], data.ndim - 1),
    "memory-mapped": lambda data, folder: data.memmap(tempfile.mkdtemp(dir=folder)),
    "locked": lambda data, _: data.lock_(),
    "non-tensor": lambda data, _: data.set_non_tensor("note", "text").set_non_tensor(
        ("next", "note"), "text"
    ),
    "named": lambda data, _: data.refine_names(..., "time"),
    "strided": lambda data, _: torch.stack([data, data], -1)[..., 0],
}


def draw(seed):
    pick = random.Random(seed)
    name = pick.choice(list(OPTIONS))
    is_team = name in ("QMixerLoss", "MAPPOLoss", "IPPOLoss", "MultiAgentGAE")
    shape = pick.choice(
        [(7,), (4, 6), (5,), (3, 3), (3, 5)]
    )  # some are as long as other dimensions
    dim = pick.randrange(len(shape))
    length = pick.randrange(2, shape[dim])
    start = pick.randrange(shape[dim] - length + 1)
    case = SimpleNamespace(
        name=name,
        options={k: pick.choice(v) for k, v in OPTIONS[name].items() if pick.random() < 0.3},
        shape=shape,
        counted=(slice(None),) * dim + (slice(start, start + length),),
        agents=(AGENTS,) if is_team or pick.random() < 0.3 else (),
        nested=is_team or pick.random() < 0.5,
        network=pick.choice(list(LAYERS)),
        layout=pick.choice(list(LAYOUTS)),
        one_hot=pick.random() < 0.3,
        has_stocks_distribution=pick.random() < 0.3,
        estimator=pick.choice([None, None, "TD0", "TD1", "TDLambda"]),
        has_advantage=pick.random() < 0.5,
        has_weights=pick.random() < 0.3,
        fill=pick.choice(["zeros", "copy", "skip"]),
        mask_key=pick.choice([MASK, "valid"]),
        mask_dtype=pick.choice([torch.bool, torch.uint8, torch.float32]),
        poison=pick.choice([NAN, INF, -INF, 1e30]),
        features=pick.choice([FEATURES, AGENTS]),
        flag_dtype=pick.choice([torch.bool, torch.bool, torch.uint8, torch.int64, torch.float32]),
        is_time_first=name.endswith("GAE") and len(shape) == 2 and pick.random() < 0.4,
    )
    has_group = bool(case.agents) and case.nested
    case.has_enemies = has_group and case.network in ("MLP", "LayerNorm") and pick.random() < 0.6
    case.dead = pick.choice([None, "one throughout", "here and there"]) if has_group else None
    case.has_agent_keys = case.dead is not None and pick.random() < 0.3
    return case


def record(case, legal):
    group, each = ("agents",) if case.nested else (), case.shape + case.agents

    def step(extra):
        own = state(each, legal).update(extra)
        own["observation"] = own["observation"][..., : case.features]
        if case.network == "Embedding":
            own["observation"] = torch.randperm(own.numel()).view(each) % 5
        own.batch_size = each if group else case.shape
        data = TensorDict({"agents": own}, case.shape) if group else own
        if case.has_enemies:
            data["enemies"] = TensorDict({"observation": torch.randn(*each, case.features)}, each)
        return data.set("state", torch.randn(*case.shape, AGENTS))

    data = step(estimates(each)).set("next", step(outcome(each)))
    if group:
        team = data["next", "agents"].select(*outcome(()))
        data["next"].update(outcome(case.shape) if case.agents else team)
    later = data["next"]
    for flag in ("done", "terminated") if group and case.agents else ():
        later["agents", flag] |= later[flag].unsqueeze(-2)  # the episode's end is each agent's
    if "shifted" in case.options:  # which has room for one truncation in a row
        for holder in (later, later[group] if group else later):
            holder["done"] = holder["terminated"].clone()
        for key in [(*group, "observation")] + [ENEMIES] * case.has_enemies:
            time = len(case.shape) - 1
            following = data[key].narrow(time, 1, case.shape[-1] - 1)
            later[key] = torch.cat([following, later[key].narrow(time, -1, 1)], time)
    ends = later["agents"] if group and case.name == "GAE" else later
    later["truncated"] = ends["done"] & ~ends["terminated"]
    if case.has_weights and (not case.agents or case.name == "QMixerLoss"):
        data["priority_weight"] = torch.rand(case.shape)
    table = (
        nn.Embedding(5, ACTIONS)
        if case.network == "Embedding"
        else nn.Linear(case.features, ACTIONS)
    )
    behaviour = reads(table, (*group, "observation"), (*group, "logits"))
    data = act(masked_actor(safe, case.one_hot, group, behaviour), data)
    if case.has_advantage and "GAE" not in case.name:
        return data
    return data.exclude(*[(*group, key) for key in ("advantage", "value_target", "state_value")])


def as_ours_gets_it(module, case, data):
    module.fill = case.fill
    named = [key for key in ("valid", ALIVE) if data.get(key, None) is not None]
    module.loss_mask_key = named or "auto"
    for key, x in list(data.items(True, True)):
        if key[0] == "next" and key[-1] in ("done", "terminated", "truncated"):
            data[key] = x.to(case.flag_dtype)
    if case.has_agent_keys:
        module.agent_keys = ["agents"]
        data["agents"].batch_size = data["next", "agents"].batch_size = data.batch_size
    if case.is_time_first and case.layout != "named":
        module.time_dim = 0
    return data


def run(library, case, data, folder, seen=None):
    """`seen` gets the entries that the mixer and the caller are left with."""
    torch.manual_seed(1)
    module = build(library, case)
    data = as_ours_gets_it(module, case, data.clone()) if library is safe else data.clone()
    data = LAYOUTS[case.layout](data, folder)
    if seen is not None and case.name == "QMixerLoss":
        module.mixer_network.register_forward_pre_hook(lambda _, x: seen.append(x[0].to_dict()))
    if case.name in ("DiscreteSACLoss", "DQNLoss", "QMixerLoss") or "GAE" in case.name:
        data = data.copy()  # which is never locked
    if "GAE" not in case.name:
        found = results(module, SimpleNamespace(copy=lambda: data))
    else:
        torch.manual_seed(2)
        is_turned = case.is_time_first and library is safe
        out = module(data.transpose(0, 1).copy() if is_turned else data)
        data = out.transpose(0, 1) if is_turned else out
        found = {key: data[key] for key in ("advantage", "value_target")}
    if seen is not None:
        seen.append(data.to_dict())
    return found


def run_both_ways(case, data, folder):
    quick, plain = [], []
    found = run(safe, case, data, folder, quick)
    with (
        nn.modules.module.register_module_forward_hook(lambda *_: None),
        mock.patch.object(_sac, "may_vary", return_value=True),
        mock.patch.object(_ppo, "may_vary", return_value=True),
        mock.patch.object(_calling, "_holds", return_value=False),
    ):
        assert_same(run(safe, case, data, folder, plain), found)
    quick, plain = ([tensors_in(each) for each in side] for side in (quick, plain))
    torch.testing.assert_close(quick, plain, rtol=1e-9, atol=1e-9)
    return found


def tensors_in(entries):
    found = {k: tensors_in(x) if isinstance(x, dict) else x for k, x in entries.items()}
    return {key: x for key, x in found.items() if isinstance(x, dict | torch.Tensor)}


def spoil(data, keep, poison):
    def fill(x):
        value = poison if x.is_floating_point() else True if x.dtype == torch.bool else 10**6
        return x.masked_fill(~keep.view(keep.shape + (1,) * (x.ndim - keep.ndim)), value)

    return data.apply(fill)


def with_agents(data, change):
    return data.copy().update({key: change(data[key]) for key in ("agents", ("next", "agents"))})


def without_agent_1(data):
    data, groups = data.copy(), ("agents", ("next", "agents"))
    for key in groups:
        data.set(key, data[key][..., ::2])
    return data


def check(seed, folder):
    """Returns False where stock TorchRL itself cannot run the case."""
    case = draw(seed)
    torch.manual_seed(seed)
    whole, data = record(case, legal=1), record(case, legal=0.6)
    rows = data[case.counted]
    is_one_dead = case.dead == "one throughout" and case.name != "QMixerLoss"
    try:
        expected = run(stock, case, whole, folder)
        on_valid_rows = run(stock, case, without_agent_1(rows) if is_one_dead else rows, folder)
    except Exception:
        return False
    mixes_rows = case.network in ("centred", "dropout")
    found = run_both_ways(case, whole, folder)
    # Stock skips done states by indexing, and a network that mixes rows can tell the time's place.
    if not (mixes_rows and ("skip_done_states" in case.options or case.is_time_first)):
        # TorchRL's vectorised estimators drop discounts below 1e-7.
        assert_same(found, expected, tol=1e-6)

    keep = torch.zeros(case.shape, dtype=torch.bool)
    keep[case.counted] = True
    masks, spoiled = {case.mask_key: keep.to(case.mask_dtype)}, spoil(data, keep, case.poison)
    if case.dead:
        alive = (torch.arange(AGENTS) != 1).expand(*case.shape, AGENTS)
        masks[ALIVE] = alive if case.dead == "one throughout" else torch.rand(alive.shape) < 0.6
        spoiled = with_agents(spoiled, lambda agents: spoil(agents, masks[ALIVE], case.poison))
    found = run_both_ways(case, data.copy().update(masks), folder)
    assert_same(run(safe, case, spoiled.update(masks), folder), found, tol=0)

    if not mixes_rows and (is_one_dead or not case.dead):
        # Those by column are over the empty columns as well, or over a flat batch.
        is_flat = case.fill == "skip" and len(case.shape) > 1
        by_column = ["ESS", "explained_variance"]
        skipped = by_column if is_flat else ["ESS"] if VERSION < 13 else []
        for key, x in found.items():
            if key not in skipped and x.shape != on_valid_rows[key].shape:
                x = x[case.counted[1:] if key in by_column else case.counted]
                agent_dim = len(case.shape) - (key in by_column)
                found[key] = x.index_select(agent_dim, torch.tensor([0, 2])) if is_one_dead else x
        assert_same(found, on_valid_rows, skipped, tol=1e-6)
    return True


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("first", range(0, 120, 20))
def test_random_cases(first, tmp_path):
    compared = 0
    for seed in range(first, first + 20):
        print(seed, draw(seed))
        compared += check(seed, tmp_path)
    assert compared >= 10, "stock TorchRL should run most cases"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.getLogger("torchrl").setLevel(logging.ERROR)
    torch.set_default_dtype(torch.float64)
    outcomes = []
    for number in range(*map(int, sys.argv[1:])):
        with tempfile.TemporaryDirectory() as scratch:
            try:
                outcomes.append("held" if check(number, scratch) else "stock fails")
            except Exception as error:
                outcomes.append("failed")
                print(number, draw(number), repr(error)[:300], flush=True)
    print({outcome: outcomes.count(outcome) for outcome in sorted(set(outcomes))})
    sys.exit("failed" in outcomes)
