"""`token_divergence_from_hidden`, against the formula on whole logits in float64."""

import pytest
import torch
from torch.distributions import Categorical, kl_divergence

from support import INF, NAN, close
from torchrl_safe import token_divergence_from_hidden
from torchrl_safe.functional.tokens import _head_tiles, _log_probs
from watching import Launches, no_synchronisation

pytestmark = pytest.mark.usefixtures("device")

WORDS = 23
every_beta = pytest.mark.parametrize("beta", [0, 0.3, 1])


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(_head_tiles, "_CPU_TOKENS", 4)
    monkeypatch.setattr(_head_tiles, "_CPU_WORDS", 8)


@pytest.fixture(params=["skipping", "static"])
def shapes(request, monkeypatch):
    """As in eager mode, and as in a graph, which works on the masked tokens too."""
    monkeypatch.setattr(_log_probs, "_needs_static_shapes", lambda _: request.param == "static")


def models(dtype=torch.float64, words=WORDS):
    sizes = {"hidden": (2, 5, 4), "weight": (words, 4), "bias": (words,)}
    sizes |= {"teacher_hidden": (2, 5, 6), "teacher_weight": (words, 6), "teacher_bias": (words,)}
    inputs = {name: torch.randn(size).to(dtype).requires_grad_() for name, size in sizes.items()}
    return inputs | {"mask": torch.arange(5) >= torch.tensor([[1], [2]])}


def plain(mask, beta=1, temperature=1, **inputs):
    def probs(whose):
        hidden, weight, bias = (inputs[whose + x].double() for x in ("hidden", "weight", "bias"))
        logits = hidden[mask] @ weight.T + bias.nan_to_num(neginf=0)
        if cap := inputs.get(whose + "softcap"):
            logits = cap * (logits / cap).tanh()
        return (logits / temperature).masked_fill(bias.isneginf(), -INF).softmax(-1)

    def kl(a, b):
        allowed = a[0] > 0
        return (a[:, allowed] * (a[:, allowed] / b[:, allowed]).log()).sum(-1)

    p, q = probs(""), probs("teacher_").detach()
    m = beta * q + (1 - beta) * p
    value = {1: kl(p, q), 0: kl(q, p)}.get(beta, beta * kl(q, m) + (1 - beta) * kl(p, m))
    return value.new_zeros(mask.shape).masked_scatter(mask, value)


def with_gradients(function, inputs, **options):
    value = function(**inputs, **options)
    upstream = torch.linspace(-1, 2, value.numel()).view_as(value).where(inputs["mask"], NAN)
    leaves = [inputs[name] for name in ("hidden", "weight", "bias")]
    return value, *torch.autograd.grad(value, leaves, upstream.to(value.dtype))


def assert_as_plain(inputs, tol=1e-12, **options):
    found = with_gradients(token_divergence_from_hidden, inputs, **options)
    for ours, expected in zip(found, with_gradients(plain, inputs, **options), strict=True):
        close(ours, expected, tol)


def test_the_ends_are_pytorchs_kl_and_the_teacher_gets_no_gradient():
    inputs = {name: x for name, x in models().items() if "bias" not in name and name != "mask"}
    p, q = (
        Categorical(logits=inputs[f"{x}hidden"] @ inputs[f"{x}weight"].T) for x in ("", "teacher_")
    )
    close(token_divergence_from_hidden(**inputs, beta=0), kl_divergence(q, p), 1e-12)
    close(found := token_divergence_from_hidden(**inputs), kl_divergence(p, q), 1e-12)
    found.sum().backward()
    assert [x.grad is None for x in inputs.values()] == [False, False, True, True]


@every_beta
@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0.6, "softcap": 2.0, "teacher_softcap": 3.0}], ids=str
)
@pytest.mark.parametrize("poison", [NAN, INF, 1e30])
def test_poison_changes_nothing(shapes, beta, options, poison):
    inputs = models()
    for name in ("hidden", "teacher_hidden"):
        inputs[name].data[~inputs["mask"]] = poison
    assert_as_plain(inputs, beta=beta, **options)


