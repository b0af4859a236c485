import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from support import FLOATS, INF, NAN, close
from torchrl_safe import MaskedCategorical, token_log_probs, token_log_probs_from_hidden
from torchrl_safe.functional.tokens import _head_tiles, _kernels
from torchrl_safe.testing import assert_no_leak

pytestmark = pytest.mark.usefixtures("device")


def through_identity(logits, tokens, mask=None, **options):
    """The from-hidden form on one row of logits, which it gets as its bias."""
    hidden, weight = logits.new_zeros(*tokens.shape, 1), logits.new_zeros(logits.shape[-1], 1)
    return token_log_probs_from_hidden(
        hidden, weight, tokens, mask, bias=logits.flatten(), **options
    )


both_forms = pytest.mark.parametrize("function", [token_log_probs, through_identity])


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """The formulas of other devices, in tiles that are small enough to be several."""
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    for module in (_head_tiles, _kernels):
        monkeypatch.setattr(module, "GPU_LOGITS", 1000)
    monkeypatch.setattr(_head_tiles, "_GPU_TOKENS", 8)


def by_formula(logits, tokens, mask, temperature):
    log_probs = (logits.double() / (temperature or 1)).log_softmax(-1)
    entropy = -(log_probs.exp() * log_probs.masked_fill(log_probs.isinf(), 0)).sum(-1)
    return log_probs.gather(-1, tokens.unsqueeze(-1)).squeeze(-1) * mask, entropy * mask


def capped(logits, softcap):
    if softcap is None:
        return logits
    return (softcap * (logits / softcap).tanh()).masked_fill(logits == -INF, -INF)


