"""`GRPOLoss` and `DAPO` on an actor that needs no transformers."""

import pickle
import subprocess
import sys

import pytest
import torch
from tensordict import TensorDict, lazy_stack
from torchrl.modules.distributions import LLMMaskedCategorical
from torchrl.objectives import llm as stock

import torchrl_safe as safe
from support import INF, MASK, NAN, VERSION, assert_same, close, needs_new, results, since
from torchrl_safe.testing import assert_no_leak
from watching import no_synchronisation

pytestmark = pytest.mark.usefixtures("device", "float64")

TOKENS, OLD, REF = ("tokens", "full"), ("log_probs", "full"), ("next", "ref_log_probs", "full")
PENALTIES = {"kl_to_ref_coeff": 0.3, "kl_to_inference_coeff": 0.2}
OPTIONS = [
    {},
    {"entropy_bonus": False, "kl_to_inference_coeff": 0.0, "kl_to_ref_coeff": 0.0},
    PENALTIES | {"clip_epsilon": (0.1, 0.3), "entropy_coeff": 0.4},
    PENALTIES | {"aggregation": "prompt_mean"},
    PENALTIES | {"aggregation": "prompt_mean", "kl_mask_threshold": 0.02},
    PENALTIES | {"kl_mask_threshold": 0.05},
    PENALTIES | {"aggregation": "none", "kl_mask_threshold": 0.05},
    {"reduction": "none"},
]
every_option = pytest.mark.parametrize("options", OPTIONS, ids=str)


class Actor(torch.nn.Module):
    """Adds a bias to the logits that the batch holds."""

    def __init__(self):
        super().__init__()
        self.bias, self.in_keys = torch.nn.Parameter(torch.linspace(0, 0.2, 7)), ["scores"]

    def get_dist(self, data, **_):
        left = {"as_padded_tensor": True, "padding_side": "left"}
        logits = data.get("scores", **left) + self.bias
        return LLMMaskedCategorical(logits, data.get("counts", **left))


def completions(rows=4, length=5, advantage=(1, 1)):
    logits, tokens = torch.randn(rows, length, 7), torch.randint(7, (rows, length))
    current = logits.log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
    entries = {key: current + 0.4 * torch.randn_like(current) for key in (OLD, REF)}
    entries |= {"scores": logits, TOKENS: tokens, "counts": tokens >= 0}
    return TensorDict(entries | {"advantage": torch.randn(rows, *advantage)}, [rows])


def outputs(library, data, name="GRPOLoss", **options):
    loss = getattr(library, name)(Actor(), **options)
    return {key: x for key, x in results(loss, data).items() if isinstance(x, torch.Tensor)}


def left_padded(data, width, value):
    def pad(x):
        filler = value if x.is_floating_point() else 0 if x.dtype == torch.bool else -100
        return torch.cat([x.new_full((len(x), width, *x.shape[2:]), filler), x], 1)

    return data.apply(lambda x: pad(x) if x.shape[1] > 1 else x)


@every_option
@pytest.mark.parametrize("advantage", [(1, 1), (5, 1)])
def test_equals_stock_with_nothing_masked(options, advantage):
    data = completions(advantage=advantage)
    assert_same(outputs(safe, data, **options), outputs(stock, data, **options))


@pytest.mark.parametrize("options", OPTIONS[:6], ids=str)
@pytest.mark.parametrize("poison", [0.0, NAN, INF])
def test_equals_stock_without_the_padding_and_the_empty_completion(options, poison):
    data = completions(advantage=(5, 1))
    padded = left_padded(data, 5, poison)
    padded["counts"][0], padded["advantage"][0] = False, poison
    assert_same(outputs(safe, padded, **options), outputs(stock, data[1:], **options))


@pytest.mark.parametrize("nested", [False, True])
def test_ragged_rows_equal_stock_on_their_tokens_in_one_row(nested):
    whole = completions(1, 9, advantage=(9, 1))
    spans = [slice(0, 2), slice(2, 6), slice(6, 9)]
    rows = lazy_stack([whole[0].apply(lambda x, span=span: x[span]) for span in spans])
    if nested:
        advantage = rows.get("advantage", as_nested_tensor=True, layout=torch.jagged)
        rows = TensorDict(advantage=advantage, batch_size=[3]).update(
            {
                key: rows.get(key, as_padded_tensor=True, padding_side="left")
                for key in ("scores", "counts", TOKENS, OLD, REF)
            }
        )
    assert_same(outputs(safe, rows, **PENALTIES), outputs(stock, whole, **PENALTIES))


def test_ragged_entries_of_other_lengths_are_refused():
    rows = [completions(1, length)[0] for length in (3, 5)]
    rows[0][OLD] = rows[0][OLD][1:]
    with pytest.raises(ValueError, match=r"`sample_log_prob` have the lengths \[2, 5\]"):
        safe.GRPOLoss(Actor())(lazy_stack(rows))


@since(14)
def test_a_ragged_reference_is_padded_as_in_stock():
    data = lazy_stack(list(completions(2).unbind(0)))
    data[0][REF] = data[0][REF][:3]
    options = {"ref_log_prob_padding_side": "right", "ref_log_prob_padding_value": -2.0}
    assert_same(*(outputs(library, data, **options, **PENALTIES) for library in (safe, stock)))


def test_dapo_equals_stock():
    data, options = completions(), {"clip_epsilon": (0.2, 0.28)}
    theirs = "DAPO" if VERSION >= 14 else "GRPOLoss"  # the older DAPO cannot be built
    assert_same(outputs(safe, data, "DAPO", **options), outputs(stock, data, theirs, **options))
    assert type(safe.DAPO(Actor())(data)) is stock.DAPOLossOutput