@pytest.mark.parametrize(
    ("beta", "student", "teacher"),
    [(0, 0, 17), (0, 9, 17), (0.3, 0, 17), (0.3, 17, 9), (1, 17, 17), (1, 17, 9), (1, 9, 0)],
)
@pytest.mark.parametrize("options", [{}, {"softcap": 2.0, "teacher_softcap": 3.0}], ids=str)
def test_tokens_that_are_ruled_out_even_a_whole_tile(shapes, beta, student, teacher, options):
    inputs = models()
    inputs["bias"].data[:student], inputs["teacher_bias"].data[:teacher] = -INF, -INF
    assert_as_plain(inputs, beta=beta, **options)


def test_an_infinite_kl_shows_where_tokens_count_and_only_there(shapes):
    inputs = models()
    inputs["teacher_bias"].data[3] = -INF
    assert torch.equal(
        token_divergence_from_hidden(**inputs), torch.where(inputs["mask"], INF, 0).double()
    )
    inputs["mask"].zero_()
    assert not any(x.any() for x in with_gradients(token_divergence_from_hidden, inputs))


@every_beta
@pytest.mark.parametrize("name", ["hidden", "teacher_hidden"])
def test_a_nan_that_counts_shows(beta, name):
    inputs = models()
    inputs[name].data[0, 2, 0] = NAN
    value, d_hidden, *_ = with_gradients(token_divergence_from_hidden, inputs, beta=beta)
    assert (
        value.isnan().nonzero().tolist() == d_hidden.isnan().any(-1).nonzero().tolist() == [[0, 2]]
    )


@every_beta
def test_logits_far_apart(beta):
    inputs = models(torch.float32)
    inputs["hidden"].data *= 8
    inputs["teacher_bias"].data[:8] -= 150  # whose probabilities vanish in float32
    assert_as_plain(inputs, 1e-3, beta=beta)


@every_beta
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_half_precision_is_summed_in_float32_whatever_autocast_says(beta, dtype, device):
    inputs = models(dtype)
    with torch.autocast(device.type, torch.bfloat16):
        found = token_divergence_from_hidden(**inputs, beta=beta)
    assert found.dtype == torch.float32
    close(found, plain(**inputs, beta=beta), 1e-5)
    assert_as_plain(inputs, 1e-5 if dtype == torch.float32 else 0.03, beta=beta)


def test_compute_dtype_is_that_of_both_models_products():
    inputs = models(torch.float32)
    with Launches() as launches:
        found = with_gradients(token_divergence_from_hidden, inputs, compute_dtype=torch.bfloat16)
    assert launches.factors == {torch.bfloat16}
    close(found[0], plain(**inputs), 0.05)


@pytest.mark.parametrize("beta", [0, 1])
def test_a_model_is_at_exactly_zero_from_itself(beta):
    hidden, weight = 5 * torch.randn(6, 4), torch.randn(WORDS, 4)
    assert not token_divergence_from_hidden(hidden, weight, hidden, weight, beta=beta).any()


@pytest.mark.parametrize("shape", [(), (0,), (2, 0)])
def test_one_token_or_none(shape):
    hidden, weight = torch.randn(*shape, 4, requires_grad=True), torch.randn(WORDS, 4)
    found = token_divergence_from_hidden(hidden, weight, 2 * hidden, weight, torch.ones(shape))
    found.sum().backward()
    assert found.shape == shape and (found > 0).all() and hidden.grad.shape == hidden.shape


def test_a_soft_mask_does_not_scale_and_may_be_overwritten(shapes):
    inputs = models()
    soft = 0.5 * inputs["mask"]
    found = token_divergence_from_hidden(**inputs | {"mask": soft})
    soft.zero_()
    close(*(torch.autograd.grad(x.sum(), inputs["weight"])[0] for x in (found, plain(**inputs))))


