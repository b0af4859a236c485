import itertools
import math
import pickle

import pytest
import torch
from scipy.stats import chisquare

from builders.batches import action_mask
from support import FLOATS, INF, NAN, close, stock
from torchrl_safe import MaskedSubset
from torchrl_safe.distributions._kl import subset_kl

pytestmark = pytest.mark.usefixtures("device")

FLOOR = -18.420681
WEIGHTS, LEGAL = [1.0, 5.0, 2.0, 3.0, 4.0], [0, 2, 3, 4]


def usual(k, weights=WEIGHTS):
    mask = torch.tensor([1, 0, 1, 1, 1])
    return MaskedSubset(torch.tensor(weights, dtype=torch.float64).log(), k=k, mask=mask)


def law(k, weights=WEIGHTS):
    """Every action, and its probability."""
    orders, total = list(itertools.permutations(LEGAL, k)), sum(weights[i] for i in LEGAL)
    probs = [
        math.prod(weights[a] / (total - sum(weights[b] for b in x[:j])) for j, a in enumerate(x))
        for x in orders
    ]
    return torch.tensor(orders), torch.tensor(probs, dtype=torch.float64)


@pytest.mark.parametrize("k", [1, 2, 3, 4])
def test_the_law_by_enumeration(k):
    (orders, p), dist, other = law(k), usual(k), WEIGHTS[::-1]
    close(dist.log_prob(orders).exp(), p, 1e-12)
    close((p * dist.entropy(orders)).sum(), -(p * p.log()).sum(), 1e-12)
    kl = subset_kl(dist, usual(k, other), orders)
    close((p * kl).sum(), (p * (p / law(k, other)[1]).log()).sum(), 1e-12)
    assert dist.mode.equal(orders[p.argmax()])

    counts = (dist.sample((20_000,))[:, None] == orders).all(-1).sum(0)
    assert chisquare(counts.cpu(), (20_000 * p).cpu()).pvalue > 1e-3
    close(dist.expand((5000,)).entropy().mean(), -(p * p.log()).sum(), 0.01)


@pytest.mark.parametrize("scale", [1, 1000])
def test_against_a_loop_over_stock(scale):
    """Far apart, the later picks' mass would vanish in `1 − Σ p`."""
    logits = (scale * torch.randn(16, 9)).requires_grad_()
    mask = action_mask(16, 9) | (torch.arange(9) < 4)
    dist = MaskedSubset(logits, k=4, mask=mask)
    action, log_prob, entropy = dist.sample(), 0, 0
    for pick in action.unbind(-1):
        step = stock.MaskedCategorical(logits.double(), mask=mask, neg_inf=-1e9)
        log_prob, entropy = log_prob + step.log_prob(pick), entropy + step.entropy()
        mask = mask.scatter(-1, pick[:, None], False)
    for found, expected in ((dist.log_prob(action), log_prob), (dist.entropy(action), entropy)):
        close(found, expected, 1e-5)
        grads = [torch.autograd.grad(x.sum(), logits, retain_graph=True) for x in (found, expected)]
        close(grads[0][0], grads[1][0], 1e-5)


def test_a_short_row_ends_in_minus_ones_that_are_never_read():
    logits = torch.tensor([[0, 9, math.log(3), -INF]] * 2, requires_grad=True)
    dist = MaskedSubset(logits, k=3, mask=torch.tensor([[1, 0, 1, 1], [0, 0, 0, 0]]))
    assert dist.empty.tolist() == [False, True]
    assert dist.mode.tolist() == [[2, 0, -1], [-1, -1, -1]]
    assert ((dist.sample((50,)) == -1) == (dist.mode == -1)).all()
    for action in (dist.mode, torch.tensor([[2, 0, 2], [0, 99, -5]])):
        close(dist.log_prob(action), [math.log(0.75), 0])
        close(dist.entropy(action), [0.562335, 0])
        grad = torch.autograd.grad(dist.log_prob(action).sum(), logits, retain_graph=True)[0]
        close(grad, [[-0.25, 0, 0.25, 0], [0] * 4])


@pytest.mark.parametrize("bad", [1, 4, -1, 5])
def test_a_pick_that_is_not_left_adds_the_floor(bad):
    close(usual(3).log_prob(torch.tensor([4, bad, 0])), math.log(4 / 10 * 1 / 6) + FLOOR)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("poison", [NAN, INF, 6e4])
def test_poison_changes_nothing(poison, dtype):
    logits, mask = torch.randn(32, 5, dtype=dtype), torch.rand(32, 5) < 0.5

    def run(fill):
        torch.manual_seed(0)
        leaf = logits.masked_fill(~mask, fill).requires_grad_()
        dist = MaskedSubset(leaf, k=3, mask=mask)
        action = dist.sample()
        total = dist.log_prob(action) + dist.entropy()
        with torch.autograd.set_detect_anomaly(True):
            return action, dist.mode, dist.probs, total, torch.autograd.grad(total.sum(), leaf)

    torch.testing.assert_close(run(poison), run(0), rtol=0, atol=0)


@pytest.mark.parametrize("bad", [NAN, INF])
def test_nan_at_a_legal_action_shows(bad, device):
    dist = MaskedSubset(torch.tensor([0, 1, bad]), k=2)
    assert dist.log_prob(torch.tensor([[0, 1], [2, 0]])).isnan().all()
    if device.type == "cpu":
        for draw in (dist.sample, lambda: dist.mode):
            with pytest.raises(RuntimeError, match="NaN or"):
                draw()


def test_one_compiled_graph():
    def score(logits, action):
        return MaskedSubset(logits, k=2).log_prob(action).exp()

    compiled = torch.compile(score, fullgraph=True, backend="eager")
    close(compiled(torch.tensor([1.0, 2, 3]).log(), torch.tensor([2, 0])), 3 / 6 * 1 / 3)


def test_ties_and_pickling():
    dist = pickle.loads(pickle.dumps(MaskedSubset(torch.zeros(40), k=5)))
    assert dist.mode.tolist() == [0, 1, 2, 3, 4]


def test_bad_arguments():
    for k, error in ((0, ValueError), (6, ValueError), (1.5, TypeError)):
        with pytest.raises(error, match="`k` must"):
            usual(k)
    with pytest.raises(ValueError, match="one index for each pick"):
        usual(2).log_prob(torch.tensor([0, 2, 3]))
    with pytest.raises(TypeError, match="integer dtype"):
        usual(2).log_prob(torch.zeros(2))
