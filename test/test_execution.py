"""Every hot path compiles whole, never waits for the device, and makes no stray CPU tensor."""

import contextlib
from functools import partial

import pytest
import torch
from tensordict import TensorDict
from torch.distributions import kl_divergence
from torch.utils._python_dispatch import TorchDispatchMode
from torchrl.objectives import SoftUpdate

import torchrl_safe as safe
from support import (
    ACTIONS,
    IS_OLD,
    MASK,
    action_mask,
    batch,
    build_dqn,
    build_qmix,
    masked_actor,
    mlp,
    padded,
    reads,
    team_q_batch,
)

LOSSES = ["DiscreteSACLoss", "PPOLoss", "ClipPPOLoss", "KLPENPPOLoss", "A2CLoss"]
LOSSES += ["DQNLoss", "QMixerLoss"] + ([] if IS_OLD else ["MAPPOLoss"])
ESTIMATORS = ["GAE", "TD1Estimator", "TDLambdaEstimator"]
CASES = ["functions", "tokens", "distribution", "sparse", "TokenPPOLoss", *ESTIMATORS, *LOSSES]
CASES += ["SAC with LayerNorm", "DQN, one-hot and copied"]  # these two call their networks


def functions(x, mask, ids):
    statistics = (safe.masked_sum, safe.masked_mean, safe.masked_var, safe.masked_normalize)
    found = [function(x, mask) for function in statistics]
    found += [safe.aggregate(x, mask, "sequence_mean"), safe.approx_kl(x, x.flip(0), mask)]
    return [*found, safe.group_advantages(x[:, 0], ids, mask[:, 0], method="rloo")]


def tokens(x, mask, ids):
    options = {"tokens": ids, "mask": mask[:, 0], "with_entropy": True, "temperature": 0.5}
    return [
        *safe.token_log_probs(x, **options),
        *safe.token_log_probs_from_hidden(x, 2 * x, **options),
    ]


def distribution(x, mask, ids, is_sparse=False):
    listed = torch.where(mask > 0, torch.arange(ACTIONS, device=x.device), -1)
    options = {"indices": listed, "padding_value": -1} if is_sparse else {"mask": mask}
    p, q = safe.MaskedCategorical(x, **options), safe.MaskedCategorical(2 * x, **options)
    one_hot = safe.MaskedOneHotCategorical(probs=x.exp(), **options)
    is_legal = (p.log_prob(p.sample()) > p.floor) & (one_hot.log_prob(one_hot.rsample()) > p.floor)
    return [p.logits, p.entropy(), p.log_prob(ids), p.mode, is_legal, kl_divergence(p, q)]


def outputs_of(module, data):
    out = module(data)
    return [out["advantage"]] if type(module).__name__ in ESTIMATORS else list(out.values())


def build_module(case, device):
    actor, critic = masked_actor(safe), reads(mlp(1), "observation", "state_value")
    if case == "GAE":
        return safe.GAE(gamma=0.9, lmbda=0.9, value_network=critic.to(device), average_gae=True)
    if case in ESTIMATORS:
        options = {"lmbda": 0.9} if "Lambda" in case else {}
        return getattr(safe, case)(gamma=0.9, value_network=critic.to(device), **options)
    if case == "A2CLoss":
        return safe.A2CLoss(actor, critic, clip_value=0.2)
    if case == "DQNLoss":
        return build_dqn(safe, double_dqn=True)
    if case.startswith("DQN"):
        return build_dqn(safe, action_space="one-hot", fill="copy")
    if case == "QMixerLoss":
        return build_qmix(safe)
    if case == "TokenPPOLoss":
        loss = safe.TokenPPOLoss(
            actor[0], objective="gspo", entropy_coeff=0.1, normalize_advantage=True
        )
        loss.set_keys(mask=MASK, tokens="action", old_log_prob="action_log_prob")
        return loss
    if "SAC" not in case:
        return getattr(safe, case)(actor, critic, normalize_advantage=True, clip_value=0.2)
    net = mlp(ACTIONS) if case in LOSSES else mlp(ACTIONS).insert(1, torch.nn.LayerNorm(8))
    critic = reads(net, "observation", "action_value")
    options = {"action_space": "categorical", "num_actions": ACTIONS, "min_alpha": 0.1}
    loss = safe.DiscreteSACLoss(actor, critic, **options)
    SoftUpdate(loss, eps=0.9)
    loss.make_value_estimator()
    return loss


def build(case, device):
    """A function, its arguments, and the tensors to differentiate by."""
    torch.manual_seed(0)
    if not case[0].isupper():
        mask = action_mask(6, ACTIONS).float()
        mask[0] = 0
        x = torch.randn(6, ACTIONS).to(device).requires_grad_()
        function = partial(distribution, is_sparse=True) if case == "sparse" else globals()[case]
        return function, (x, mask.to(device), torch.randint(ACTIONS, (6,)).to(device)), [x]
    data = padded(batch(masked_actor(safe), (3, 4)), torch.rand(3, 4) < 0.7)
    data["action_mask"][0, 0] = False
    if "one-hot" in case:
        data["action"] = torch.nn.functional.one_hot(data["action"], ACTIONS)
    if case == "QMixerLoss":
        data = padded(team_q_batch((3, 4)), data[MASK])
    module = build_module(case, device).to(device)
    data = TensorDict(data.apply(lambda x: x.to(device)).to_dict(), data.shape)
    return outputs_of, (module, data), [p for p in module.parameters() if p.requires_grad]


def step(function, arguments, leaves):
    outputs = function(*arguments)
    live = [x.square().sum() for x in outputs if x.requires_grad]
    return outputs + list(torch.autograd.grad(sum(live), leaves) if live else [])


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


class Watch(TorchDispatchMode):
    """Fails on an operation that reads values back, or whose shape depends on them."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_indexing = func is torch.ops.aten.index.Tensor
        if not is_indexing or any(i is not None and i.dtype == torch.bool for i in args[1]):
            assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(
                func.tags
            ), func
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def no_synchronisation(device):
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        with Watch():
            yield
    finally:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")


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
