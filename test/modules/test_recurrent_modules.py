"""`GRUModule` and `LSTMModule`, against TorchRL's and against a plain loop over the steps."""

import inspect
import itertools
import pickle

import pytest
import torch
from tensordict import TensorDict
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torchrl.modules import set_recurrent_mode

import torchrl_safe as safe
from builders.recurrent import HIDDEN, INPUTS
from builders.recurrent import build_module as build
from support import NAN, VERSION, assert_same, since, twins

pytestmark = pytest.mark.usefixtures("float64")
KINDS = ["GRUModule", "LSTMModule"]
LAYERS = [*itertools.product(KINDS, [{}, {"num_layers": 3, "bias": False}, {"python_based": True}])]
# Before 0.15, TorchRL refuses these, or fails on them.
if VERSION >= 15:
    LAYERS += [(kind, {"bidirectional": True, "num_layers": 2}) for kind in KINDS]
    LAYERS += [("LSTMModule", {"proj_size": 2, "num_layers": 2})]


def steps(module, batch, agents=(), rate=0.3, has_states=True):
    data = TensorDict(x=torch.randn(*batch, *agents, INPUTS), batch_size=batch)
    for key, spec in module.make_tensordict_primer().primers.items() if has_states else ():
        data[key] = torch.randn(*batch, *agents, *spec.shape)
    return data.set("is_init", torch.rand(*batch, 1) < rate)


def results(module, data, mode=True, run=None):
    """What is written, and the gradients of a random mix of it for the inputs and the weights."""
    data = data.apply(lambda x: x.clone().requires_grad_(x.is_floating_point()))
    sources = {key: x for key, x in data.items() if x.requires_grad}
    sources |= dict(module.named_parameters())
    with set_recurrent_mode(mode):
        data = run(module, data) if run else module(data)
    out = {key: data[key] for key in module.out_keys}
    if VERSION < 13 and mode and not run:  # TorchRL writes the states that the padding led to
        out = {"y": out["y"]}
    torch.manual_seed(2)
    total = sum((x * torch.randn(x.shape)).sum() for x in out.values())
    grads = torch.autograd.grad(total, list(sources.values()), materialize_grads=True)
    return out | {f"grad {name}": grad for name, grad in zip(sources, grads, strict=True)}


def called(module, data):
    return module(data)


def looped(module, data):
    """PyTorch's layer, on one step of one agent at a time. The batch is `[rows, time]`."""
    layer, x, keys = next(module.children()), data["x"], module.in_keys[1:-1]
    is_init = data["is_init"].reshape(*data.shape, -1).expand(x.shape[:-1])
    written = [x.new_zeros(*x.shape[:-1], data[keys[0]].shape[-1])]
    written += [torch.zeros_like(data[key]) for key in keys]
    for row, agent in itertools.product(range(x.shape[0]), range(x.shape[2])):
        for time in range(x.shape[1]):
            at = row, time, agent
            if time == 0 or is_init[at]:
                states = tuple(data[key][at] for key in keys)
            y, states = layer(x[at][None], states if len(keys) == 2 else states[0])
            states = states if len(keys) == 2 else (states,)
            is_last = time + 1 == x.shape[1] or is_init[row, time + 1, agent]
            for out, value in zip(written, [y[0], *states][: None if is_last else 1], strict=False):
                out[at] = value
    return data.update(dict(zip(module.out_keys, written, strict=True)))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(("kind", "options"), LAYERS)
@pytest.mark.parametrize("has_states", [True, False])
def test_it_equals_torchrls(kind, options, has_states, device):
    ours, theirs = twins(lambda library: build(library, kind, **options))
    for batch, rate in [((11,), 0.3), ((3, 7), 0.3), ((2, 2, 5), 0.3), ((3, 4), 0), ((2, 3), 1)]:
        data = steps(ours, batch, rate=rate, has_states=has_states)
        assert_same(results(ours, data), results(theirs, data))
    for batch in [(), (5,), (2, 3)]:
        data = steps(ours, batch, rate=0.5, has_states=has_states)
        if not (has_states and "proj_size" in options):  # on which TorchRL's fails
            assert_same(results(ours, data, False), results(theirs, data, False))


