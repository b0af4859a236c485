"""GRPO on a small language model: learn to continue a prompt with digits.

Runs alone, or under `torchrun --nproc-per-node 2`, where the processes share the prompts.
"""

import copy
import inspect
import os
import sys
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist
import tyro
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from shared.scoring import Scorer, positions
from torchrl_safe import MaskedCategorical, TokenPPOLoss, group_advantages, masked_mean

PROMPTS = (
    "The population of the town is",
    "He was born in",
    "It costs",
    "After a long season, the team finished with",
    "The answer is",
    "She said that the train would leave at",
    "Call us on",
    "The new law will affect about",
)


@dataclass
class Settings:
    model: str = "distilbert/distilgpt2"
    steps: int = 12
    group_size: int = 4
    """Completions for each prompt."""
    max_new_tokens: int = 8
    temperature: float = 1.0
    """0 decodes greedily."""
    objective: Literal["ppo", "gspo", "cispo"] = "ppo"
    kl_coeff: float = 0.01
    lr: float = 1e-4
    seed: int = 0
    device: str = "cpu"


def reward(completion: str) -> float:
    """The share of the characters that are digits, spaces aside."""
    characters = "".join(completion.split())
    return sum(c.isdigit() for c in characters) / max(len(characters), 1)


def as_actor(model: Any, temperature: float, out_key: str) -> TensorDictModule:
    keys = ["sequence", "attention", "tokens", "mask"]
    return TensorDictModule(Scorer(model, temperature), keys, [out_key])


@torch.no_grad()
def roll_out(model: Any, tokenizer: Any, prompts: list[str], settings: Settings) -> TensorDict:
    """Complete left-padded prompts, each until it ends a sentence."""
    encoded = tokenizer(prompts, padding=True, return_tensors="pt").to(settings.device)
    sequence, attention = encoded["input_ids"], encoded["attention_mask"]
    stops = sequence.new_tensor(
        [tokenizer.eos_token_id, *tokenizer.convert_tokens_to_ids([".", ","])]
    )
    is_open = torch.ones(len(prompts), dtype=torch.bool, device=settings.device)
    # Recent versions of transformers have renamed this argument.
    arguments = inspect.signature(model.get_decoder().forward).parameters
    cache_name = "cache" if "cache" in arguments else "past_key_values"
    latest, cache, log_probs = sequence, {cache_name: DynamicCache()}, []
    while is_open.any() and len(log_probs) < settings.max_new_tokens:
        out = model(
            latest,
            attention_mask=attention,
            position_ids=positions(attention)[:, -latest.shape[1] :],
            logits_to_keep=1,
            **cache,
        )
        policy = MaskedCategorical(out.logits[:, -1], temperature=settings.temperature)
        token = policy.sample()
        log_probs.append(policy.log_prob(token))
        latest = token.where(is_open, tokenizer.pad_token_id)[:, None]
        sequence = torch.cat([sequence, latest], 1)
        attention = torch.cat([attention, is_open[:, None]], 1)
        is_open &= ~torch.isin(token, stops)
    new = slice(-len(log_probs), None)
    return TensorDict(
        sequence=sequence,
        attention=attention,
        tokens=sequence[:, new],
        mask=attention[:, new],
        old_log_prob=torch.stack(log_probs, 1),
        batch_size=len(prompts),
    )


def load(settings: Settings) -> tuple[Any, Any]:
    tokenizer = AutoTokenizer.from_pretrained(settings.model, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    # In the half precision that checkpoints are stored in, most updates would round away.
    model = AutoModelForCausalLM.from_pretrained(settings.model, dtype=torch.float32)
    # No dropout, so that the sampler and the trainer are the same policy.
    return tokenizer, model.to(settings.device).eval()


def main(settings: Settings) -> None:
    group, rank, ranks = None, 0, 1
    if "RANK" in os.environ:
        dist.init_process_group("gloo" if settings.device == "cpu" else "nccl")
        group, rank, ranks = dist.group.WORLD, dist.get_rank(), dist.get_world_size()
        if settings.device == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.manual_seed(settings.seed * ranks + rank)

    tokenizer, model = load(settings)
    reference = as_actor(
        copy.deepcopy(model).requires_grad_(False), settings.temperature, "ref_log_prob"
    )
    loss: nn.Module = TokenPPOLoss(
        as_actor(model, settings.temperature, "log_prob"),
        objective=settings.objective,
        kl_coeff=settings.kl_coeff,
        group=group,
    )
    if group is not None:
        loss = DistributedDataParallel(loss)
    optimizer = torch.optim.Adam(model.parameters(), settings.lr, fused=True)

    prompts = [prompt for prompt in PROMPTS[rank::ranks] for _ in range(settings.group_size)]
    prompt_ids = torch.arange(len(prompts), device=settings.device) // settings.group_size
    for step in range(settings.steps):
        batch = reference(roll_out(model, tokenizer, prompts, settings))
        texts = tokenizer.batch_decode(batch["tokens"], skip_special_tokens=True)
        rewards = torch.tensor([reward(text) for text in texts], device=settings.device)
        out = loss(batch.set("advantage", group_advantages(rewards, prompt_ids)))
        if step == 0 and not out["mult_prob_error"] < 1.01:
            sys.exit("Stopped: this model's log-probs differ between sampling and scoring.")
        optimizer.zero_grad()
        sum(value for name, value in out.items() if name.startswith("loss_")).backward()
        if not nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            sys.exit("Stopped: the gradient is not finite.")
        optimizer.step()

        mean_reward = masked_mean(rewards, None, group=group)
        if rank == 0:
            print(
                f"step {step:2d}  reward {mean_reward:.3f}  kl {out['kl']:.3f}  "
                f"mult_prob_error {out['mult_prob_error']:.4f}  {prompts[0] + texts[0]!r}",
                flush=True,
            )
    if group is not None:
        dist.destroy_process_group()


if __name__ == "__main__":
    main(tyro.cli(Settings, description=__doc__))
