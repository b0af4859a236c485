import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from builders.strategies import masked_data
from support import FLOATS, INF, NAN, close
from torchrl_safe import (
    aggregate,
    group_advantages,
    masked_mean,
    masked_normalize,
    masked_sum,
    masked_var,
)
from torchrl_safe.testing import assert_no_leak

pytestmark = pytest.mark.usefixtures("device")

STATISTICS = [masked_sum, masked_mean, masked_var, masked_normalize]
MODES = ["token_mean", "sequence_mean", "sequence_sum"]
every_function = pytest.mark.parametrize("function", [*STATISTICS, aggregate])


def by_formula(x, weight, correction):
    """Sum, mean, variance and normalised values of one row, from its kept entries, in float64."""
    kept = weight > 0
    values, weights = x[kept].double(), weight[kept].double()
    total, count = (values * weights).sum(), weights.sum()
    mean = total / count if count else total
    squares = (weights * (values - mean) ** 2).sum()
    is_spread = count > correction and len(values.unique()) > 1
    var = squares / (count - correction) if is_spread else 0 * total
    normalised = torch.zeros_like(x, dtype=torch.float64)
    if var:
        normalised[kept] = (values - mean) / var.sqrt()
    return total, mean, var, normalised


@given(masked_data(), st.sampled_from([None, -1]), st.sampled_from([0, 1]), st.booleans())
def test_against_float64(case, dim, correction, autocast):
    x, mask, weight = case
    with torch.autocast(x.device.type, enabled=autocast):
        found = [
            masked_sum(x, mask, dim),
            masked_mean(x, mask, dim),
            masked_var(x, mask, dim, correction=correction),
            masked_normalize(x, mask, dim, correction=correction),
        ]
    assert {y.dtype for y in found} == {torch.promote_types(x.dtype, torch.float32)}
    assert found[0].shape == x.sum(dim).shape
    rows = (1, x.numel()) if dim is None else (x.shape[:-1].numel(), x.shape[-1])
    for row, (values, weights) in enumerate(
        zip(x.reshape(rows), weight.reshape(rows), strict=True)
    ):
        *scalars, normalised = by_formula(values, weights, correction)
        for actual, expected in zip(found, scalars, strict=False):
            close(actual.reshape(-1)[row], expected, 1e-5)
        close(found[3].reshape(rows)[row], normalised, 1e-4)


@every_function
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "mask", [[[1, 0, 1], [0, 0, 0]], [[0.5, 0, 2], [1, 1, 0]], [[0, 0, 0]] * 2]
)
def test_poison_changes_nothing(function, dtype, mask):
    inputs = {"x": torch.randn(2, 3).to(dtype), "mask": torch.tensor(mask)}
    assert_no_leak(lambda d: function(d["x"], d["mask"]), inputs, "mask")


@pytest.mark.parametrize("function", STATISTICS)
def test_gradients(function):
    x, mask = (
        torch.randn(3, 4, dtype=torch.float64, requires_grad=True),
        torch.tensor([1, 0, 0.5, 2]),
    )
    assert torch.autograd.gradcheck(lambda x: function(x, mask, 1), x)


@every_function
@pytest.mark.parametrize("shape", [(2, 3), (0, 3)])
def test_an_all_zero_mask_gives_zero(function, shape):
    x = torch.full(shape, NAN, requires_grad=True)
    result = function(x, torch.zeros(3))
    result.sum().backward()
    assert not result.any()
    assert not x.grad.any()


def test_no_mask_counts_everything():
    x = torch.randn(3, 4)
    close(masked_mean(x, None, 0), x.mean(0))
    close(masked_var(x, None, (0, 1), keepdim=True), x.var().view(1, 1))
    close(masked_var(x, None, 0, correction=0), x.var(0, correction=0))
    assert masked_mean(x[:0], None) == masked_var(x[:0], None, correction=0) == 0


def test_the_denominator_may_be_below_one():
    assert masked_mean(torch.tensor([2, 4]), torch.tensor([0.25, 0.25])) == 3


def test_half_precision_accumulates_in_float32():
    x = torch.full((5000,), 60000.0, dtype=torch.float16)
    close(masked_mean(x, torch.ones(5000, dtype=torch.float16)), 60000)
    x[::2] = 1
    close(masked_mean(x, None), 30000.5)
    close(masked_var(x, None, correction=0), 29999.5**2)


def test_normalize_has_mean_zero_and_std_one():
    x, mask = torch.randn(9) + 1000, torch.arange(9) < 6
    result = masked_normalize(x, mask)
    close(torch.stack([result[:6].mean(), result[:6].std()]), [0, 1])
    assert torch.equal(result, masked_normalize(x.masked_fill(~mask, 1e30), mask))


@pytest.mark.parametrize("mask", [[1, 0, 0, 0, 0, 0, 0], [1] * 7])
@pytest.mark.parametrize("eps", [1e-8, 0])
def test_normalize_of_one_or_equal_values_is_zero(mask, eps):
    for value in torch.rand(50):
        x = value.repeat(7).requires_grad_()
        result = masked_normalize(x, torch.tensor(mask), eps=eps)
        assert not result.any()
        assert not torch.autograd.grad(result[0], x)[0].any()