class Calls(TorchDispatchMode):
    """Records the matrix products, and the operations that wait for the device."""

    def __init__(self):
        super().__init__()
        self.product_dtypes, self.multiplications, self.waits = set(), 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm_):
            self.product_dtypes |= {x.dtype for x in args[-2:]}
            self.multiplications += args[-2].numel() * args[-1].shape[1]
        waiting = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        self.waits += bool(waiting & set(func.tags))
        return func(*args, **(kwargs or {}))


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
    st.sampled_from([None, 1.5]),
)
def test_from_hidden_against_float64(sizes, dtype, temperature, autocast, softcap):
    shape, vocabulary = sizes
    ruled_out = min(1024, vocabulary // 2)  # in the largest vocabulary, a whole tile
    tokens, mask = torch.randint(ruled_out, vocabulary, shape), torch.rand(shape) < 0.7
    hidden, weight, bias = (
        torch.randn(s).to(dtype) for s in ((*shape, 4), (vocabulary, 4), vocabulary)
    )
    bias[:ruled_out] = -INF
    leaves = [x.requires_grad_() for x in (hidden, weight, bias)]
    options = {"bias": bias, "temperature": temperature, "with_entropy": True, "softcap": softcap}
    with torch.autocast(hidden.device.type, enabled=autocast):
        found = token_log_probs_from_hidden(hidden, weight, tokens, mask, **options)
    logits = capped(hidden.double() @ weight.double().T + bias.double(), softcap)
    assert_agree(found, by_formula(logits, tokens, mask, temperature), leaves, 2 * tolerance(dtype))


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("temperature", [1, 0.5])
@pytest.mark.parametrize("with_entropy", [False, True])
def test_a_gpus_formulas_against_float64(dtype, temperature, with_entropy):
    hidden, weight, bias = (torch.randn(s).to(dtype) for s in ((2, 9, 4), (300, 4), 300))
    bias[:150] = -INF  # more than a tile
    tokens, mask = torch.randint(150, 300, (2, 9)), torch.rand(2, 9) < 0.7
    head = [x.requires_grad_() for x in (hidden, weight, bias)]
    exact = hidden.double() @ weight.double().T + bias.double()
    logits = exact.detach().to(dtype).requires_grad_()
    options = {"temperature": temperature, "with_entropy": with_entropy}
    poison = torch.where(mask, 0, NAN).unsqueeze(-1).to(dtype)
    from_hidden = partial(token_log_probs_from_hidden, hidden + poison, weight, bias=bias)
    for function, source, leaves in (
        (partial(token_log_probs, logits + poison), logits, [logits]),
        (from_hidden, exact, head),
    ):
        found = function(tokens, mask, **options)
        expected = by_formula(source, tokens, mask, temperature)[: 1 + with_entropy]
        assert_agree(found if with_entropy else [found], expected, leaves, 2 * tolerance(dtype))


@pytest.mark.usefixtures("as_on_a_gpu")
@both_forms
@pytest.mark.parametrize(
    ("row", "expected", "grad"),
    [
        ([-INF, -INF], -18.420681, [0, 0]),
        ([-INF, 0], -18.420681, [0, 0]),
        ([3e38, 3e38], -math.log(2), [0.5, -0.5]),
        ([0, NAN], NAN, [NAN, NAN]),
        ([0, INF], NAN, [NAN, NAN]),
    ],
)
def test_a_gpus_formulas_at_the_extremes(function, row, expected, grad):
    logits = torch.tensor(row, requires_grad=True)
    log_prob = function(logits, torch.tensor(0))
    found = torch.cat([log_prob[None], *torch.autograd.grad(log_prob, logits)])
    torch.testing.assert_close(found, torch.tensor([expected, *grad]), equal_nan=True)


def test_softcap_with_logits_far_beyond_the_cap():
    hidden, weight = (3 * torch.randn(n, 16) for n in (6, 1500))
    tokens, leaves = torch.randint(1500, (6,)), [hidden.requires_grad_(), weight.requires_grad_()]
    logits = hidden.double() @ weight.double().T
    assert logits.min() < -60 < 60 < logits.max()
    found = token_log_probs_from_hidden(
        hidden, weight, tokens, softcap=30, temperature=2, with_entropy=True
    )
    assert_agree(found, by_formula(capped(logits, 30), tokens, 1, 2), leaves, 2e-5)


@pytest.mark.parametrize("compute_dtype", FLOATS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("with_entropy", [False, True])
def test_only_the_products_are_in_the_compute_dtype(compute_dtype, dtype, with_entropy):
    """Eighths of small integers multiply exactly in every dtype, so any error is the softmax's."""
    hidden, weight = (torch.randint(-4, 5, (n, 4)).to(dtype) for n in (1100, 1030))
    leaves = [x.requires_grad_() for x in (hidden, weight / 8, torch.randn(1030))]
    tokens, mask = torch.randint(1030, (1100,)), torch.arange(1100) % 2 == 0
    options = {"bias": leaves[2], "with_entropy": with_entropy, "compute_dtype": compute_dtype}
    logits = leaves[0].double() @ leaves[1].double().T + leaves[2].double()
    expected = by_formula(logits, tokens, mask, 1)[: 1 + with_entropy]
    with Calls() as calls:
        found = token_log_probs_from_hidden(*leaves[:2], tokens, mask, **options)
        found = found if with_entropy else (found,)
        assert found[0].dtype == torch.promote_types(compute_dtype, torch.float32)
        sum(found).sum().backward(retain_graph=True)
    assert calls.product_dtypes == {compute_dtype}
    assert_agree(found, expected, leaves, 2 * max(tolerance(dtype), tolerance(compute_dtype)))


@pytest.mark.parametrize("long", ["tokens", "vocabulary"])
def test_half_precision_products_are_summed_in_float32(long):
    """Summed in bfloat16, a total of 1 would swallow each later tile's 2^-9."""
    count, size = (64 * 512, 2) if long == "tokens" else (1, 64 * 1024)
    hidden, weight = torch.zeros(count, 2), torch.zeros(size, 2)
    hidden[:, 0], weight[1:, 1] = 1, 1
    weight[1024:, 1] = 2**-9
    scale = torch.where(torch.arange(count) < 512, 1, 2**-9)
    leaves = [hidden.requires_grad_(), weight.requires_grad_()]
    tokens = torch.zeros(count, dtype=torch.long)
    found = token_log_probs_from_hidden(*leaves, tokens, compute_dtype=torch.bfloat16)
    expected, _ = by_formula(hidden.double() @ weight.double().T, tokens, 1, 1)
    grads = [torch.autograd.grad((x * scale).sum(), leaves) for x in (found, expected)]
    torch.testing.assert_close(*grads, rtol=0.01, atol=0)


@pytest.mark.parametrize("with_entropy", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_poison_changes_nothing(with_entropy, dtype):
    mask, tokens = torch.tensor([[1, 0, 0.5], [0, 0, 0]]), torch.randint(7, (2, 3))
    weight, bias = (torch.randn(s, dtype=dtype, requires_grad=True) for s in ((7, 7), 7))
    inputs = {"x": torch.randn(2, 3, 7, dtype=dtype), "tokens": tokens, "mask": mask}
    options = {"with_entropy": with_entropy}
    assert_no_leak(lambda d: token_log_probs(*d.values(), **options), inputs, "mask")
    for more in ({}, {"softcap": 2, "compute_dtype": torch.bfloat16}):
        fused = partial(token_log_probs_from_hidden, weight=weight, bias=bias, **options | more)
        assert_no_leak(
            lambda d, f=fused: f(d["x"], tokens=d["tokens"], mask=d["mask"]), inputs, "mask"
        )


@pytest.mark.parametrize(("kept", "waits"), [(0, 1), (3, 1), (10, 1), (None, 0)])
def test_masked_tokens_are_skipped_with_one_wait(kept, waits):
    hidden, weight = (torch.randn(s, requires_grad=True) for s in ((2, 5, 4), (7, 4)))
    mask = None if kept is None else torch.randperm(10).view(2, 5) < kept
    with Calls() as calls:
        token_log_probs_from_hidden(hidden, weight, torch.ones(2, 5).long(), mask).sum().backward()
    assert (calls.multiplications, calls.waits) == (4 * (10 if kept is None else kept) * 28, waits)
    assert bool(hidden.grad.any()) == bool(weight.grad.any()) == (kept != 0)


def scored(hidden, weight, bias, tokens, mask, **options):
    return torch.stack(
        token_log_probs_from_hidden(
            hidden, weight, tokens, mask, bias=bias, with_entropy=True, **options
        )
    )


def head_inputs():
    leaves = [torch.randn(s, requires_grad=True) for s in ((2, 3, 4), (1030, 4), 1030)]
    return leaves, torch.randint(1030, (2, 3)), torch.tensor([[1, 0, 1], [0, 0, 1]]).bool()


@pytest.mark.parametrize("options", [{}, {"softcap": 2.0, "compute_dtype": torch.bfloat16}])
def test_one_compiled_graph_serves_every_mask(options, pytestconfig):
    torch.compiler.reset()
    (hidden, *head), tokens, mask = head_inputs()
    compiled = torch.compile(scored, fullgraph=True, backend=pytestconfig.getoption("backend"))
    tol = 0.02 if options else 1e-5
    for index, keep in enumerate((mask, ~mask, mask & False)):
        leaves = [hidden.detach().masked_fill(~keep[..., None], NAN).requires_grad_(), *head]
        arguments = (*leaves, tokens.masked_fill(~keep, -100), keep)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            results = [function(*arguments, **options) for function in (compiled, scored)]
        sides = [(x, torch.autograd.grad(x.sum(), leaves)) for x in results]
        torch.testing.assert_close(*sides, rtol=tol, atol=tol)


@pytest.mark.parametrize("unknown", [partial(torch.device, "meta"), FakeTensorMode])
def test_without_values_the_shapes_are_static(unknown):
    with unknown():
        leaves, tokens, mask = head_inputs()
        found = scored(*leaves, tokens, mask, softcap=2.0, compute_dtype=torch.bfloat16)
        grads = torch.autograd.grad(found.sum(), leaves)
    assert [x.shape for x in (found, *grads)] == [(2, 2, 3), *(x.shape for x in leaves)]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="graph capture needs CUDA")
def test_a_captured_graph_serves_every_mask():
    with torch.device("cuda"), torch.no_grad():
        leaves, tokens, mask = head_inputs()
        expected, graph = scored(*leaves, tokens, ~mask), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            found = scored(*leaves, tokens, mask)
        mask.logical_not_()
        graph.replay()
    close(found, expected, 1e-5)


@pytest.mark.parametrize("form", ["logits", "hidden", "static"])
def test_the_caller_may_overwrite_the_mask_and_the_tokens(form, monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: form == "static")
    (hidden, weight, bias), tokens, mask = head_inputs()

    def score():
        if form == "logits":
            return token_log_probs(hidden @ weight.T, tokens, mask).sum()
        return scored(hidden, weight, bias, tokens, mask).sum()

    expected, total = torch.autograd.grad(score(), (hidden, weight)), score()
    mask.logical_not_()
    tokens.fill_(-100)
    found = torch.autograd.grad(total, (hidden, weight))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("with_entropy", [False, True])
def test_gradcheck(with_entropy):
    tokens, mask = torch.randint(5, (2, 3)), torch.tensor([1, 0, 1])
    x, weight = (
        torch.randn(s, dtype=torch.float64, requires_grad=True) for s in ((2, 3, 5), (5, 5))
    )
    options = {"tokens": tokens, "mask": mask, "temperature": 0.7, "with_entropy": with_entropy}
    assert torch.autograd.gradcheck(partial(token_log_probs, **options), x)
    for softcap in (None, 1.5):
        fused = partial(token_log_probs_from_hidden, softcap=softcap, **options)
        assert torch.autograd.gradcheck(fused, (x, weight))


@pytest.mark.parametrize("by", ["logits", "hidden", "weight", "bias"])
def test_a_second_derivative_is_refused(by):
    (hidden, weight, bias), tokens, mask = head_inputs()
    inputs = {"hidden": hidden, "weight": weight, "bias": bias, "logits": hidden @ weight.T}

    def total(x):
        if by == "logits":
            return token_log_probs(x, tokens, mask).sum()
        *head, _ = (inputs | {by: x}).values()
        return scored(*head, tokens, mask).sum()

    x = inputs[by]
    close(torch.func.grad(total)(x), torch.autograd.grad(total(x), x)[0])
    with pytest.raises(RuntimeError, match="differentiated once"):
        torch.autograd.functional.hvp(total, x, torch.ones_like(x))
    with pytest.raises(RuntimeError, match="differentiated once"):
        torch.func.grad(lambda x: torch.func.grad(total)(x).square().sum())(x)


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


def test_nan_shows_under_softcap():
    logits = torch.tensor([0, NAN, 0], requires_grad=True)
    log_prob = through_identity(logits, torch.tensor(0), softcap=30)
    assert log_prob.isnan()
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
    """A GPU's tiles are larger, and test_launches.py checks their sizes."""
    logits = torch.randn(2, 41, 50_000, device="cpu")[:, :-1].requires_grad_()
    with torch.device("cpu"), Sizes(logits) as sizes:
        sum(token_log_probs(logits, torch.ones(2, 40).long(), with_entropy=True)).sum().backward()
    assert sum(size > logits.numel() / 10 for size in sizes.made.values()) == 1


def test_from_hidden_never_holds_the_logits():
    with torch.device("cpu"):
        hidden, weight = (torch.randn(n, 2, requires_grad=True) for n in (2100, 20_000))
        with Sizes() as sizes:
            token_log_probs_from_hidden(hidden, weight, torch.ones(2100).long()).sum().backward()
    assert max(sizes.made.values()) < 2100 * 20_000 / 50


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


@pytest.mark.parametrize("name", ["weight", "bias", "tokens"])
def test_an_offloaded_head_is_refused(name):
    (hidden, weight, bias), tokens, _ = head_inputs()
    arguments = {"weight": weight, "bias": bias, "tokens": tokens}
    arguments[name] = torch.empty(arguments[name].shape, dtype=arguments[name].dtype, device="meta")
    with pytest.raises(ValueError, match=f"`{name}` is on meta, but `hidden` is on"):
        token_log_probs_from_hidden(hidden, **arguments)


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
    for softcap in (0, -1, INF, NAN, torch.tensor(30.0)):
        with pytest.raises((TypeError, ValueError), match="`softcap` must be a"):
            token_log_probs_from_hidden(x, torch.ones(7, 3), tokens, softcap=softcap)
    for dtype in (torch.int64, "bfloat16"):
        with pytest.raises(TypeError, match="`compute_dtype` must be one of"):
            token_log_probs_from_hidden(x, torch.ones(7, 3), tokens, compute_dtype=dtype)
    with pytest.raises(TypeError, match="`logits` must have a floating"):
        token_log_probs(x.long(), tokens)
    with pytest.raises(ValueError, match="at least one token"):
        token_log_probs(x[:, :0], tokens)