@every_beta
def test_without_a_mask_nothing_waits(beta, device):
    inputs = models() | {"mask": None}
    with no_synchronisation(device):
        token_divergence_from_hidden(**inputs, beta=beta).sum().backward()
    assert inputs["weight"].grad.any()


def test_no_tensor_is_as_large_as_the_logits(device):
    if device.type != "cpu":
        pytest.skip("test_launches.py has a GPU's tiles")
    inputs = models(words=64)
    with Launches() as launches:
        with_gradients(token_divergence_from_hidden, inputs, beta=0.5)
    assert max(launches.results) < inputs["mask"].sum() * 64


def test_a_second_derivative_raises():
    inputs = models()
    value = token_divergence_from_hidden(**inputs).sum()
    (gradient,) = torch.autograd.grad(value, inputs["hidden"], create_graph=True)
    with pytest.raises(RuntimeError, match="differentiated once"):
        gradient.sum().backward()


@pytest.mark.parametrize(("beta", "left_out"), [(0.3, None), (1, "teacher_bias")])
def test_one_compiled_graph_serves_every_mask_and_length(beta, left_out, pytestconfig):
    torch.compiler.reset()
    backend = pytestconfig.getoption("backend")
    compiled = torch.compile(
        token_divergence_from_hidden, fullgraph=True, dynamic=True, backend=backend
    )
    for length in (5, 7):
        inputs = models() | {"mask": torch.rand(2, length) < 0.6}
        inputs["hidden"] = torch.randn(2, length, 4).double().requires_grad_()
        inputs["teacher_hidden"] = torch.randn(2, length, 6).where(inputs["mask"][..., None], NAN)
        inputs.pop(left_out, None)
        with torch.compiler.set_stance("fail_on_recompile" if length > 5 else "default"):
            found = with_gradients(compiled, inputs, beta=beta)
        expected = with_gradients(token_divergence_from_hidden, inputs, beta=beta)
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"teacher_weight": (24, 6), "teacher_bias": (24,)}, "vocabulary of 24, .* one of 23"),
        ({"teacher_weight": (WORDS, 4)}, "`teacher_weight` must have shape"),
        ({"teacher_bias": (5,)}, "`teacher_bias` must have shape"),
        ({"teacher_hidden": (2, 4, 6)}, "`teacher_hidden` has shape"),
        ({"hidden": ()}, "`weight` must have shape"),
        ({"mask": (2, 4)}, "`mask` has shape"),
        ({"teacher_softcap": 0}, "`teacher_softcap` must be"),
        ({"temperature": -1}, "`temperature` must be"),
        *[({"beta": beta}, "`beta` must be a number from 0 to 1") for beta in (-0.1, 1.5, NAN)],
    ],
    ids=str,
)
def test_bad_arguments(changes, message):
    changes = {k: torch.ones(x) if isinstance(x, tuple) else x for k, x in changes.items()}
    with pytest.raises(ValueError, match=message):
        token_divergence_from_hidden(**models() | changes)


def test_a_teacher_on_another_device_is_refused():
    inputs = {name: x.to("meta") if "teacher" in name else x for name, x in models().items()}
    with pytest.raises(ValueError, match=r"`teacher_hidden` is on .*, but `hidden` is on"):
        token_divergence_from_hidden(**inputs)


@pytest.mark.parametrize(
    ("bias", "teacher_bias"), [(torch.finfo(torch.float32).min, 0), (-1e9, -INF)]
)
def test_a_finite_bias_that_rules_out_a_whole_tile(bias, teacher_bias):
    inputs = models(torch.float32)
    inputs["bias"].data[:16], inputs["teacher_bias"].data[:16] = bias, teacher_bias
    assert_as_plain(inputs, 1e-4)


def test_close_models_with_large_logits():
    inputs = models(torch.float32)
    inputs["bias"].data += 200
    for name in ("hidden", "weight", "bias"):
        inputs[f"teacher_{name}"] = inputs[name].detach() + 1e-3 * torch.randn_like(inputs[name])
    close(token_divergence_from_hidden(**inputs), plain(**inputs), 1e-6)
