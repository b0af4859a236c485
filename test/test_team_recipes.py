"""The manual's recipes for sets of units, put to the uses that it describes."""

import re
from pathlib import Path

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

import torchrl_safe as safe
from builders.batches import outcome
from builders.networks import sampler
from support import MASK, close
from torchrl_safe.testing import assert_no_leak


def recipe(page, name):
    text = (Path(__file__).parents[1] / "docs" / page).read_text("utf-8")
    (code,) = [x for x in re.findall(r"```python\n(.*?)```", text, re.S) if f"class {name}" in x]
    exec(code, names := {})
    return names[name]


def sets(*shape):
    present = torch.rand(*shape, 5) < 0.4
    return TensorDict(units=torch.randn(*shape, 5, 6), present=present, batch_size=shape)


def test_the_pointer_gives_on_a_padded_set_what_it_gives_on_the_units_alone():
    net, data = recipe("unit-sets.md", "Pointer")(6).eval(), sets(8)
    logits, value = net(data["units"], data["present"])
    for row in data["present"].any(-1).nonzero()[:, 0]:
        present = data["present"][row]
        alone = net(data["units"][row, present], present[present])
        close(logits[row, present], alone[0], 1e-5)
        close(value[row], alone[1], 1e-5)


def test_the_pointer_under_ppo_with_padded_steps():
    net = recipe("unit-sets.md", "Pointer")(6)
    net.norm.eval()
    inputs, masked = ["units", "present"], {"logits": "logits", "mask": "present"}
    actor = sampler(TensorDictModule(net, inputs, ["logits", "_"]), safe.MaskedCategorical, masked)
    loss = safe.ClipPPOLoss(actor, TensorDictModule(net, inputs, ["_", "state_value"]))
    loss.make_value_estimator()
    data = sets(2, 4).set("next", sets(2, 4).update(outcome((2, 4))))
    with torch.no_grad():
        actor(data.set(MASK, (torch.arange(4) < 3).expand(2, 4)))
    net.norm.update(data["units"], data["present"])
    before = loss(data.copy())["loss_critic"]
    assert net.norm.count == data["present"].sum()
    net.norm.update(data["units"] + 1, data["present"])
    assert loss(data.copy())["loss_critic"] != before
    assert_no_leak(loss, data, MASK)
