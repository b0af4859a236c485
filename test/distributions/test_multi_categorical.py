import itertools
import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torch.distributions import kl_divergence
from torchrl.data import MultiCategorical
from torchrl.envs import ExplorationType, set_exploration_type

from builders.distributions import NVEC, build
from builders.networks import mlp, reads, sampler
from support import FLOATS, INF, NAN, close
from torchrl_safe import MaskedMultiCategorical
from watching import no_synchronisation

pytestmark = pytest.mark.usefixtures("device")

FLOOR = math.log(1e-8)
USES = [[True, False, False], [True, True, False], [True, True, True]]
with_and_without_uses = pytest.mark.parametrize("uses", [None, USES])


def head_by_head(logits, mask, nvec):
    """One row in float64: for each head, the log-prob of each legal action."""
    heads = []
    for values, legal in zip(logits.double().split(nvec), mask.split(nvec), strict=True):
        actions = (legal & (values != -INF)).nonzero()[:, 0].tolist()
        log_probs = values[actions].log_softmax(0) if actions else [values[:0].sum()]
        heads.append(dict(zip(actions or [0], log_probs, strict=True)))
    return heads


def joint(heads, action):

    parts = zip(heads, action, strict=True)
    return sum(head.get(index, FLOOR) for head, index in parts if index is not None)


def every_action(heads, uses):
    """With None for a head that is not used."""
    for first in heads[0]:
        rest = (
            head if uses is None or uses[first][h] else [None] for h, head in enumerate(heads) if h
        )
        yield from itertools.product([first], *rest)


def by_enumeration(p, q, action, uses):
    log_ps = {a: joint(p, a) for a in every_action(p, uses)}
    entropy = -sum(x.exp() * x for x in log_ps.values())
    kl = sum(x.exp() * (x - joint(q, a)) for a, x in log_ps.items())
    action = [a if uses is None or uses[action[0]][h] else None for h, a in enumerate(action)]
    return torch.stack([0 * entropy + joint(p, action), entropy, kl])


def outputs(p, q, action):
    return torch.stack([p.log_prob(action), p.entropy(), kl_divergence(p, q)], -1)


def with_gradients(values, *leaves):
    weights = torch.linspace(1, 2, values.numel(), dtype=values.dtype).view(values.shape)
    return values, *torch.autograd.grad(values, leaves, weights, materialize_grads=True)


@given(
    st.lists(st.integers(1, 4), min_size=1, max_size=4),
    st.booleans(),
    st.sampled_from(FLOATS),
    st.sampled_from([0.2, 0.7, 1.0]),
    st.sampled_from([0, 1000]),
)
def test_against_enumeration_in_float64(nvec, has_uses, dtype, legal, distance):
    rows, total = 3, sum(nvec)
    uses = (torch.rand(nvec[0], len(nvec)) < 0.5).index_fill(1, torch.tensor(0), True)
    uses = uses.tolist() if has_uses else None
    apart = (distance * torch.randn(len(nvec))).repeat_interleave(torch.tensor(nvec))
    masks = torch.rand(2, rows, total) < legal
    logits = (3 * torch.randn(masks.shape) + apart).masked_fill(torch.rand(masks.shape) < 0.1, -INF)
    logits = logits.masked_fill(~masks, NAN).to(dtype).requires_grad_()
    action = torch.stack([torch.randint(n, (rows,)) for n in nvec], -1)

    p, q = (build(x, mask, uses, nvec) for x, mask in zip(logits, masks, strict=True))
    expected = [
        by_enumeration(
            *(head_by_head(logits[i, row], masks[i, row], nvec) for i in range(2)),
            action[row].tolist(),
            uses,
        )
        for row in range(rows)
    ]
    values, grad = with_gradients(outputs(p, q, action), logits)
    right_values, right_grad = with_gradients(torch.stack(expected), logits)
    assert values.dtype == torch.promote_types(dtype, torch.float32)
    close(values, right_values, 1e-10 if dtype == torch.float64 else 2e-5)
    close(grad, right_grad, 100 * torch.finfo(values.dtype).eps + 2 * torch.finfo(dtype).eps)
    assert p.empty.tolist() == (~(masks[0] & (logits[0] != -INF)).any(-1)).tolist()


@with_and_without_uses
@pytest.mark.parametrize("poison", [NAN, INF, -INF, 1e30])
@pytest.mark.parametrize("rows", [6, 600])
def test_poison_changes_nothing(uses, poison, rows):
    logits, mask = torch.randn(rows, 9), torch.rand(rows, 9) < 0.5
    mask[0] = False
    action = build(logits, mask).sample().float()
    used = torch.tensor(uses or [[True] * 3] * 3)[action[:, 0].long()]

    def run(fill):
        leaf = logits.masked_fill(~mask, fill).requires_grad_()
        p, q = build(leaf, mask, uses), build(leaf * 2, mask, uses)
        torch.manual_seed(1)
        with torch.autograd.set_detect_anomaly(True):
            found = with_gradients(outputs(p, q, action.masked_fill(~used, fill)), leaf)
        return *found, p.mode, p.sample()

    clean = run(0)
    torch.testing.assert_close(run(poison), clean, rtol=0, atol=0)
    assert not any(x[0].any() for x in clean)


