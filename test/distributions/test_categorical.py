import copy
import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Categorical, kl_divergence
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules.distributions import ReparamGradientStrategy

import torchrl_safe as safe
from builders.batches import action_mask, state
from builders.networks import masked_actor
from builders.strategies import MASK_DTYPES, masked_data
from support import INF, NAN, close, stock
from torchrl_safe import MaskedCategorical, MaskedOneHotCategorical
from torchrl_safe.testing import assert_no_leak

pytestmark = pytest.mark.usefixtures("device")

FLOOR = -18.420681
both_classes = pytest.mark.parametrize("cls", [MaskedCategorical, MaskedOneHotCategorical])
both_gradients = pytest.mark.parametrize("method", list(ReparamGradientStrategy))


def leaf(*values, **options):
    return torch.tensor(values, **{"dtype": torch.float32} | options).requires_grad_()


def usual(logits=None, cls=MaskedCategorical, **options):
    logits = leaf(1, 2, 3) if logits is None else logits
    return cls(logits, **{"mask": torch.tensor([True, False, True])} | options)


def test_a_prob_of_zero_gets_the_floor():
    close(MaskedCategorical(probs=leaf(1, *[0] * 10)).logits, [0] + [FLOOR] * 10)


def test_probs_times_logits_is_finite():
    dist = usual()
    close((dist.probs * dist.logits).sum(), -0.3653, 1e-4)


def test_normalising_comes_before_the_floor():
    dist = usual(leaf(-25, 0, -26), neg_inf=-18.42)
    close(dist.probs, [0.7311, 0, 0.2689], 1e-4)
    close(dist.logits[1], -18.42)


def test_the_gradient_through_probs():
    probs = leaf(0.5, 0.2, 0.3)
    MaskedCategorical(probs=probs, mask=usual().mask).log_prob(torch.tensor(0)).backward()
    close(probs.grad, [0.75, 0, -1.25])


def test_the_gradient_of_the_kl():
    logits = leaf(1, 2, 3)
    kl_divergence(usual(logits), usual(2 * logits.detach())).backward()
    close(logits.grad, [0.21, 0, -0.21], 1e-4)


@pytest.mark.parametrize("action", [1, -100, 3])
def test_an_illegal_action_gets_the_floor_and_no_gradient(action):
    logits = leaf(1, 2, 3)
    log_prob = usual(logits).log_prob(torch.tensor(action))
    close(log_prob, FLOOR)
    assert not torch.autograd.grad(log_prob, logits)[0].any()


@both_classes
@pytest.mark.parametrize("legal", [{"mask": [1, 0, 1]}, {"indices": [0, 1, 2]}])
def test_a_cross_entropy_corrects_a_mistake_below_the_floor(cls, legal):
    logits = leaf(0, -INF, -25)
    dist = cls(logits, **{name: torch.tensor(x) for name, x in legal.items()})
    close(dist.logits, [0, FLOOR, FLOOR])
    (-torch.tensor([0.5, 7, 0.5]) * dist.logits).sum().backward()
    close(logits.grad, [0.5, 0, -0.5])


def test_log_prob_is_exact_below_the_floor():
    logits = leaf(-100, 2, 0)
    dist = usual(logits)
    close(dist.logits[0], FLOOR)
    close(dist.log_prob(torch.tensor(0)), -100)
    close(torch.autograd.grad(dist.log_prob(torch.tensor(0)), logits)[0], [1, 0, -1])


@pytest.mark.parametrize(
    "build",
    [
        lambda x: MaskedCategorical(x, mask=torch.zeros(3)),
        lambda x: MaskedCategorical(x - INF, temperature=0.5),
        lambda x: MaskedCategorical(probs=x * 0),
        lambda x: MaskedCategorical(x, indices=torch.tensor([9, 9]), padding_value=9),
        lambda x: MaskedCategorical(x - INF, indices=torch.tensor([2, 1])),
    ],
)
def test_a_row_with_no_legal_action(build):
    logits = leaf(1, 2, 3)
    dist = build(logits)
    assert dist.empty
    assert dist.sample() == dist.mode == 0
    outputs = torch.stack([dist.entropy(), *dist.log_prob(torch.arange(2))])
    close(outputs, [0, 0, FLOOR])
    assert not torch.autograd.grad(outputs.sum() + dist.probs[0] + dist.logits.sum(), logits)[
        0
    ].any()


