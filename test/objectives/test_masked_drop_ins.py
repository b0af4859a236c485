"""TorchRL's other losses under `masked`, by the three comparisons."""

import inspect

import pytest
import torch
from tensordict import TensorDict

import torchrl_safe as safe
from builders.continuous import NAMES, build, transitions
from builders.networks import mlp, reads
from support import (
    DRAWS_ANEW,
    MASK,
    NAN,
    VERSION,
    SameNoise,
    assert_same,
    at,
    close,
    cut,
    needs_new,
    padded,
    results,
    spoiled,
    stock,
    trained,
    twins,
)
from torchrl_safe.testing import assert_no_leak

pytestmark = [
    pytest.mark.usefixtures("device", "dtype"),
    pytest.mark.filterwarnings("ignore:.*scalar_output_mode"),
]
each_loss = pytest.mark.parametrize("name", NAMES)

KEEP = torch.tensor([1, 1, 0, 1, 0, 0, 1, 1, 1, 0], device="cpu").bool()
SKIP_ONLY = ["CrossQLoss", "TD3BCLoss"]
NO_AGENTS = ["TQCLoss", "CQLLoss", "GAILLoss", "RNDLoss"]
STATIC_SINCE = {"SACLoss": 11, "TD3Loss": 11, "DDPGLoss": 11, "CQLLoss": 15, "IQLLoss": 15}
STATIC = [n for n in NAMES if n not in SKIP_ONLY and STATIC_SINCE.get(n, 14) <= VERSION]
OPTIONS = {
    "SACLoss": [{"skip_done_states": True}, {"reduction": "sum"}, {"estimator": "TDLambda"}],
    "DDPGLoss": [{"estimator": "TDLambda"}, {"estimator": "TD1"}],
    "CQLLoss": [{"with_lagrange": True}, {"max_q_backup": True}],
    "GAILLoss": [{"use_grad_penalty": True}],
    "ReinforceLoss": [{"estimator": "TD0"}],
}
CASES = [(name, options) for name in NAMES for options in [{}, *OPTIONS.get(name, [])]]


