"""Each class stands in for TorchRL's: its arguments, its methods, and what we override of it."""

import copy
import inspect
import os
import pydoc
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from tensordict import TensorDictBase, unravel_key

import torchrl_safe as safe
from builders.drop_ins import MULTI_AGENT, build
from support import MASK, NAN, VERSION, stock

LOSSES = ["DiscreteSACLoss", "DQNLoss", "QMixerLoss", "A2CLoss"]
LOSSES += ["PPOLoss", "ClipPPOLoss", "KLPENPPOLoss"]
MODULES = [*LOSSES, "GAE", "TD0Estimator", "TD1Estimator", "TDLambdaEstimator", *MULTI_AGENT]
ROWS = 5  # of 8, which count


def select_and_reset(module, data):
    first = module.out_keys[0]
    selected = module.select_out_keys(first)(data.copy()).keys(True, True)
    assert first in selected
    assert module.out_keys == [first]
    module.reset_out_keys()
    return [set(selected), set(module(data.copy()).keys(True, True)), module.out_keys]


def network_name(module):
    return next(name for name, _ in module.named_children() if "_params" in name)[: -len("_params")]


def swap_the_network(module, data):
    network = module.get_stateful_net(network_name(module), copy=True)
    torch.nn.init.constant_(next(network.parameters()), 0.1)
    module.from_stateful_net(network_name(module), network)
    return module(data)


def temperatures_term(module, data):
    log_prob = module.actor_loss(data)[1]["log_prob"]
    return module.alpha_loss(log_prob, *[data] * isinstance(module, safe.DiscreteSACLoss))


def entropy_bonus(module, data):
    """It takes a distribution, and has a value for each row. Only those that count are compared."""
    return module.get_entropy_bonus(module.actor_network.get_dist(data[:ROWS]))


def then_call(method, *args, **kwargs):
    def use(module, data):
        getattr(module, method)(*args, **kwargs)
        return module(data)

    return use


def built_by(method, *args):
    def use(module, data):
        options = {"gamma": 0.9} | ({"lmbda": 0.8} if hasattr(module, "lmbda") else {})
        options |= {"value_network": module.value_network}
        return getattr(type(module), method)(*args, **options)(data.refine_names("time"))

    return use


# How to call what needs other arguments than a tensordict. None: it reads no data.
USES = {
    "select_out_keys": select_and_reset,
    "deepcopy": lambda module, data: copy.deepcopy(module)(data),
    "alpha_loss": temperatures_term,
    "get_entropy_bonus": entropy_bonus,
    "get_stateful_net": swap_the_network,
    "from_stateful_net": swap_the_network,
    "set_vmap_randomness": then_call("set_vmap_randomness", "same"),
    "make_value_estimator": then_call("make_value_estimator", gamma=0.5),
    "for_loss": built_by("for_loss", None),
    "for_recurrent": built_by("for_recurrent"),
    "convert_to_functional": None,
    "register_coeff_buffer": None,
    "is_tdmodule_compatible": None,
    "reset_parameters_recursive": None,
}


def use_of(attribute):
    def use(module, data):
        found = getattr(module, attribute)
        if not inspect.isroutine(found):
            return found
        needed = [
            name
            for name, p in inspect.signature(found).parameters.items()
            if name == "tensordict" or (p.default is p.empty and p.kind < p.VAR_POSITIONAL)
        ]
        if needed not in ([], ["tensordict"]):
            raise SystemExit(f"Add {attribute} to USES.")
        return found(*[data] * len(needed))

    return USES.get(attribute, use)


def values_in(found, name=()):
    """Tensors at the rows that count, plain values, and for anything else its class's name."""
    if isinstance(found, tuple | list | dict | TensorDictBase):
        is_keys = isinstance(found, list) and all(isinstance(x, str | tuple) for x in found)
        if is_keys:
            return {name: {str(unravel_key(key)) for key in found}}
        items = found.items() if hasattr(found, "items") else enumerate(found)
        return {
            k: v
            for key, x in items
            if key != "collector"
            for k, v in values_in(x, (*name, key)).items()
        }
    if isinstance(found, torch.Tensor):
        return {name: (found[:ROWS] if found.shape[:1] == (8,) else found).detach().double()}
    if isinstance(found, set):
        return {name: found - {MASK}}
    return {name: found if isinstance(found, str | int | float | None) else type(found).__name__}