def test_the_callers_logits_are_kept():
    logits = torch.full((3,), -INF)
    MaskedCategorical(logits)
    assert logits.isneginf().all()


@pytest.mark.parametrize("dtype", MASK_DTYPES)
def test_masks_of_any_dtype_broadcast(dtype):
    dist = usual(leaf(1, 2, 3).expand(2, 3), mask=torch.tensor([2, 0, 1]).to(dtype))
    close(dist.entropy(), [0.3653, 0.3653], 1e-4)


def test_a_one_hot_mode_has_one_1_in_a_tie():
    assert usual(leaf(0, 0, 0), MaskedOneHotCategorical).mode.tolist() == [1, 0, 0]


@pytest.mark.parametrize("neg_inf", [-1e9, -1e300])
def test_a_floor_below_the_dtypes_range(neg_inf):
    dist = usual(leaf(1, 2, 3, dtype=torch.float16), neg_inf=neg_inf)
    close(dist.probs, [0.119, 0, 0.881], 1e-3)
    assert dist.logits.isfinite().all()


@given(
    masked_data((1, 2, 7, 5000, 250_000), may_be_huge=True),
    st.sampled_from([0, 0.5, 1, 3]),
    st.booleans(),
)
def test_against_float64(case, temperature, autocast):
    logits, mask, weight = case
    legal, size = weight > 0, logits.shape[-1]
    with torch.autocast(logits.device.type, enabled=autocast):
        dist = MaskedCategorical(logits.requires_grad_(), mask=mask, temperature=temperature)
        sample, entropy = dist.sample(), dist.entropy()
        log_prob = dist.log_prob(sample)
    empty = ~legal.any(-1)
    legal = legal | (empty[..., None] & (torch.arange(size) == 0))
    scores = logits.double().masked_fill(weight == 0, 0).masked_fill(~legal, -INF)
    exact = ((scores - scores.detach().amax(-1, True)) / (temperature or 1)).log_softmax(-1)
    exact_entropy = -(exact.exp() * exact.clamp_min(-1e4)).sum(-1)
    exact_log_prob = exact.gather(-1, sample[..., None])[..., 0]

    assert torch.equal(dist.empty, empty)
    assert legal.gather(-1, torch.stack([sample, dist.mode], -1)).all()
    assert not dist.probs[~legal].any()
    close(dist.probs, exact.exp(), 1e-5)
    close(dist.logits, exact.clamp_min(math.log(min(1e-8, 1e-6 / size))), 1e-5)
    close(torch.stack([entropy, log_prob]), torch.stack([exact_entropy, exact_log_prob]), 2e-5)
    grads = [
        torch.autograd.grad(x.sum(), logits)[0]
        for x in (entropy + log_prob, exact_entropy + exact_log_prob)
    ]
    close(*grads, max(1e-4, 2 * torch.finfo(logits.dtype).eps))


@pytest.mark.parametrize("size", [3, 100, 250_000])
def test_the_floored_logits_sum_to_one(size):
    dist = MaskedCategorical(torch.zeros(size, dtype=torch.float64), mask=torch.arange(size) == 0)
    assert abs(dist.logits.exp().sum() - 1) <= 1e-6


