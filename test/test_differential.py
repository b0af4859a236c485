"""Random combinations of losses, options, networks and layouts, held to the three comparisons.

`python test/test_differential.py 5000` tries that many seeds, and lists those that fail.
"""

import logging
import random
import sys
import tempfile
import warnings
from types import SimpleNamespace

import pytest
import torch
from tensordict import TensorDict, lazy_stack
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.objectives import ValueEstimators

import torchrl_safe as safe
from support import (
    ACTIONS,
    FEATURES,
    INF,
    MASK,
    NAN,
    VERSION,
    act,
    assert_same,
    build_sac,
    estimates,
    masked_actor,
    outcome,
    q_network,
    reads,
    results,
    state,
    stock,
    with_moved_targets,
)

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
AGENTS = 3


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(-2, keepdim=True)


LAYERS = {
    "MLP": nn.Tanh,
    "LayerNorm": lambda: nn.LayerNorm(8),
    "Embedding": nn.Tanh,
    "two modules": nn.Tanh,
    "centred": Centred,
    "dropout": lambda: nn.Dropout(0.2),
}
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
    shape = pick.choice([(7,), (4, 6)])
    dim = pick.randrange(len(shape))
    length = pick.randrange(2, shape[dim])
    start = pick.randrange(shape[dim] - length + 1)
    return SimpleNamespace(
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
        fill=pick.choice(["zeros", "copy"]),
        mask_key=pick.choice([MASK, "valid"]),
        mask_dtype=pick.choice([torch.bool, torch.uint8, torch.float32]),
        poison=pick.choice([NAN, INF, -INF, 1e30]),
    )


def build(library, case):
    group, name = ("agents",) if case.nested else (), case.name

    def network(size, key):
        first = nn.Embedding(5, 8) if case.network == "Embedding" else nn.Linear(FEATURES, 8)
        layers = [first, LAYERS[case.network](), nn.Linear(8, size)]
        source, target = (*group, "observation"), (*group, key)
        if case.network != "two modules":
            return reads(nn.Sequential(*layers), source, target)
        trunk = reads(nn.Sequential(*layers[:2]), source, f"{key}_features")
        return TensorDictSequential(trunk, reads(layers[2], f"{key}_features", target))

    def keys(*names, **renamed):
        return {k: (*group, v) for k, v in (dict(zip(names, names, strict=True)) | renamed).items()}

    ends = keys("reward", "done", "terminated") if case.agents else {}
    space = "one-hot" if case.one_hot else "categorical"
    if name.endswith("GAE"):
        critic = network(1, "state_value")
        module = getattr(library, name)(gamma=0.9, lmbda=0.8, value_network=critic, **case.options)
        module.set_keys(**keys(value="state_value"), **ends if name == "GAE" else {})
        return module
    if name in ("DQNLoss", "QMixerLoss"):
        local = q_network(network(ACTIONS, "action_value"), case.one_hot, group)
        if name == "DQNLoss":
            loss = library.DQNLoss(local, action_space=space, **case.options)
            loss.set_keys(**keys("action", "action_value", value="chosen_action_value"), **ends)
        else:
            mixer = TensorDictModule(
                stock.QMixer((AGENTS,), 4, AGENTS, "cpu"),
                [("agents", "chosen_action_value"), "state"],
                ["chosen_action_value"],
            )
            loss = library.QMixerLoss(local, mixer, action_space=space, **case.options)
        with_moved_targets(loss)
    else:
        maker = stock if case.has_stocks_distribution else library
        actor = masked_actor(maker, case.one_hot, group, network(ACTIONS, "logits"))
        if name == "DiscreteSACLoss":
            critic = network(ACTIONS, "action_value")
            loss = build_sac(library, actor, critic, action_space=space, **case.options)
            loss.set_keys(**keys("action", "action_value"), **ends)
        else:
            loss = getattr(library, name)(actor, network(1, "state_value"), **case.options)
            loss.set_keys(**keys("advantage", "value_target", value="state_value"), **ends)
    loss.make_value_estimator(case.estimator and ValueEstimators[case.estimator], gamma=0.9)
    return loss


