"""The manual's recipe for TorchRL's wrapper, whose pad token is its end token."""

import re
from pathlib import Path

import pytest
import torch

from support import NAN, needs_new

pytest.importorskip("transformers")
PAGE = Path(__file__).parents[3] / "docs" / "llm-torchrl.md"


@needs_new
def test_the_end_token_trains_and_masked_logits_do_not():
    exec(re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.S)[0], recipe := {})
    batch, model, seen = recipe["batch"], recipe["model"], {}

    responses = batch["tokens", "response"].tolist()
    assert any(0 in response[:-1] for response in responses)
    trained = torch.zeros(batch["tokens", "full"].shape, dtype=torch.bool)
    for row, response in zip(trained, responses, strict=True):
        length = response.index(0) + 1 if 0 in response else len(response)
        row[2 : 2 + length] = True  # the prompt's last position scores the first token

    def poison(_, __, logits):
        seen["logits"] = logits + torch.where(trained, 0, NAN)[..., None]
        return seen["logits"]

    model.lm_head.register_forward_hook(poison)
    (gradient,) = torch.autograd.grad(recipe["loss"](batch).loss_objective, seen["logits"])
    assert gradient.isfinite().all()
    assert torch.equal(gradient.any(-1), trained)