@pytest.mark.parametrize("name", ["MaskedCategorical", "MaskedOneHotCategorical"])
@pytest.mark.parametrize("form", ["logits", "probs"])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_nothing_masked_equals_stock(name, form, is_sparse):
    values = torch.rand(6, 5, dtype=torch.float64, requires_grad=True)
    listed = (
        {"indices": torch.rand(6, 5).argsort()} if is_sparse else {"mask": torch.ones(6, 5).bool()}
    )
    ours, theirs = (getattr(library, name)(**{form: values}, **listed) for library in (safe, stock))
    action = ours.sample()
    assert isinstance(ours, type(theirs))
    assert (action.shape, action.dtype) == (theirs.sample().shape, theirs.sample().dtype)
    assert is_sparse or torch.equal(ours.mode, theirs.mode)
    for read in (
        lambda d: d.logits,
        lambda d: d.probs,
        lambda d: d.entropy(),
        lambda d: d.log_prob(action),
    ):
        close(read(ours), read(theirs), 1e-12)
        grads = [
            torch.autograd.grad(read(d).square().sum(), values, retain_graph=True)[0]
            for d in (ours, theirs)
        ]
        close(*grads, 1e-10)


@both_classes
@pytest.mark.parametrize("form", ["logits", "probs"])
@pytest.mark.parametrize("rows", [3, 1000])
def test_poison_changes_nothing(cls, form, rows):
    def everything(d):
        p, q = (cls(**{form: d[key]}, mask=d["mask"], temperature=0.8) for key in "pq")
        sample = p.rsample() if cls is MaskedOneHotCategorical else p.sample()
        return (
            p.logits,
            p.probs,
            p.entropy(),
            p.mode,
            sample,
            p.log_prob(sample),
            kl_divergence(p, q),
        )

    mask = action_mask(rows, 5)
    mask[0] = False
    assert_no_leak(
        everything, {"p": torch.rand(rows, 5), "q": torch.rand(rows, 5), "mask": mask}, "mask"
    )


@both_classes
@pytest.mark.parametrize("padding", [-1, 0, 99])
def test_indices_equal_the_dense_mask(cls, padding):
    logits = torch.randn(2, 6, requires_grad=True)
    indices = torch.tensor([[4, padding, 1], [padding, 5, padding]])
    sparse = cls(logits, indices=indices, padding_value=padding)
    dense = cls(logits, mask=torch.tensor([[0, 1, 0, 0, 1, 0], [0, 0, 0, 0, 0, 1]]))
    assert sparse.logits.shape == sparse.probs.shape == sparse.param_shape == (2, 3)
    assert torch.equal(sparse.mode, dense.mode)
    every = dense.enumerate_support()
    close(sparse.log_prob(every), dense.log_prob(every))
    close(sparse.entropy(), dense.entropy())
    samples = sparse.sample((7, 9))
    assert (dense.log_prob(samples) > -10).all()
    assert sparse.support.check(samples).all()
    other = cls(torch.randn(2, 6), indices=torch.tensor([5, 4, 3, 2]))
    other_dense = cls(other.log_prob(every).T, mask=torch.arange(6) > 1)
    for p, q in ((sparse, other), (dense, other), (sparse, other_dense)):
        close(kl_divergence(p, q), kl_divergence(dense, other_dense), 1e-5)
        close(kl_divergence(q, p), kl_divergence(other_dense, dense), 1e-5)


def test_the_floor_stands_in_where_q_forbids():
    p, q = MaskedCategorical(leaf(0, 0, 0)), usual(leaf(0, 0, 0), floor=-10.0)
    close(kl_divergence(p, q), -math.log(3) + (2 * math.log(2) + 10) / 3)
    close(kl_divergence(Categorical(logits=leaf(0, 0, 0)), q), kl_divergence(p, q))
    close(kl_divergence(q, Categorical(logits=leaf(0, 0, 0))), math.log(1.5))
    with pytest.raises(ValueError, match="same number of actions"):
        kl_divergence(p, MaskedCategorical(leaf(0, 0)))


def test_the_kl_has_finite_gradients_across_a_huge_gap():
    logits = leaf(0, 0, 0)
    (100 * kl_divergence(usual(logits), MaskedCategorical(leaf(0, -3e38, 0)))).backward()
    close(logits.grad, [0, 0, 0])