def record(case, legal):
    group, each = ("agents",) if case.nested else (), case.shape + case.agents

    def step(extra):
        own = state(each, legal).update(extra)
        if case.network == "Embedding":
            own["observation"] = torch.randperm(own.numel()).view(each) % 5
        own.batch_size = each if group else case.shape
        data = TensorDict({"agents": own}, case.shape) if group else own
        return data.set("state", torch.randn(*case.shape, AGENTS))

    data = step(estimates(each)).set("next", step(outcome(each)))
    if group:
        team = data["next", "agents"].select(*outcome(()))
        data["next"].update(outcome(case.shape) if case.agents else team)
    later = data["next"]
    if "shifted" in case.options:  # which has room for one truncation in a row
        for holder in (later, later[group] if group else later):
            holder["done"] = holder["terminated"].clone()
    ends = later["agents"] if group and case.name == "GAE" else later
    later["truncated"] = ends["done"] & ~ends["terminated"]
    if case.has_weights and (not case.agents or case.name == "QMixerLoss"):
        data["priority_weight"] = torch.rand(case.shape)
    table = (
        nn.Embedding(5, ACTIONS) if case.network == "Embedding" else nn.Linear(FEATURES, ACTIONS)
    )
    behaviour = reads(table, (*group, "observation"), (*group, "logits"))
    data = act(masked_actor(safe, case.one_hot, group, behaviour), data)
    if case.has_advantage and "GAE" not in case.name:
        return data
    return data.exclude(*[(*group, key) for key in ("advantage", "value_target", "state_value")])


def run(library, case, data, folder):
    torch.manual_seed(1)
    module = build(library, case)
    if library is safe:
        module.fill = case.fill
        module.loss_mask_key = "valid" if "valid" in data.keys() else "auto"  # noqa: SIM118
    data = LAYOUTS[case.layout](data.clone(), folder)
    # `results` would pass a copy, which is never locked.
    is_read_only = case.name not in ("DiscreteSACLoss", "DQNLoss", "QMixerLoss")
    if "GAE" not in case.name:
        return results(module, SimpleNamespace(copy=lambda: data) if is_read_only else data)
    torch.manual_seed(2)
    out = module(data.copy())
    return {key: out[key] for key in ("advantage", "value_target")}


def spoil(data, keep, poison):
    def fill(x):
        value = poison if x.is_floating_point() else True if x.dtype == torch.bool else 10**6
        return x.masked_fill(~keep.view(keep.shape + (1,) * (x.ndim - keep.ndim)), value)

    return data.apply(fill)


def check(seed, folder):
    """Returns False where stock TorchRL itself cannot run the case."""
    case = draw(seed)
    torch.manual_seed(seed)
    whole, data = record(case, legal=1), record(case, legal=0.6)
    try:
        expected = run(stock, case, whole, folder)
        on_valid_rows = run(stock, case, data[case.counted], folder)
    except Exception:
        return False
    mixes_rows = case.network in ("centred", "dropout")
    if not (mixes_rows and "skip_done_states" in case.options):  # which stock does by indexing
        # TorchRL's vectorised estimators drop discounts below 1e-7.
        assert_same(run(safe, case, whole, folder), expected, tol=1e-6)

    keep = torch.zeros(case.shape, dtype=torch.bool)
    keep[case.counted] = True
    mask = {case.mask_key: keep.to(case.mask_dtype)}
    found = run(safe, case, data.copy().update(mask), folder)
    poisoned = run(safe, case, spoil(data, keep, case.poison).update(mask), folder)
    assert_same(poisoned, found, tol=0)

    if not mixes_rows:
        for key, x in found.items():
            if x.shape != on_valid_rows[key].shape:
                by_column = key in ("ESS", "explained_variance")
                found[key] = x[case.counted[1:] if by_column else case.counted]
        is_reduced = ["ESS"] if VERSION < 13 else []  # over the empty columns as well
        assert_same(found, on_valid_rows, is_reduced, tol=1e-6)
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