@pytest.fixture
def dtype(request):
    """float64, but for the two losses in which TorchRL spells out float32."""
    name = getattr(request.node, "callspec", None) and request.node.callspec.params.get("name")
    torch.set_default_dtype(torch.float32 if name in ("GAILLoss", "RNDLoss") else torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def keep():
    return KEEP.to(torch.get_default_device())


def counted(data, keep, name, options):
    """What TorchRL gets. A one-step target has no return to cut."""
    has_returns = name == "ReinforceLoss" or "estimator" in options
    return cut(data, keep) if has_returns else data[keep]


def pair(name, **options):
    is_wrong = name == "ReinforceLoss" and DRAWS_ANEW
    return twins(lambda library: build(safe if is_wrong else library, name, **options))


def step(loss, data):
    """`results`, and what the loss has written."""
    data, before = data.copy(), set(data.keys(True, True))
    found = results(loss, type("Same", (), {"copy": lambda: data}))
    return found | {f"wrote {k}": x for k, x in data.items(True, True) if k not in before}


@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_every_draw_and_written_entry_equals_stocks(name, options, keep):
    ours, theirs = pair(name, **options)
    data = transitions((10,))
    assert_same(step(ours, data), step(theirs, data), tol=1e-6)
    assert_same(step(ours, padded(data, keep | True)), step(theirs, data), tol=1e-6)
    expected = step(theirs, counted(data, keep, name, options))
    assert_same(at(keep, step(ours, spoiled(data, keep))), expected, tol=1e-6)


@each_loss
def test_rows_of_padded_episodes(name):
    options = {"estimator": "TDLambda"} if name == "DDPGLoss" else {}
    ours, theirs = pair(name, **options)
    data, keep = transitions((3, 4)), torch.arange(4) < torch.tensor([[4], [1], [3]])
    if name == "TD3BCLoss":
        with pytest.raises(ValueError, match='Pass fill="skip"'):
            ours(spoiled(data, keep))
    ours.fill = "skip"  # which draws TorchRL's noise
    found = step(ours, spoiled(data, keep))
    assert_same(at(keep, found), step(theirs, cut(data, keep)), tol=1e-6)


@pytest.mark.parametrize(("name", "fill"), [("SACLoss", "skip"), ("DDPGLoss", "zeros")])
def test_the_audit_finds_nothing(name, fill, keep):
    data = transitions((10,)).exclude("collector_action", "collector_observation")
    assert_no_leak(build(safe, name, fill=fill), padded(data, keep), MASK)


@pytest.mark.parametrize("name", ["TD3Loss", "REDQLoss"])
def test_as_many_rows_as_critics(name):
    ours, theirs = pair(name)
    data, keep = transitions((7,)), torch.arange(7) >= 7 - ours.num_qvalue_nets
    assert ours(padded(data, keep))["state_action_value_actor"].shape == (ours.num_qvalue_nets, 7)
    assert_same(at(keep, step(ours, padded(data, keep))), step(theirs, data[keep]))


@pytest.mark.parametrize("name", [name for name in NAMES if name != "RNDLoss"])
def test_unreduced_losses_hold_0_where_masked(name, keep):
    ours, theirs = pair(name, reduction="none")
    data = transitions((10,))
    expected = step(theirs, cut(data, keep))
    assert_same(at(keep, step(ours, spoiled(data, keep))), expected, tol=1e-6)


@pytest.mark.parametrize(
    ("name", "options"),
    [(n, options) for n, options in CASES if n in STATIC and "use_grad_penalty" not in options],
    ids=str,
)
@pytest.mark.parametrize(("fill", "has_weights"), [("zeros", False), ("copy", True)])
def test_a_static_fill_is_exact(name, options, fill, has_weights, keep):
    ours, theirs = pair(name, **options)
    ours.fill, data = fill, transitions((10,))
    if has_weights:
        data["priority_weight"] = torch.rand(10)
    with SameNoise():
        found = at(keep, step(ours, spoiled(data, keep)))
        expected = step(theirs, counted(data, keep, name, options))
    assert_same(trained(found), trained(expected), tol=1e-6)
    if "wrote td_error" in expected:
        close(found["wrote td_error"], expected["wrote td_error"])
    assert_same(step(ours, spoiled(data, keep)), step(ours, padded(data, keep)), tol=0)


@pytest.mark.parametrize("name", [name for name in NAMES if name not in STATIC or "GAIL" in name])
def test_a_static_fill_that_would_not_be_exact_is_refused(name, keep):
    loss = build(safe, name, fill="zeros", **OPTIONS["GAILLoss"][0] if "GAIL" in name else {})
    with pytest.raises((ValueError, NotImplementedError), match='Pass fill="skip"'):
        loss(padded(transitions((10,)), keep))


@pytest.mark.parametrize("name", [name for name in STATIC if name not in NO_AGENTS])
@pytest.mark.parametrize("fill", ["skip", "zeros"])
def test_dead_agents_equal_stock_on_the_living(name, fill):
    ours, theirs = twins(lambda library: build(library, name, ("agents",), "TD0"))
    ours.loss_mask_key, ours.fill = ("agents", "alive"), fill
    each, alive = transitions((5, 3)), torch.rand(5, 3) < 0.6
    alive[1] = False

    def team(each):
        steps = {"agents": each.exclude("next"), "next": {"agents": each["next"]}}
        return TensorDict(steps, each.shape[:1])

    data = team(spoiled(each, alive).exclude("collector")).set(("agents", "alive"), alive)
    with SameNoise():
        found, expected = results(ours, data), results(theirs, team(each[alive]))
    assert_same(trained(found), trained(expected))


def flattened(out, name=""):
    if isinstance(out, tuple | dict):
        items = out.items() if isinstance(out, dict) else enumerate(out)
        return {k: x for key, part in items for k, x in flattened(part, f"{name}/{key}").items()}
    return {} if out is None else {name: out}


@each_loss
def test_each_method_for_a_single_term(name, keep):
    ours, theirs = pair(name)
    data = transitions((10,)).set("value_target", torch.randn(10, 1))
    theirs(data)  # some terms read what another has written
    data = data.detach()
    compared = []
    for method in dir(theirs):
        function = getattr(type(theirs), method, None)
        is_term = inspect.isfunction(function) and method[0] != "_" and "_v1_" not in method
        if not is_term or list(inspect.signature(function).parameters)[1:] != ["tensordict"]:
            continue
        if method == "value_loss" and name in ("SACLoss", "TQCLoss"):
            continue  # of SAC's first version, as below
        if method in ("forward", "alpha_prime_loss", "alpha_loss"):
            continue
        sides = []
        for loss, batch in ((ours, spoiled(data, keep)), (theirs, data[keep])):
            torch.manual_seed(2)
            sides.append(flattened(getattr(loss, method)(batch)))
        assert_same(at(keep, sides[0]), sides[1], tol=1e-6)
        compared.append(method)
    assert compared or name in ("REDQLoss", "GAILLoss", "RNDLoss")


@pytest.mark.parametrize("fill", ["skip", "zeros"])
def test_the_temperatures_term_needs_the_batch_once_rows_are_masked(fill, keep, device):
    ours, theirs = twins(lambda library: build(library, "SACLoss"))
    ours.fill, data = fill, transitions((10,))
    log_prob = ours.actor_loss(data)[1]["log_prob"]
    close(ours.alpha_loss(log_prob), theirs.alpha_loss(log_prob))
    log_prob = ours.actor_loss(data := padded(data, keep))[1]["log_prob"]
    with pytest.raises(TypeError, match="`alpha_loss` got no `tensordict`"):
        ours.alpha_loss(log_prob)
    close(ours.alpha_loss(log_prob, data), theirs.alpha_loss(log_prob) * keep)


def test_sac_with_a_value_network_defaults_to_a_static_fill():
    def make(library):
        value = reads(mlp(1), "observation", "state_value")
        return build(library, "SACLoss", value_network=value)

    ours, theirs = twins(make)
    data, keep = transitions((8,)), torch.arange(8) % 4 < 3
    with SameNoise():
        assert_same(
            *map(trained, (results(ours, spoiled(data, keep)), results(theirs, data[keep])))
        )
    ours.fill = "skip"
    with pytest.raises(ValueError, match=r"`value_network=.*needs the shape"):
        ours(padded(data, keep))


@each_loss
def test_the_signature_is_torchrls_with_four_more_arguments(name):
    ours = list(inspect.signature(getattr(safe, name)).parameters)
    theirs = list(inspect.signature(getattr(stock, name).__init__).parameters)[1:]
    assert ours[: len(theirs) - ("kwargs" in theirs)] == [x for x in theirs if x != "kwargs"]
    assert ours[-4:] == ["loss_mask_key", "fill", "agent_keys", "group"]


def test_a_terminal_index_out_of_range_is_harmless():
    actor = reads(torch.nn.Embedding(3, 2), "observation", "action")
    critic = reads(torch.nn.Linear(2, 1), "action", "state_action_value")
    loss, data = safe.TD3Loss(actor, critic, bounds=(-1, 1)), transitions((10,))
    stock.SoftUpdate(loss, eps=0.5)
    data["observation"], data["next", "observation"] = torch.randint(3, (2, 10))
    data["next", "terminated"][0] = True
    expected = results(loss, data)
    data["next", "observation"][0] = 99
    assert_same(results(loss, data), expected, tol=0)


@pytest.mark.parametrize("name", [name for name in NAMES if name == "RNDLoss"])
def test_a_terminal_observation_counts_where_it_is_what_is_learnt(name):
    data = transitions((10,))
    data["next", "terminated"][0], data["next", "observation"][0] = True, NAN
    assert build(safe, name, update_fraction=1.0)(data)["loss_predictor"].isnan()


@needs_new
def test_a_static_fill_compiles_whole(keep, pytestconfig):
    loss, data = build(safe, "DDPGLoss", fill="zeros"), spoiled(transitions((10,)), keep)
    expected = step(loss, data)
    torch.compiler.reset()
    loss.compile(fullgraph=True, backend=pytestconfig.getoption("backend"))
    assert_same(step(loss, data), expected)


@needs_new
@pytest.mark.parametrize("name", ["CQLLoss", "CrossQLoss"])
def test_the_temperatures_term_of_cql_and_crossq(name, keep):
    ours, theirs = twins(lambda library: build(library, name, alpha_init=2.0))
    found, whole = [], transitions((10,))
    for loss, data in ((ours, spoiled(whole, keep)), (theirs, whole[keep])):
        torch.manual_seed(2)
        metadata = loss.actor_loss(data)[1]
        term = loss.alpha_loss(metadata if name == "CQLLoss" else metadata["log_prob"], data)
        found.append(flattened(term))
    assert_same(*found)