@pytest.mark.parametrize("poison", [NAN, INF, -INF, 1e30])
def test_a_head_that_no_legal_choice_uses_is_masked(poison):
    mask, logits = torch.arange(9) != 2, torch.randn(9)

    def run(fill):
        leaf = logits.masked_fill(torch.arange(9) >= 5, fill).requires_grad_()
        p, q = build(leaf, mask, USES), build(leaf * 2, mask, USES)
        return *with_gradients(outputs(p, q, torch.tensor([1, 1, 3])), leaf), p.mode

    torch.testing.assert_close(run(poison), run(0), rtol=0, atol=0)


def test_an_index_out_of_range_gets_its_own_heads_floor():
    dist = build(torch.zeros(1002), nvec=[2, 1000])
    actions = torch.tensor([[2, 0], [-1, 0], [0, -1], [0, 2**63 - 1], [-(2**63), 1000]])
    first, second = FLOOR - math.log(1000), math.log(0.5e-9)
    close(dist.log_prob(actions), [first, first, second, second, math.log(1e-17)])
    close(build(torch.zeros(9), uses=USES).log_prob(torch.tensor([7, 0, 0])), FLOOR)


def test_a_legal_action_below_the_floor_is_exact_and_has_a_gradient():
    logits = torch.tensor([0, -300.0, 5, 5], requires_grad=True)
    found = with_gradients(build(logits, nvec=[2, 2]).log_prob(torch.tensor([1, 0])), logits)
    close(found[0], -300 - math.log(2))
    close(found[1], [-1, 1, 0.5, -0.5])


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_largest_logits(dtype):
    top = torch.finfo(dtype).max
    logits = torch.tensor([top, -top, top, -top, -top], dtype=dtype, requires_grad=True)
    dist = build(logits, nvec=[3, 2])
    values, grad = with_gradients(outputs(dist, dist, torch.tensor([0, 1])), logits)
    close(values, [-math.log(4), math.log(4), 0])
    close(grad, [0.5, 0, -0.5, -0.5, 0.5])


@with_and_without_uses
@pytest.mark.parametrize("bad", [NAN, INF])
def test_nan_that_counts_shows(uses, bad):
    logits = torch.zeros(2, 9)
    logits[0, 4] = bad
    dist = build(logits, uses=uses)
    found = outputs(dist, dist, torch.tensor([1, 0, 0]))
    assert found.isnan().tolist() == [[True] * 3, [False] * 3]
    assert dist.log_prob(torch.tensor([[1, bad, 0], [bad, 0, 0]])).isnan().all()
    assert dist.log_prob(torch.tensor([1, bad, 0])).isnan().all()
    if logits.is_cpu:
        for choose in (dist.sample, lambda: dist.mode):
            with pytest.raises(RuntimeError, match="no action can be chosen"):
                choose()


def test_samples_follow_the_joint_law():
    logits, mask = torch.randn(9), torch.tensor([1, 0, 1, 0, 0, 1, 1, 0, 1]).bool()
    heads, count = head_by_head(logits, mask, NVEC), 20_000
    drawn = build(logits, mask).sample([count])
    actions = list(every_action(heads, None))
    seen = [int((drawn == torch.tensor(a)).all(-1).sum()) for a in actions]
    assert sum(seen) == count
    chisquare = pytest.importorskip("scipy.stats").chisquare
    assert chisquare(seen, [count * float(joint(heads, a).exp()) for a in actions]).pvalue > 1e-3


def test_the_mode_is_each_heads_first_best_legal_action():
    logits = torch.tensor([9.0, 1, 1, 3, 4, 0, 1e-9, 0, 7])
    dist = build(logits, torch.tensor([0, 1, 1, 0, 0, 1, 1, 1, 0]))
    assert dist.mode.tolist() == dist.deterministic_sample.tolist() == [1, 0, 1]


@with_and_without_uses
@pytest.mark.parametrize("shape", [(), (0,), (2, 1)])
def test_shapes_broadcast_expand_and_pickle(shape, uses):
    dist = build(torch.randn(*shape, 9), torch.arange(9) != 1, uses)
    assert (dist.batch_shape, dist.event_shape, dist.empty.shape) == (shape, (3,), shape)
    actions = dist.sample([5])
    assert actions.shape == (5, *shape, 3)
    assert dist.support.check(actions[:1]).all() if actions.numel() else not dist.mode.numel()
    wide = pickle.loads(pickle.dumps(dist.expand((5, *shape))))
    assert wide.sample().shape == wide.mode.shape == actions.shape
    assert wide.empty.shape == (5, *shape)
    other = build(torch.randn(5, *shape, 9), uses=uses)
    close(wide.log_prob(actions), torch.stack([dist.log_prob(a) for a in actions]))
    close(wide.log_prob(actions), dist.log_prob(actions))
    close(wide.entropy(), dist.entropy().expand(5, *shape))
    close(kl_divergence(dist, other), kl_divergence(wide, other))
    close(kl_divergence(other, dist), kl_divergence(other, wide))


