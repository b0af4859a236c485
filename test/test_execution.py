"""Every hot path compiles whole, never waits for the device, and makes no stray CPU tensor."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import torchrl_safe as safe
from builders.batches import action_mask
from builders.execution import ESTIMATORS, LOSSES, build, step
from support import IS_OLD
from watching import no_synchronisation

CASES = ["functions", "tokens", "distribution", "sparse", "TokenPPOLoss", *ESTIMATORS, *LOSSES]
CASES += ["SAC with LayerNorm", "DQN, one-hot and copied"]  # these two call their networks


@pytest.mark.skipif(IS_OLD, reason="compilation is promised on TorchRL 0.15 only")
@pytest.mark.parametrize("case", CASES)
def test_compiles_whole_with_the_same_numbers(case, device, pytestconfig):
    torch.compiler.reset()
    expected = step(*build(case, device.type))
    function, *rest = build(case, device.type)
    compiled = torch.compile(function, fullgraph=True, backend=pytestconfig.getoption("backend"))
    torch.testing.assert_close(step(compiled, *rest), expected, rtol=1e-4, atol=1e-5)


def along_a_sequence(x, weight, mask, ids):
    values, packed = x[..., 0], {"segment_ids": ids // 3}
    return [
        *safe.token_gae(values, x[..., 1], mask, gamma=0.9, **packed),
        safe.aggregate(values, mask, "sequence_mean", **packed),
        *safe.token_log_probs_from_hidden(x, weight, ids, mask, with_entropy=True, softcap=3.0),
    ]


def test_one_graph_serves_every_length(device, pytestconfig):
    torch.compiler.reset()
    backend = pytestconfig.getoption("backend")
    compiled = torch.compile(along_a_sequence, fullgraph=True, dynamic=True, backend=backend)
    for index, length in enumerate([11, 2, 3, 4, 5, 7, 8, 16, 33, 100, 257, 600]):
        leaves = [torch.randn(shape, requires_grad=True) for shape in ((2, length, 4), (7, 4))]
        arguments = (*leaves, torch.rand(2, length) < 0.7, torch.randint(7, (2, length)))
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            found = step(compiled, arguments, leaves)
        expected = step(along_a_sequence, arguments, leaves)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


class Acting(torch.nn.Module):
    def forward(self, logits, mask):
        dist = safe.MaskedCategorical(logits, mask=mask)
        return dist.mode, dist.entropy(), dist.log_prob(dist.sample())


@pytest.mark.parametrize("strict", [False, True])
def test_one_exported_policy_takes_any_batch_size(strict, device):
    rows = {0: torch.export.Dim("rows")}
    small, large = ((torch.randn(n, 10), action_mask(n, 10)) for n in (8, 9000))
    program = torch.export.export(Acting(), small, dynamic_shapes=(rows, rows), strict=strict)
    mode, entropy, log_prob = program.module()(*large)
    expected = torch.distributions.Categorical(logits=large[0].masked_fill(~large[1], -torch.inf))
    torch.testing.assert_close((mode, entropy), (expected.mode, expected.entropy()))
    assert (log_prob > -18).all()


def test_the_watch_can_fail(device):
    x = torch.ones(2)
    for read in (lambda: bool(x[0]), lambda: x[x > 0]):
        with pytest.raises((AssertionError, RuntimeError)), no_synchronisation(device):
            read()


@pytest.mark.parametrize("case", CASES)
def test_no_synchronisation(case, device, monkeypatch):
    # The head waits once to skip masked tokens, which test_tokens.py counts.
    monkeypatch.setattr(safe, "token_log_probs_from_hidden", lambda *_, **__: [])
    built = build(case, device.type)
    with no_synchronisation(device):
        found = step(*built)
    assert all(x.isfinite().all() for x in found)


@pytest.mark.skipif(IS_OLD, reason="tensordict 0.11 cannot move parameters to the meta device")
@pytest.mark.parametrize("case", CASES)
def test_no_stray_cpu_tensor(case):
    assert all(x.is_meta for x in step(*build(case, "meta")))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(case, dtype, device):
    expected = step(*build(case, device.type))
    function, *rest = build(case, device.type)
    found = step(torch.autocast(device.type, dtype)(function), *rest)
    torch.testing.assert_close(found, expected, rtol=0.05, atol=0.05)


class NoFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        assert getattr(out, "dtype", None) != torch.float64, func
        return out


@pytest.mark.skipif(IS_OLD, reason="tensordict 0.11 cannot move parameters to the meta device")
@pytest.mark.parametrize("case", CASES)
def test_no_float64_off_the_cpu(case):
    """Apple's MPS lacks it."""
    built = build(case, "meta")
    with NoFloat64():
        assert step(*built)
