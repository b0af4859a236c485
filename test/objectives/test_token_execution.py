"""Packed rows, `token_gae`, the sampler correction and the fill, compiled and on any device."""

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

from support import needs_new
from test_execution import no_synchronisation, step
from torchrl_safe import TokenPPOLoss, token_gae


def outputs_of(loss, data):
    advantage, target = token_gae(
        data["reward"], data["value"], data["mask"], gamma=0.9, segment_ids=data["segment_ids"]
    )
    return [target, *loss(data.copy().set("advantage", advantage)).values()]


def build(device):
    torch.manual_seed(0)
    names = ("reward", "value", "old_log_prob", "sampler_log_prob")
    entries = {name: -2 - torch.rand(3, 6) for name in names}
    entries |= {"mask": (torch.rand(3, 6) - 0.3).relu(), "sampler_mask": torch.rand(3, 6) < 0.8}
    entries |= {"tokens": torch.randint(7, (3, 6)), "segment_ids": torch.randint(2, (3, 6))}
    entries["collector", "mask"] = torch.arange(3) > 0
    loss = TokenPPOLoss(
        TensorDictModule(torch.nn.Embedding(7, 7), ["tokens"], ["logits"]),
        objective="gspo",
        aggregation="sequence_mean",
        normalize_advantage="sequence",
        sampler_correction="mask",
        sampler_level="sequence",
    ).to(device)
    data = TensorDict({key: x.to(device) for key, x in entries.items()}, [3])
    return outputs_of, (loss, data), list(loss.parameters())


@needs_new
def test_compiles_whole_with_the_same_numbers(device, pytestconfig):
    torch.compiler.reset()
    function, *rest = build(device.type)
    expected = step(function, *rest)
    assert expected[-1].any()
    compiled = torch.compile(function, fullgraph=True, backend=pytestconfig.getoption("backend"))
    torch.testing.assert_close(step(compiled, *rest), expected, rtol=1e-4, atol=1e-5)


def test_no_synchronisation_and_no_float64(device):
    built = build(device.type)
    with no_synchronisation(device):
        found = step(*built)
    assert all(x.isfinite().all() and x.dtype == torch.float32 for x in found)


@needs_new
def test_no_stray_cpu_tensor():
    assert all(x.is_meta for x in step(*build("meta")))