@pytest.mark.parametrize("options", [OPTIONS[4], OPTIONS[6]], ids=str)
def test_poison_changes_nothing(options):
    data, loss = completions(advantage=(5, 1)), safe.GRPOLoss(Actor(), **options)
    data["counts"] = torch.rand(4, 5) < 0.6
    assert_no_leak(loss, data, "counts")
    assert_no_leak(loss, data.set(MASK, torch.arange(4) > 0), MASK)


@every_option
def test_an_empty_batch_gives_zeros(options):
    data = completions().apply(lambda x: torch.full_like(x, NAN if x.is_floating_point() else 0))
    found = outputs(safe, data, **options)
    assert "ESS" in found
    assert not any(x.any() for name, x in found.items() if "buffer" not in name)


@pytest.mark.parametrize("options", [{}, {"kl_mask_threshold": 0.05}], ids=str)
def test_a_stored_nan_shows_until_it_is_masked(options):
    data = completions()
    data[OLD][:, 0] = NAN
    assert outputs(safe, data, **options)["loss_objective"].isnan()
    expected = outputs(stock, data.apply(lambda x: x[:, 1:] if x.shape[1] > 1 else x), **options)
    data["scored"] = ~data[OLD].isnan()
    assert_same(outputs(safe, data, loss_mask_key="scored", **options), expected)


def test_an_overflowed_ratio_beyond_the_threshold_is_harmless():
    data = completions().set("advantage", -torch.ones(4, 1, 1))
    data[OLD][0, 0] = -1e4
    found = outputs(safe, data, kl_mask_threshold=0.1, **PENALTIES)
    assert all(x.isfinite().all() for x in found.values())


def test_keys_state_and_pickles_are_as_in_stock():
    ours, theirs = (library.GRPOLoss(Actor(), clip_epsilon=0.1) for library in (safe, stock))
    for loss in (ours, theirs):
        loss.set_keys(advantage="score")
    assert (ours.in_keys, ours.out_keys) == (theirs.in_keys, theirs.out_keys)
    data = completions().rename_key_("advantage", "score")
    fresh = safe.GRPOLoss(Actor())
    fresh.set_keys(advantage="score")
    fresh.load_state_dict(theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())
    before = set(data.keys(True))
    close(pickle.loads(pickle.dumps(fresh))(data).loss_objective, theirs(data).loss_objective)
    assert set(data.keys(True)) == before


@pytest.mark.parametrize("name", ["aggregation", "reduction", "masking_strategy"])
def test_bad_options(name):
    with pytest.raises(ValueError, match=f"`{name}` must be one of"):
        safe.GRPOLoss(Actor(), **{name: "other"})


@pytest.mark.parametrize("option", [{"gamma": 0.9}, {"clip_value": True}, {"reduction": "sum"}])
def test_an_option_that_torchrl_drops_warns(option):
    with pytest.warns(UserWarning, match=f"`{next(iter(option))}=.* has no effect"):
        safe.GRPOLoss(Actor(), **option)


def test_bad_inputs():
    with pytest.raises(TypeError, match="no argument"):
        safe.GRPOLoss(Actor(), kl_coeff=0.1)
    with pytest.raises(TypeError, match="no `agent_keys`"):
        safe.GRPOLoss(Actor(), agent_keys=["scores"])
    with pytest.raises(TypeError, match=r"`actor_network` must be .* found Linear"):
        safe.GRPOLoss(torch.nn.Linear(1, 1))(completions())
    with pytest.raises(KeyError, match="`ref_log_probs` entry"):
        safe.GRPOLoss(Actor(), **PENALTIES)(completions().exclude("next"))
    with pytest.raises(ValueError, match="`advantage` has shape"):
        safe.GRPOLoss(Actor())(completions(advantage=(4, 1)))


@pytest.mark.parametrize("name", ["TokenPPOLoss", "GRPOLoss", "DAPO", "SFTLoss"])
def test_skipping_is_refused(name):
    options = {"tokenizer": object()} if name == "SFTLoss" else {}
    with pytest.raises(ValueError, match="`fill` must be one of"):
        getattr(safe, name)(Actor(), fill="skip", **options)
    loss = getattr(safe, name)(Actor(), **options)
    assert loss.fill == "copy"
    with pytest.raises(ValueError, match="`fill` must be one of"):
        loss.fill = "skip"


def test_no_synchronisation(device):
    loss, data = safe.GRPOLoss(Actor(), **OPTIONS[4]), completions().set(MASK, torch.arange(4) > 0)
    with no_synchronisation(device):
        loss(data).loss_objective.sum().backward()
    assert loss.actor_network.bias.grad.any()


@needs_new
def test_compiles_whole_with_the_same_numbers(pytestconfig):
    torch.compiler.reset()
    loss, data = safe.GRPOLoss(Actor(), **OPTIONS[4]), completions().set(MASK, torch.arange(4) > 0)
    compiled = torch.compile(loss, fullgraph=True, backend=pytestconfig.getoption("backend"))
    torch.testing.assert_close(compiled(data).to_dict(), loss(data).to_dict())


@needs_new
def test_the_package_imports_torchrls_language_model_code_on_first_use_only():
    code = (
        "import sys, torchrl_safe\n"
        "assert 'torchrl.modules.llm' not in sys.modules\n"
        "from torchrl_safe import GRPOLoss, SFTLoss\n"
        "assert 'transformers' not in sys.modules and GRPOLoss().out_keys"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