@pytest.mark.parametrize("how", ["dense", "sparse", *ReparamGradientStrategy])
def test_samples_follow_the_law(how):
    logits, indices = torch.randn(2, 6), torch.tensor([5, 0, 2])
    if how == "dense":
        samples = MaskedCategorical(
            logits, mask=torch.tensor([1, 0, 1, 0, 0, 1]), temperature=2
        ).sample([20_000])
    elif how == "sparse":
        samples = MaskedCategorical(logits, indices=indices, temperature=2).sample([20_000])
    else:
        dist = MaskedOneHotCategorical(logits, indices=indices, grad_method=how, temperature=2)
        samples = dist.rsample([20_000]).argmax(-1)
    for row in range(2):
        counts = samples[:, row].bincount(minlength=6)[indices]
        expected = 20_000 * (logits[row, indices].double() / 2).softmax(-1)
        chisquare = pytest.importorskip("scipy.stats").chisquare
        assert chisquare(counts.cpu(), expected.cpu()).pvalue > 1e-3


@both_gradients
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rsample_is_one_hot_with_a_gradient(method, dtype):
    logits = leaf(1, NAN, 3, dtype=dtype)
    sample = usual(logits, MaskedOneHotCategorical, grad_method=method).rsample((500,))
    assert sample.dtype == dtype
    assert set(map(tuple, sample.tolist())) == {(1, 0, 0), (0, 0, 1)}
    sample[:, 0].mean().backward()
    assert logits.grad[0] > 0 == logits.grad[1]
    if method is ReparamGradientStrategy.PassThrough:
        close(logits.grad, [0.105, 0, -0.105], 1e-2)


def test_gumbel_noise_is_finite_when_the_uniform_is_zero(monkeypatch):
    monkeypatch.setattr(torch, "rand", torch.zeros)
    dist = usual(cls=MaskedOneHotCategorical, grad_method=ReparamGradientStrategy.RelaxedOneHot)
    assert dist.rsample().tolist() == [0, 0, 1]


@both_gradients
def test_temperature_zero_is_greedy_with_unscaled_log_probs(method):
    dist = usual(temperature=0)
    assert dist.sample((50,)).tolist() == [2] * 50
    close(dist.logits, usual().logits, 0)
    one_hot = usual(cls=MaskedOneHotCategorical, temperature=0, grad_method=method)
    assert one_hot.rsample((50,))[:, 2].all()


@both_classes
@pytest.mark.parametrize("bad", [NAN, INF])
def test_nan_at_a_legal_action_shows(cls, bad, device):
    dist = usual(leaf(bad, 2, 3), cls)
    for output in (
        dist.logits,
        dist.probs,
        dist.entropy(),
        dist.log_prob(dist.enumerate_support()),
    ):
        assert output.isnan().all()
    assert kl_divergence(dist, usual(cls=cls)).isnan()
    assert kl_divergence(usual(cls=cls), dist).isnan()
    with pytest.raises(ValueError, match="`logits` is NaN"):
        usual(leaf(bad, 2, 3), cls, validate_args=True)
    if device.type == "cpu":
        for choose in (dist.sample, lambda: dist.mode):
            with pytest.raises(RuntimeError, match="legal action has a logit of NaN"):
                choose()


@both_classes
@pytest.mark.parametrize(
    "options", [{}, {"mask": [True, False, True]}, {"indices": [2, 0]}], ids=str
)
def test_expand_pickle_and_copy(cls, options):
    options = {key: torch.tensor(x) for key, x in options.items()}
    dist = cls(torch.tensor([1.0, 2, 3]), **options)
    entropy, wide = dist.entropy(), dist.expand((2, 1))
    assert wide.batch_shape == wide.empty.shape == wide.probs.shape[:-1] == (2, 1)
    close(wide.entropy(), entropy.expand(2, 1))
    assert wide.log_prob(wide.sample((4,))).shape == (4, 2, 1)
    assert "actions=3" in repr(wide)
    for twin in (pickle.loads(pickle.dumps(dist)), copy.deepcopy(dist)):
        close(twin.logits, dist.logits, 0)


