"""Random language models from transformers, small enough for a test."""

import string

import pytest

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

PAD, START, END = "_", "<|im_start|>", "<|im_end|>"
NAMES = [PAD, START, END, "\n", " ", ".", ",", "1", *string.ascii_lowercase]
SIZES = {"vocab_size": len(NAMES), "hidden_size": 8, "intermediate_size": 8, "head_dim": 8}
SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.3}


def tokenizer():
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate(NAMES)}, []))
    letters.decoder = tokenizers.decoders.Fuse()
    special = {"pad_token": PAD, "bos_token": START, "eos_token": END}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=letters, **special)


def model(family="Llama", **options):
    config = getattr(transformers, f"{family}Config")(**SIZES, **options)
    return getattr(transformers, f"{family}ForCausalLM")(config).eval()