def test_eps_bounds_the_divisor():
    close(masked_normalize(torch.tensor([-1e-3, 1e-3]), None, eps=1.0), [-1e-3, 1e-3])


@every_function
@pytest.mark.parametrize("mask", [[1, 1, 0], [1, 0, 0]])
def test_nan_that_counts_shows(function, mask):
    result = function(torch.tensor([NAN, 1, 2]), torch.tensor(mask))
    assert result.flatten()[0].isnan()
    assert result.ndim == 0 or result[2] == 0


@pytest.mark.parametrize(("mode", "expected"), list(zip(MODES, [1.75, 2.5, 3.5], strict=True)))
def test_aggregate_modes(mode, expected):
    loss = torch.tensor([[1, 1, 1], [4, NAN, NAN], [NAN, INF, 0]])
    mask = torch.tensor([[1, 1, 1], [1, 0, 0], [0, 0, 0]]).bool()
    assert aggregate(loss[:2], mask[:2], mode) == aggregate(loss, mask, mode) == expected
    assert_no_leak(
        lambda d: aggregate(d["loss"], d["mask"], mode), {"loss": loss, "mask": mask}, "mask"
    )


@pytest.mark.parametrize("mode", MODES)
def test_a_normalizer_makes_micro_batches_add_up(mode):
    loss, mask = torch.randn(6, 5), torch.rand(6, 5) < 0.4
    mask[:2] = False
    count = mask.sum() if mode == "token_mean" else int(mask.any(-1).sum())
    parts = zip(loss.split(2), mask.split(2), strict=True)
    close(
        sum(aggregate(*part, mode, normalizer=count) for part in parts), aggregate(loss, mask, mode)
    )
    assert aggregate(loss[:2], mask[:2], mode, normalizer=0) == 0


@every_function
@pytest.mark.parametrize(
    ("mask", "error", "message"),
    [
        (torch.ones(4), ValueError, r"`mask` has shape \(4,\).*\(2, 3\)"),
        (torch.ones(5, 2, 3), ValueError, "does not broadcast"),
        (torch.ones(3).numpy(), TypeError, "found ndarray.*as_tensor"),
        (torch.tensor([0, -INF, 0]), RuntimeError, "additive mask"),
        (torch.tensor([1, NAN, 0]), RuntimeError, "negative value or NaN"),
        (torch.tensor([1, -1, 0]), RuntimeError, "negative value"),
    ],
)
def test_bad_masks(function, mask, error, message):
    with pytest.raises(error, match=message):
        function(torch.ones(2, 3, device="cpu"), mask)


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (aggregate, {"mode": "mean"}),
        (aggregate, {"normalizer": -1}),
        (aggregate, {"normalizer": torch.ones(2)}),
        (aggregate, {"normalizer": -torch.ones(())}),
        (masked_var, {"correction": -1}),
        (masked_normalize, {"correction": -1}),
        (masked_normalize, {"eps": -1}),
    ],
)
def test_bad_arguments(function, options):
    with pytest.raises((ValueError, RuntimeError), match=f"`{next(iter(options))}` must be"):
        function(torch.ones(3, device="cpu"), None, **options)


def test_data_must_be_a_tensor():
    with pytest.raises(TypeError, match=r"`x` must be a torch\.Tensor"):
        masked_sum([1.0], None)


@pytest.mark.parametrize("value", [0.1, 1e30])
def test_equal_values_have_a_variance_of_exactly_zero(value):
    assert masked_var(torch.full((7,), value), torch.ones(7, dtype=torch.bool)) == 0


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("size", [3, 7, 10, 12, 49, 1000])
def test_weights_that_sum_to_1_leave_no_degree_of_freedom(size, dtype):
    x, weights = torch.arange(float(size)), torch.full((size,), 1 / size, dtype=dtype)
    assert masked_var(x, weights) == 0
    assert not masked_normalize(x, weights).any()


def test_a_small_divisor_beyond_rounding_is_kept():
    close(masked_var(torch.tensor([0.0, 2]), torch.full((2,), 0.5005)), 1001, 1e-3)


class MeanByReciprocal(torch.overrides.TorchFunctionMode):
    """As on CUDA."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is not torch.Tensor.mean:
            return func(*args, **(kwargs or {}))
        total = torch.Tensor.sum(*args, **(kwargs or {}))
        return total * (total.numel() / args[0].numel())


@pytest.mark.parametrize("weight", [None, True, 0.3, 1.7])
def test_equal_values_normalise_to_0_however_a_mean_is_rounded(weight):
    for size in range(4, 100):
        x = torch.full((size,), 1e6 + 0.1)
        mask = None if weight is None else torch.full((size,), weight)
        with MeanByReciprocal():
            assert not masked_normalize(x, mask).any()
            assert not group_advantages(x, torch.zeros(size).long(), mask).any()


def test_a_huge_value_of_tiny_weight_costs_no_precision():
    x, weights = torch.tensor([1.0, 2, 3, 1e9]), torch.tensor([1, 1, 1, 1e-30])
    close(masked_var(x, weights), 1)