@pytest.mark.parametrize("one_hot", [False, True])
@pytest.mark.parametrize("mode", ["RANDOM", "MODE", "DETERMINISTIC"])
def test_in_a_probabilistic_actor(one_hot, mode):
    with set_exploration_type(ExplorationType[mode]):
        data = masked_actor(safe, one_hot)(state((3, 50)))
    action = data["action"].argmax(-1) if one_hot else data["action"]
    assert data["action_mask"].gather(-1, action[..., None]).all()
    assert data["action_log_prob"].shape == (3, 50)


@pytest.mark.parametrize("size", [4, 5000])
def test_function_transforms_and_second_derivatives(size):
    def objective(logits, mask):
        dist = MaskedCategorical(logits, mask=mask)
        other = MaskedCategorical(logits.flip(-1), mask=mask)
        return dist.entropy() + dist.log_prob(torch.tensor(0)) + kl_divergence(dist, other)

    logits, mask = (
        torch.randn(3, size, dtype=torch.float64, requires_grad=True),
        action_mask(3, size).double(),
    )
    mask[0] = 0
    expected = torch.autograd.grad(objective(logits, mask).sum(), logits)[0]
    close(torch.func.vmap(torch.func.grad(objective))(logits, mask), expected, 1e-12)
    assert torch.autograd.gradcheck(
        lambda x: objective(x, mask), logits, fast_mode=True, check_forward_ad=True
    )
    assert torch.autograd.gradgradcheck(lambda x: objective(x, mask), logits, fast_mode=True)
    sample = torch.func.vmap(
        lambda x, m: MaskedCategorical(x, mask=m).sample(), randomness="different"
    )
    assert mask.gather(-1, sample(logits, mask)[:, None])[1:].all()


