"""`TokenPPOLoss` on a tiny random model under TorchRL's wrapper."""

import pytest
import torch
from tensordict import TensorDict

from support import needs_new
from torchrl_safe import TokenPPOLoss

transformers = pytest.importorskip("transformers")
pytestmark = needs_new

SIZES = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 8}


@pytest.mark.parametrize("fill", ["zeros", "copy"])
def test_a_padded_row_never_reaches_torchrls_wrapper(fill):
    from tokenizers import Tokenizer, models
    from torchrl.modules.llm import TransformersWrapper

    words = Tokenizer(models.WordLevel({"_": 0}))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_")
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)).eval()
    options = {"tokenizer": tokenizer, "input_mode": "tokens", "pad_output": True}
    score = TransformersWrapper(model, generate=False, **options)
    loss = TokenPPOLoss(score, fill=fill)
    loss.set_keys(log_prob=("log_probs", "full"), mask=("masks", "all_assistant_mask"))

    def outputs(data):
        out = loss(data)
        return out.to_dict(), torch.autograd.grad(out["loss_objective"], list(model.parameters()))

    entries = {("tokens", "full"): torch.randint(1, 8, (4, 6)), "advantage": torch.randn(4)}
    entries["masks", "all_assistant_mask"] = torch.arange(6).expand(4, 6) >= 3
    with torch.no_grad():
        data = score(TensorDict(entries, [4]))
    data["old_log_prob"] = data["log_probs", "full"] + 0.1 * torch.randn(4, 6)
    expected = outputs(data[1:])
    data["collector", "mask"] = torch.arange(4) > 0
    data["tokens", "full"] = data["tokens", "full"].index_fill(0, torch.tensor(0), -100)
    torch.testing.assert_close(outputs(data), expected)
    assert (data["tokens", "full"][0] == -100).all()