@pytest.mark.parametrize("rows", [4, 600])
def test_the_caller_may_overwrite_what_it_passed(rows):
    logits, legal = torch.randn(rows, 9, requires_grad=True), torch.rand(rows, 9) < 0.7

    def run(overwrite):
        mask, uses = legal.clone(), torch.tensor(USES)
        p, q = build(logits, mask, uses), build(2 * logits, mask, uses)
        action = p.mode
        if overwrite:
            mask.logical_not_()
            uses.logical_not_()
        found = outputs(p, q, action)
        if overwrite:
            action.zero_()
        return with_gradients(found, logits)

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_in_a_probabilistic_actor(kind):
    actor = sampler(
        reads(mlp(9), "observation", "logits"),
        MaskedMultiCategorical,
        {"logits": "logits", "mask": "action_mask"},
        spec=MultiCategorical(NVEC, shape=(3,)),
        distribution_kwargs={"nvec": kind(NVEC), "uses": kind(USES)},
    )
    mask = torch.tensor([0, 1, 0, 1, 0, 0, 0, 1, 1]).bool().expand(7, 9)
    data = TensorDict({"observation": torch.randn(7, 5), "action_mask": mask}, [7])
    for how in (ExplorationType.RANDOM, ExplorationType.MODE, ExplorationType.DETERMINISTIC):
        with set_exploration_type(how):
            out = actor(data.copy())
        assert out["action"].clamp_max(2).tolist() == [[1, 0, 2]] * 7
        close(out["action_log_prob"], [0] * 7)


def everything(logits, mask, action, uses):
    p, q = build(logits, mask, uses), build(2 * logits, mask, uses)
    return outputs(p, q, action), p.mode, p.log_prob(p.sample()) > FLOOR, p.empty


def step(function, uses, device):
    torch.manual_seed(0)
    logits = torch.randn(6, 9).to(device).requires_grad_()
    mask, action = (torch.rand(6, 9) < 0.5).to(device), torch.randint(3, (6, 3)).to(device)
    uses = None if uses is None else torch.tensor(uses).to(device)

    def run():
        values, *rest = function(logits, mask, action, uses)
        return values, *rest, *torch.autograd.grad(values.sum(), logits)

    return run


@with_and_without_uses
def test_compiles_whole_and_never_waits(uses, device, pytestconfig):
    torch.compiler.reset()
    eager = step(everything, uses, device)
    with no_synchronisation(device):
        expected = eager()
    compiled = torch.compile(everything, fullgraph=True, backend=pytestconfig.getoption("backend"))
    torch.testing.assert_close(step(compiled, uses, device)(), expected)
    autocast = torch.autocast(device.type, torch.bfloat16)(everything)
    torch.testing.assert_close(step(autocast, uses, device)(), expected)
    assert all(x.is_meta for x in step(everything, uses, "meta")())


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"nvec": [3, 2]}, ValueError, r"sum\(nvec\) = 5, found shape \(2, 9\)"),
        ({"nvec": [9, 0]}, ValueError, "one or more actions"),
        ({"nvec": []}, ValueError, "one or more heads"),
        ({"nvec": [4.5, 4.5]}, TypeError, "`nvec` must be a flat sequence"),
        ({"nvec": 9}, TypeError, "`nvec` must be a flat sequence"),
        ({"logits": torch.ones(2, 9).long()}, TypeError, "`logits` must have a floating"),
        ({"mask": torch.ones(2, 3)}, ValueError, "`mask` has shape"),
        ({"mask": torch.full((9,), -INF)}, RuntimeError, "additive mask"),
        ({"uses": torch.ones(3, 2)}, ValueError, r"`uses` must have shape \(3, 3\)"),
        ({"uses": torch.eye(3)}, RuntimeError, "the first head always matters"),
    ],
)
def test_bad_arguments(change, error, message):
    with torch.device("cpu"), pytest.raises(error, match=message):
        build(**{"logits": torch.ones(2, 9)} | change)


def test_bad_actions_and_pairs():
    with torch.device("cpu"):
        logits = torch.ones(2, 9)
        for shape in ((), (2, 9), (5, 3)):
            with pytest.raises(ValueError, match="one index for each head"):
                build(logits).log_prob(torch.zeros(shape))
        with pytest.raises(ValueError, match="the same `nvec`"):
            kl_divergence(build(logits), build(logits, nvec=[4, 5]))
        with pytest.raises(RuntimeError, match="the same `uses`"):
            kl_divergence(build(logits), build(logits, uses=USES))