def test_torchrls_attributes():
    dist = usual(padding_side="right", use_cross_entropy=False)
    assert (dist.padding_side, dist.padding_value, dist.num_samples) == ("right", 0, 3)
    assert MaskedCategorical(leaf(1, 2)).mask.all()
    close(usual(cls=MaskedOneHotCategorical).log_prob(torch.tensor([False, True, False])), FLOOR)
    with pytest.raises(ValueError, match="built from `indices`"):
        _ = usual(mask=None, indices=torch.tensor([0])).mask


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"logits": None}, ValueError, "found neither"),
        ({"probs": torch.ones(3)}, ValueError, "`probs`, found both"),
        ({"logits": torch.ones(3).long()}, TypeError, "floating-point"),
        ({"logits": [1.0]}, TypeError, "found list"),
        ({"indices": [1]}, TypeError, "found list"),
        ({"logits": torch.ones(2, 0)}, ValueError, "one or more actions"),
        ({"mask": torch.ones(4)}, ValueError, r"`mask` has shape \(4,\)"),
        ({"mask": torch.ones(2, 3)}, ValueError, "does not broadcast"),
        ({"mask": torch.ones(3).numpy()}, TypeError, "as_tensor"),
        ({"mask": torch.tensor([0, -INF, 0])}, RuntimeError, "additive mask"),
        ({"mask": torch.ones(3), "indices": torch.arange(2)}, ValueError, "`indices`, found both"),
        ({"indices": torch.ones(3).bool()}, TypeError, "integer dtype"),
        ({"indices": torch.arange(0)}, ValueError, "one or more entries"),
        ({"indices": torch.ones(2, 1).long()}, ValueError, "`indices` has shape"),
        ({"indices": torch.tensor([1, -1])}, RuntimeError, "padding_value"),
        ({"indices": torch.tensor([1, 1]), "validate_args": True}, ValueError, "twice"),
        ({"temperature": -1}, ValueError, "`temperature` must be"),
        ({"floor": 1.0}, ValueError, "`floor` must be"),
        ({"neg_inf": NAN}, ValueError, "`neg_inf` must be"),
        ({"floor": -5.0, "neg_inf": -6.0}, ValueError, "`neg_inf`, found both"),
        ({"padding_side": "top"}, ValueError, "`padding_side` must be"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        MaskedCategorical(**{"logits": torch.ones(3, device="cpu")} | options)


def test_validation_lets_padding_and_cleared_indices_pass():
    indices = torch.tensor([[0, 0, 0], [2, -1, -1]])
    dist = MaskedCategorical(
        torch.zeros(2, 3), indices=indices, padding_value=-1, validate_args=True
    )
    assert dist.mode.tolist() == [0, 2]


def test_bad_actions():
    logits, indices = torch.zeros(5, 3), torch.zeros(5).long()
    with pytest.raises(ValueError, match="need MaskedOneHotCategorical"):
        MaskedCategorical(logits).log_prob(torch.eye(3)[indices])
    with pytest.raises(ValueError, match="Indices need MaskedCategorical"):
        MaskedOneHotCategorical(logits).log_prob(indices)
    with pytest.raises(TypeError, match="`value` must be"):
        MaskedCategorical(logits).log_prob(0)
    with pytest.raises(ValueError, match="`grad_method` must be"):
        MaskedOneHotCategorical(logits, grad_method="gumbel")
    with pytest.raises(ValueError, match="not inverted"):
        usual(mask=~usual().mask, validate_args=True).log_prob(usual().sample())


def test_padding_is_not_taken_for_action_0():
    dist = MaskedCategorical(torch.zeros(3), indices=torch.tensor([-1, 0, 2]), padding_value=-1)
    close(dist.log_prob(torch.tensor(0)), -math.log(2))


def test_a_long_tail_of_tiny_probabilities_is_sampled():
    probs = torch.full((250_001,), 2e-8)
    probs[0] = 0.995
    share = (MaskedCategorical(probs=probs).sample((100_000,)) > 0).double().mean()
    close(share, 0.005, 1e-3)


def test_other_sampling_errors_are_not_blamed_on_the_logits():
    with pytest.raises(RuntimeError, match="randomness"):
        torch.func.vmap(lambda x: MaskedCategorical(x).sample())(torch.zeros(2, 3))


def test_a_tensor_temperature_is_refused():
    with pytest.raises(TypeError, match="`temperature` must be a number"):
        usual(temperature=leaf(0.5))


@pytest.mark.parametrize("shape", [(70_000,), (3, 70_000), (3, 7, 5000)], ids=str)
@pytest.mark.parametrize("sample_shape", [(), (2, 3)], ids=str)
def test_each_row_of_a_large_batch_gets_its_own_sample(shape, sample_shape):
    only = torch.randint(shape[-1], shape[:-1])
    dist = MaskedCategorical(torch.randn(shape), mask=torch.arange(shape[-1]) == only[..., None])
    assert torch.equal(dist.sample(sample_shape), only.expand(sample_shape + only.shape))


@pytest.mark.parametrize("is_sparse", [False, True])
def test_an_expectation_reads_the_legal_actions_alone(is_sparse):
    logits = torch.tensor([[0.0, NAN, math.log(3)], [1, 2, 3]], requires_grad=True)
    values = torch.tensor([[4.0, NAN, 8], [5, NAN, INF]], requires_grad=True)
    legal = {"mask": torch.tensor([[1, 0, 1], [0, 0, 0]])}
    if is_sparse:
        legal = {"indices": torch.tensor([[2, 0], [-1, -1]]), "padding_value": -1}
    dist = safe.MaskedCategorical(logits, **legal)
    close(dist.num_legal, [2, 1])
    close(found := dist.expectation(values), [7, 5])
    found.sum().backward()
    close(values.grad, [[0.25, 0, 0.75], [1, 0, 0]])
    close(logits.grad, [[-0.75, 0, 0.75], [0, 0, 0]])
    with pytest.raises(ValueError, match=r"`values` must have shape \(2, 3\)"):
        dist.expectation(values[0])