def public_behaviour(library, name):
    """What each public attribute gives: for ours on poisoned padding, for stock without it."""
    names = [
        x for x in dir(getattr(stock, name)) if x[0] != "_" and not hasattr(torch.nn.Module, x)
    ]
    outcomes = {}
    for attribute in [*names, "forward", "deepcopy"]:
        if (use := use_of(attribute)) is None:
            continue
        torch.manual_seed(0)
        module, data = build(library, name)
        if library is stock or name == "EGreedyModule":
            data = data[:ROWS].clone()
        else:
            for x in data.values(True, True):
                x[ROWS:] = NAN if x.is_floating_point() else 1 if x.dtype == torch.bool else 10**6
            data[MASK] = torch.arange(8) < ROWS
        try:
            outcomes[attribute] = values_in(use(module, data))
        except Exception as error:
            outcomes[attribute] = error
    return outcomes


def is_same(ours, theirs):
    if isinstance(ours, Exception) or ours.keys() != theirs.keys():
        return False
    return all(
        x.shape == ours[key].shape and torch.allclose(ours[key], x, rtol=1e-6, atol=1e-6)
        if isinstance(x, torch.Tensor)
        else ours[key] == x
        for key, x in theirs.items()
    )


def compare_with_stock_built_last():
    torch.set_default_dtype(torch.float64)
    names = [*MODULES, "EGreedyModule"]
    ours, theirs = ({n: public_behaviour(lib, n) for n in names} for lib in (safe, stock))
    for attribute in (
        "select_out_keys",
        "forward",
        "actor_loss",
        "qvalue_loss",
        "get_stateful_net",
    ):
        assert not isinstance(theirs["DiscreteSACLoss"][attribute], Exception), attribute
    differences = [
        (name, attribute, ours[name][attribute], expected)
        for name in names
        for attribute, expected in theirs[name].items()
        if not isinstance(expected, Exception) and not is_same(ours[name][attribute], expected)
    ]
    assert not differences, "\n".join(map(str, differences))


def test_every_public_method_in_a_process_that_has_built_no_stock_class():
    code = "import test_drop_in; test_drop_in.compare_with_stock_built_last()"
    paths = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    process = subprocess.run(
        [sys.executable, "-W", "ignore", "-c", code],
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("name", MODULES)
def test_the_signature_is_torchrls_with_four_more_arguments(name):
    ours = inspect.signature(getattr(safe, name)).parameters
    theirs = list(inspect.signature(getattr(stock, name).__init__).parameters.values())[1:]
    assert not any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in ours.values())
    named = [p for p in theirs if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    assert list(ours.values())[: len(named)] == named
    assert list(ours)[-4:] == ["loss_mask_key", "fill", "group", "agent_keys"]
    assert "normalize_advantage" in ours or "PPO" not in name
    assert "gamma" in ours or name == "DiscreteSACLoss"
    assert "*args" not in pydoc.render_doc(getattr(safe, name).__init__)


@pytest.mark.parametrize(
    ("name", "method", "since"),
    [
        ("DiscreteSACLoss", "_alpha", 11),
        ("KLPENPPOLoss", "_set_in_keys", 11),
        ("GAE", "_sanitize_next_obs_nan", 13),
        ("TD0Estimator", "_sanitize_next_obs_nan", 13),
    ],
)
def test_a_private_method_that_we_override_is_still_torchrls(name, method, since):
    assert hasattr(getattr(stock, name), method) == (since <= VERSION)


def test_set_keys_still_calls_the_private_method_that_the_token_loss_overrides(monkeypatch):
    calls = []
    monkeypatch.setattr(
        safe.TokenPPOLoss, "_forward_value_estimator_keys", lambda _, **keys: calls.append(keys)
    )
    safe.TokenPPOLoss().set_keys(mask="kept")
    assert calls == [{"mask": "kept"}]


@pytest.mark.parametrize("name", MODULES)
def test_no_other_private_method_is_overridden(name):
    ours = [c for c in getattr(safe, name).__mro__ if c.__module__.startswith("torchrl_safe")]
    own = {
        key
        for cls in ours
        for key, x in vars(cls).items()
        if key[0] == "_" != key[1] and isinstance(x, property | staticmethod | type(build))
    }
    overridden = {key for key in own if hasattr(getattr(stock, name), key)}
    assert overridden <= {"_alpha", "_sanitize_next_obs_nan", "_set_in_keys"}


def test_the_version_is_the_packages():
    assert safe.__version__ == version("torchrl_safe")
