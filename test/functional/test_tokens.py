import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from support import FLOATS, INF, NAN, close
from torchrl_safe import MaskedCategorical, token_log_probs, token_log_probs_from_hidden
from torchrl_safe.testing import assert_no_leak

pytestmark = pytest.mark.usefixtures("device")


def through_identity(logits, tokens, mask=None, **options):
    """The from-hidden form on one row of logits, which it gets as its bias."""
    hidden, weight = logits.new_zeros(*tokens.shape, 1), logits.new_zeros(logits.shape[-1], 1)
    return token_log_probs_from_hidden(
        hidden, weight, tokens, mask, bias=logits.flatten(), **options
    )


both_forms = pytest.mark.parametrize("function", [token_log_probs, through_identity])


def by_formula(logits, tokens, mask, temperature):
    log_probs = (logits.double() / (temperature or 1)).log_softmax(-1)
    entropy = -(log_probs.exp() * log_probs.masked_fill(log_probs.isinf(), 0)).sum(-1)
    return log_probs.gather(-1, tokens.unsqueeze(-1)).squeeze(-1) * mask, entropy * mask


def assert_agree(found, expected, leaves, tol):
    weights = [torch.randn(x.shape, dtype=torch.float64) for x in expected]
    for a, b in zip(found, expected, strict=True):
        close(a, b, 1e-10 if a.dtype == torch.float64 else 2e-5)
    grads = [torch.autograd.grad(side, leaves, weights) for side in (found, expected)]
    for a, b in zip(*grads, strict=True):
        close(a, b, tol)


def tolerance(dtype):
    return max(2e-5, 2 * torch.finfo(dtype).eps)


temperatures = st.sampled_from([0, 0.5, 1, 2])


@given(
    st.sampled_from(
        [
            ((0, 3), 5),
            ((), 4),
            ((2, 3), 1),
            ((2, 5), 70_000),
            ((5, 2), 60_000),
            ((2,), 250_000),
            ((2, 2, 3), 9),
        ]
    ),
    st.sampled_from(FLOATS),
    temperatures,
    st.booleans(),
)
def test_from_logits_against_float64(sizes, dtype, temperature, autocast):
    shape, vocabulary = sizes
    tokens, mask = torch.randint(vocabulary, shape), torch.rand(shape) < 0.7
    allowed = (torch.rand(*shape, vocabulary) < 0.5).scatter(-1, tokens.unsqueeze(-1), True)
    logits = (3 * torch.randn(allowed.shape)).masked_fill(~allowed, -INF).to(dtype).requires_grad_()
    with torch.autocast(logits.device.type, enabled=autocast):
        found = token_log_probs(logits, tokens, mask, temperature=temperature, with_entropy=True)
    assert_agree(found, by_formula(logits, tokens, mask, temperature), [logits], tolerance(dtype))


