from functools import partial

import pytest
import torch
from torch import distributions as d

from support import INF, NAN, close, stock
from torchrl_safe import MaskedDistribution, MaskedOneHotCategorical, MaskedSubset

pytestmark = pytest.mark.usefixtures("device", "float64")


def positive(*shape):
    return torch.rand(4, *shape) + 0.5


HEADS = [
    (d.Normal, lambda: {"loc": positive(4), "scale": positive(4)}),
    (d.Beta, lambda: {"concentration1": positive() + 1, "concentration0": positive() + 1}),
    (d.Uniform, lambda: {"low": positive() - 2, "high": positive()}),
    (d.Dirichlet, lambda: {"concentration": positive(3) + 1}),
    (d.MultivariateNormal, lambda: {"loc": positive(4), "scale_tril": positive(4, 4).tril()}),
    (d.Categorical, lambda: {"probs": positive(3)}),
    (d.Bernoulli, lambda: {"probs": positive() / 2}),
    (stock.IndependentNormal, lambda: {"loc": positive(4), "scale": positive(4)}),
    (MaskedOneHotCategorical, lambda: {"logits": positive(4)}),
    (partial(MaskedSubset, k=1), lambda: {"logits": positive(4)}),
]


@pytest.mark.parametrize(("kind", "make"), HEADS)
@pytest.mark.parametrize("poison", [0, NAN, -INF])
def test_against_the_stock_head_on_the_rows_that_are_on(kind, make, poison):
    on, parameters = torch.tensor([True, False, True, False]), make()
    for x in parameters.values():
        x[~on] = poison
        x.requires_grad_()
    ours = MaskedDistribution(kind, mask=on, **parameters)
    theirs = kind(**{name: x[on] for name, x in parameters.items()})

    action = ours.sample((2,))
    assert not action[:, ~on].any()
    assert not ours.deterministic_sample[~on].any()
    assert ours.has_rsample == theirs.has_rsample
    action[:, ~on] = poison if action.is_floating_point() else 99
    found = ours.log_prob(action).sum(0) + ours.entropy()
    expected = theirs.log_prob(action[:, on]).sum(0) + theirs.entropy()
    close(found[on], expected, 1e-12)
    assert not found[~on].any()
    leaves = list(parameters.values())
    with torch.autograd.set_detect_anomaly(True):
        grads = [torch.autograd.grad(x.sum(), leaves) for x in (found, expected)]
    torch.testing.assert_close(*grads)


def test_the_law_by_enumeration():
    probs = torch.tensor([[0.2, 0.3, 0.5], [NAN] * 3])
    dist = MaskedDistribution(d.Categorical, mask=torch.tensor([[1], [0]]), probs=probs)
    close(dist.log_prob(torch.arange(3)[:, None]).exp().T, [[0.2, 0.3, 0.5], [1, 1, 1]])
    shares = torch.nn.functional.one_hot(dist.sample((20_000,))).double().mean(0)
    close(shares, [[0.2, 0.3, 0.5], [1, 0, 0]], 0.01)
    close(dist.probs, [[0.2, 0.3, 0.5], [0, 0, 0]])
    assert dist.expand((3, 2)).mode.tolist() == [[2, 0]] * 3


def test_a_shared_scale_and_shared_bounds_with_as_many_features_as_rows():
    loc, scale = torch.tensor([[0.1, 0.2], [NAN, NAN]]), torch.ones(2, requires_grad=True)
    bounds = {"low": torch.tensor([2.0, 4]), "high": torch.tensor([3.0, 9])}
    on = torch.tensor([True, False])
    dist = MaskedDistribution(stock.TanhNormal, mask=on, loc=loc, scale=scale, **bounds)
    action = dist.rsample()
    assert not action[1].any()
    expected = stock.TanhNormal(loc[0], scale, **bounds).log_prob(action[0])
    close(dist.log_prob(action), [expected.item(), 0])
    assert torch.autograd.grad(action.sum(), scale)[0].gt(-INF).all()


def test_the_kl_and_a_nan_that_counts():
    def normal(*loc):
        return MaskedDistribution(
            d.Normal,
            mask=torch.tensor([1, 0]),
            loc=torch.tensor(loc),
            scale=1.0,
            validate_args=False,
        )

    close(d.kl_divergence(normal(0.0, NAN), normal(2.0, INF)), [2, 0])
    assert normal(NAN, 0.0).log_prob(torch.zeros(2))[0].isnan()
    assert normal(0.0, 0.0).log_prob(torch.full((2,), NAN))[0].isnan()


def test_a_bad_mask():
    build = partial(MaskedDistribution, stock.IndependentNormal, loc=positive(3), scale=positive(3))
    for shape in ((3,), (4, 3)):
        with pytest.raises(ValueError, match="`mask` has shape"):
            build(mask=torch.ones(shape))
    with pytest.raises(TypeError, match=r"found None.*`in_keys`"):
        build(mask=None)


def test_a_bound_that_a_partial_holds():
    head, high = partial(stock.TanhNormal, low=2.0, event_dims=0), torch.tensor([9.0, 4.0])
    ones, mask = torch.ones(2), torch.tensor([True, False])
    dist = MaskedDistribution(head, mask=mask, loc=ones, scale=ones, high=high)
    expected = head(ones, ones, high=high).log_prob(3 * ones) * mask
    torch.testing.assert_close(dist.log_prob(3 * ones), expected)