@pytest.mark.parametrize("mode", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_dropout_acts_in_training_mode_alone(kind, mode, device):
    ours, theirs = twins(lambda library: build(library, kind, num_layers=3, dropout=0.5))
    data = steps(ours, (3, 7))
    keys = ["y"] if VERSION < 13 and mode else ours.out_keys
    with set_recurrent_mode(mode):
        dropped = ours(data.clone())["y"]
        found, expected = (
            {key: x.eval()(data.clone())[key] for key in keys} for x in (ours, theirs)
        )
    assert_same(found, expected)
    assert not torch.allclose(dropped, found["y"])


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("is_init_shape", [(), (1,), (3,), (3, 1)])
@pytest.mark.parametrize("kind", KINDS)
def test_each_agent_has_its_own_state(kind, is_init_shape, is_packed, device, monkeypatch):
    if is_packed:  # as on a GPU
        monkeypatch.setattr("torchrl_safe.functional._recurrence._takes_packed", lambda *_: True)
    module = build(safe, kind, num_layers=2)
    data = steps(module, (2, 7), (3,)).set("is_init", torch.rand(2, 7, *is_init_shape) < 0.3)
    assert_same(results(module, data, run=called), results(module, data, run=looped))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_a_projection_on_any_torchrl():
    layer = torch.nn.LSTM(INPUTS, HIDDEN, 2, batch_first=True, proj_size=2)
    module = safe.LSTMModule(lstm=layer, in_key="x", out_key="y")
    data = steps(module, (2, 7), (3,), has_states=False)
    for key, size in zip(module.in_keys[1:3], (2, HIDDEN), strict=True):
        data[key] = torch.randn(2, 7, 3, 2, size)
    assert_same(results(module, data, run=called), results(module, data, run=looped))


@pytest.mark.parametrize("kind", KINDS)
def test_a_step_of_a_team_is_that_of_each_agent(kind, device):
    ours, theirs = twins(lambda library: build(library, kind))
    data = steps(ours, (6,), (2, 3), rate=0.5)
    flat = data.exclude("is_init").auto_batch_size_(3)
    flat["is_init"] = data["is_init"].view(6, 1, 1, 1).expand(6, 2, 3, 1)
    assert_same(results(ours, data, False), results(theirs, flat, False))


@since(13)
@pytest.mark.parametrize("kind", KINDS)
def test_torchrls_other_backends_take_teams_too(kind, monkeypatch):
    # The fused scan would compile. With recomputation, the same backend is a loop.
    module = build(safe, kind, recurrent_backend="scan", recurrent_recompute="full")
    monkeypatch.delattr("torchrl_safe.modules._recurrent.run_sequences")
    data = steps(module, (2, 5), (3,))
    assert_same(results(module, data, run=called), results(module, data, run=looped))


@pytest.mark.parametrize("kind", KINDS)
def test_a_stored_state_is_read_only_where_a_sequence_starts(kind):
    module = build(safe, kind)
    data = steps(module, (3, 6))
    is_start = data["is_init"].squeeze(-1)
    for mode, is_unread in [(True, ~is_start & (torch.arange(6) > 0)), (False, is_start)]:
        spoiled = data.clone()
        for key in module.in_keys[1:-1]:
            spoiled[key][is_unread] = NAN
        assert_same(results(module, spoiled, mode), results(module, data, mode), tol=0)


class Work(TorchDispatchMode):
    """Counts the entries of every tensor that an operator makes, which bounds time and memory."""

    entries = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        out = operator(*args, **kwargs or {})
        if not operator.is_view:
            self.entries += sum(x.numel() for x in tree_leaves(out) if torch.is_tensor(x))
        return out


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", ["one episode", "one long among short", "rows"])
def test_the_work_grows_as_the_steps_do(kind, layout):
    module, work = build(safe, kind), []
    for count in (20, 200):
        data = steps(module, (4, count // 4) if layout == "rows" else (count,), rate=0)
        if layout == "one long among short":
            data["is_init"][count // 2 :: 2] = True
        with Work() as counted:
            results(module, data)
        work.append(counted.entries)
    assert work[1] < 11 * work[0]


@pytest.mark.parametrize("kind", KINDS)
def test_it_stands_in_for_torchrls(kind):
    ours, theirs = twins(lambda library: build(library, kind))
    assert inspect.signature(type(ours)) == inspect.signature(type(theirs))
    assert (ours.in_keys, ours.out_keys) == (theirs.in_keys, theirs.out_keys)
    assert ours.make_tensordict_primer().primers == theirs.make_tensordict_primer().primers
    ours.load_state_dict(theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())
    data = steps(ours, (4,))
    torch.testing.assert_close(ours(**data), theirs(**data))
    stored = pickle.dumps(ours)
    assert b"torchrl_safe.modules" not in stored
    assert_same(results(pickle.loads(stored), data), results(theirs, data))


@pytest.mark.parametrize("mode", [True, False])
@pytest.mark.parametrize(
    ("key", "shape", "message"),
    [
        ("recurrent_state_h", (2, 5, 1, HIDDEN), r"'recurrent_state_h' has shape \(2, 5, 1, 4\)"),
        ("recurrent_state_c", (2, 5, 3, HIDDEN), r"'recurrent_state_c'.*needs \(2, 5, 3, 1, 4\)"),
        ("is_init", (2, 5, 2), r"'is_init' has shape \(2, 5, 2\)"),
        ("is_init", (2, 5, 2, 1), r"'is_init' has shape \(2, 5, 2, 1\)"),
        ("is_init", (2, 5, 3, 2, 2), r"'is_init' has shape \(2, 5, 3, 2, 2\)"),
        ("x", (2, 5, 3, 7), r"'x' has shape \(2, 5, 3, 7\).*its 3 features"),
        ("is_init", None, "InitTracker"),
        ("recurrent_state_c", None, "'recurrent_state_c'.*both states, or neither"),
    ],
)
def test_a_wrong_entry_is_named(key, shape, message, mode):
    module = build(safe, "LSTMModule")
    data = steps(module, (2, 5), (3,)).exclude(key)
    with pytest.raises(ValueError if shape else KeyError, match=message), set_recurrent_mode(mode):
        module(data.set(key, torch.zeros(shape)) if shape else data)


def test_an_empty_batch():
    module = build(safe, "GRUModule", default_recurrent_mode=True)
    assert module(steps(module, (0, 5)))["y"].shape == (0, 5, HIDDEN)


def test_a_step_compiles_whole_and_a_sequence_runs_under_compilation():
    module = build(safe, "GRUModule", python_based=True)
    for mode in (False, True):
        data = steps(module, (2, 3), (2,))
        compiled = torch.compile(module, backend="eager", fullgraph=not mode)
        with set_recurrent_mode(mode):
            torch.testing.assert_close(compiled(data.copy())["y"], module(data)["y"])


def test_recurrent_mode_needs_time():
    module = build(safe, "GRUModule", default_recurrent_mode=True)
    with pytest.raises(ValueError, match=r"found batch size \[\]"):
        module(steps(module, ()))


def test_selected_outputs():
    gru = safe.GRUModule(3, 2, in_key="x", out_key="y")
    step = TensorDict(x=torch.randn(4, 3), is_init=torch.ones(4, 1).bool(), batch_size=4)
    expected = gru(step.copy())["y"]
    out = gru.select_out_keys("y")(step)
    assert torch.equal(out["y"], expected)
    if VERSION >= 15:  # an older tensordict may keep a nested output
        assert ("next", "recurrent_state") not in out