@given(
    st.sampled_from([((0, 3), 5), ((2, 3), 1), ((3,), 2500), ((2, 300), 30), ((520,), 1030)]),
    st.sampled_from(FLOATS),
    temperatures,
    st.booleans(),
)
def test_from_hidden_against_float64(sizes, dtype, temperature, autocast):
    shape, vocabulary = sizes
    ruled_out = min(1024, vocabulary // 2)  # in the largest vocabulary, a whole tile
    tokens, mask = torch.randint(ruled_out, vocabulary, shape), torch.rand(shape) < 0.7
    hidden, weight, bias = (
        torch.randn(s).to(dtype) for s in ((*shape, 4), (vocabulary, 4), vocabulary)
    )
    bias[:ruled_out] = -INF
    leaves = [x.requires_grad_() for x in (hidden, weight, bias)]
    options = {"bias": bias, "temperature": temperature, "with_entropy": True}
    with torch.autocast(hidden.device.type, enabled=autocast):
        found = token_log_probs_from_hidden(hidden, weight, tokens, mask, **options)
    logits = hidden.double() @ weight.double().T + bias.double()
    assert_agree(found, by_formula(logits, tokens, mask, temperature), leaves, 2 * tolerance(dtype))


@pytest.mark.parametrize("with_entropy", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_poison_changes_nothing(with_entropy, dtype):
    mask, tokens = torch.tensor([[1, 0, 0.5], [0, 0, 0]]), torch.randint(7, (2, 3))
    weight, bias = (torch.randn(s, dtype=dtype, requires_grad=True) for s in ((7, 7), 7))
    inputs = {"x": torch.randn(2, 3, 7, dtype=dtype), "tokens": tokens, "mask": mask}
    options = {"with_entropy": with_entropy}
    assert_no_leak(lambda d: token_log_probs(*d.values(), **options), inputs, "mask")
    fused = partial(token_log_probs_from_hidden, weight=weight, bias=bias, **options)
    assert_no_leak(lambda d: fused(d["x"], tokens=d["tokens"], mask=d["mask"]), inputs, "mask")


@pytest.mark.parametrize("with_entropy", [False, True])
def test_gradcheck(with_entropy):
    tokens, mask = torch.randint(5, (2, 3)), torch.tensor([1, 0, 1])
    x, weight = (
        torch.randn(s, dtype=torch.float64, requires_grad=True) for s in ((2, 3, 5), (5, 5))
    )
    options = {"tokens": tokens, "mask": mask, "temperature": 0.7, "with_entropy": with_entropy}
    assert torch.autograd.gradcheck(partial(token_log_probs, **options), x)
    assert torch.autograd.gradcheck(partial(token_log_probs_from_hidden, **options), (x, weight))


@both_forms
@pytest.mark.parametrize(("token", "expected"), [(0, -0.693147), (1, -18.420681)])
def test_minus_infinity_rules_a_token_out(function, token, expected):
    logits = torch.tensor([0, -INF, 0], requires_grad=True)
    log_prob, entropy = function(logits, torch.tensor(token), with_entropy=True)
    close(torch.stack([log_prob, entropy]), [expected, math.log(2)])
    close(
        torch.autograd.grad(log_prob + entropy, logits)[0], [0, 0, 0] if token else [0.5, 0, -0.5]
    )


@both_forms
def test_a_row_with_every_token_ruled_out(function):
    logits = torch.full((3,), -INF, requires_grad=True)
    log_prob, entropy = function(logits, torch.tensor(1), with_entropy=True)
    close(torch.stack([log_prob, entropy]), [-18.420681, 0])
    assert not torch.autograd.grad(log_prob + entropy, logits)[0].any()


@both_forms
@pytest.mark.parametrize("temperature", [0, 0.3])
def test_the_temperature_rule_is_the_distributions(function, temperature):
    logits, token = torch.tensor([1.0, 2, 3], requires_grad=True), torch.tensor(1)
    expected = MaskedCategorical(logits, temperature=temperature).log_prob(token)
    found = function(logits, token, temperature=temperature)
    close(found, expected)
    close(*(torch.autograd.grad(x, logits)[0] for x in (found, expected)))


@both_forms
@pytest.mark.parametrize("dtype", FLOATS)
def test_the_largest_logits(function, dtype):
    top = torch.finfo(dtype).max
    logits = torch.tensor([top, -top, top], dtype=dtype, requires_grad=True)
    log_prob, entropy = function(logits, torch.tensor(0), temperature=0.5, with_entropy=True)
    close(torch.stack([log_prob, entropy]), [-math.log(2), math.log(2)])
    close(torch.autograd.grad(log_prob + entropy, logits)[0], [1, 0, -1])


@both_forms
@pytest.mark.parametrize("bad", [NAN, INF])
def test_nan_that_counts_shows(function, bad):
    logits = torch.tensor([0, bad, 0], requires_grad=True)
    log_prob, entropy = function(logits, torch.tensor(0), with_entropy=True)
    assert log_prob.isnan()
    assert entropy.isnan()
    assert torch.autograd.grad(log_prob, logits)[0].isnan().all()


class Sizes(TorchDispatchMode):
    """Records the size of every new storage."""

    def __init__(self, *inputs):
        super().__init__()
        self.known = {x.untyped_storage().data_ptr() for x in inputs}
        self.made = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            storage = result.untyped_storage()
            if storage.data_ptr() not in self.known:
                self.made[storage.data_ptr(), storage.nbytes()] = storage.nbytes() // 4
        return result


def test_the_gradient_is_the_only_tensor_the_size_of_the_logits():
    logits = torch.randn(2, 41, 50_000)[:, :-1].requires_grad_()
    with Sizes(logits) as sizes:
        sum(token_log_probs(logits, torch.ones(2, 40).long(), with_entropy=True)).sum().backward()
    assert sum(size > logits.numel() / 10 for size in sizes.made.values()) == 1


def test_from_hidden_never_holds_the_logits(device):
    hidden, weight = (torch.randn(n, 2, requires_grad=True) for n in (2100, 20_000))
    with Sizes() as sizes:
        token_log_probs_from_hidden(hidden, weight, torch.ones(2100).long()).sum().backward()
    assert max(sizes.made.values()) < 2100 * 20_000 / (50 if device.type == "cpu" else 4)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"tokens": torch.ones(2, 4).long()}, ValueError, "off by one"),
        ({"tokens": torch.ones(2, 5)}, TypeError, "`tokens` must have an integer"),
        ({"tokens": torch.full((2, 5), -100)}, RuntimeError, "mask=tokens != -100"),
        ({"tokens": torch.full((2, 5), 3)}, RuntimeError, "outside the vocabulary"),
        ({"mask": torch.ones(2, 2)}, ValueError, "not for the prompt"),
        ({"mask": [1] * 5}, TypeError, "`mask` must be a torch.Tensor"),
        ({"temperature": -1}, ValueError, "`temperature` must be"),
    ],
)
def test_bad_arguments(change, error, message):
    with torch.device("cpu"):
        x, arguments = torch.ones(2, 5, 3), {"tokens": torch.ones(2, 5).long()} | change
        with pytest.raises(error, match=message):
            token_log_probs(x, **arguments)
        with pytest.raises(error, match=message):
            token_log_probs_from_hidden(x, torch.eye(3), **arguments)


def test_bad_heads():
    x, tokens = torch.ones(5, 3), torch.ones(5).long()
    with pytest.raises(ValueError, match=r"`weight` must have shape \(vocabulary, 3\)"):
        token_log_probs_from_hidden(x, torch.ones(3, 7), tokens)
    with pytest.raises(ValueError, match="`bias` must have shape"):
        token_log_probs_from_hidden(x, torch.ones(7, 3), tokens, bias=torch.ones(3))
    with pytest.raises(TypeError, match="`weight` must have a floating"):
        token_log_probs_from_hidden(x, torch.ones(7, 3).long(), tokens)
    with pytest.raises(TypeError, match="`bias` must have a floating"):
        token_log_probs_from_hidden(x, torch.ones(7, 3), tokens, bias=torch.ones(7).bool())
    with pytest.raises(TypeError, match="`logits` must have a floating"):
        token_log_probs(x.long(), tokens)
    with pytest.raises(ValueError, match="at least one token"):
        token_log_probs(x[:, :0], tokens)
