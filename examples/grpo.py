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

from shared.scoring import Distiller, Scorer, positions
from torchrl_safe import MaskedCategorical, TokenPPOLoss, aggregate, group_advantages, masked_mean
from torchrl_safe.testing import check_masks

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
INPUTS = ["sequence", "attention", "tokens", "mask"]
LOGGED = ("kl", "teacher_kl", "mult_prob_error")


@dataclass
class Settings:
    model: str = "distilbert/distilgpt2"
    dtype: Literal["float32", "auto"] = "float32"
    """With "auto" the weights stay as stored. In half precision, small updates round away."""
    steps: int = 12
    updates: int = 2
    """For each batch. The objectives differ only from the second on."""
    group_size: int = 4
    """Completions for each prompt."""
    max_new_tokens: int = 8
    stop: tuple[str, ...] = (".", ",")
    """A completion ends once it holds one of these, or the model's end token."""
    temperature: float = 1.0
    """0 decodes greedily."""
    objective: Literal["ppo", "gspo", "cispo"] = "ppo"
    kl_coeff: float = 0.01
    teacher: str | None = None
    """A model with the same tokenizer. The exact KL to it is added to the loss."""
    teacher_coeff: float = 1.0
    lr: float = 1e-4
    seed: int = 0
    device: str = "cpu"

    def __post_init__(self) -> None:
        for name in ("updates", "group_size", "max_new_tokens"):
            if (value := getattr(self, name)) < 1:
                raise ValueError(f"--{name.replace('_', '-')} must be at least 1, found {value}.")
        if "" in self.stop:
            raise ValueError("No text of --stop may be empty.")


def reward(completion: str) -> float:
    """The share of the characters that are digits, spaces aside."""
    characters = "".join(completion.split())
    return sum(c.isdigit() for c in characters) / max(len(characters), 1)


def as_actor(model: Any, temperature: float, out_key: str) -> TensorDictModule:
    return TensorDictModule(Scorer(model, temperature), INPUTS, [out_key])


@torch.no_grad()
def roll_out(model: Any, tokenizer: Any, prompts: list[str], settings: Settings) -> TensorDict:
    """Complete left-padded prompts, each until it stops."""
    encoded = tokenizer(prompts, padding=True, return_tensors="pt").to(settings.device)
    sequence, attention = encoded["input_ids"], encoded["attention_mask"]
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
        texts = tokenizer.batch_decode(sequence[:, -len(log_probs) :])
        has_stop = [any(stop in text for stop in settings.stop) for text in texts]
        is_open &= (token != tokenizer.eos_token_id) & ~is_open.new_tensor(has_stop)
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
    model = AutoModelForCausalLM.from_pretrained(settings.model, dtype=settings.dtype)
    # No dropout, so that the sampler and the trainer are the same policy.
    return tokenizer, model.to(settings.device).eval()


def build_actor(model: Any, tokenizer: Any, settings: Settings) -> TensorDictModule:
    """It writes `log_prob`, and with a teacher `divergence`."""
    if settings.teacher is None:
        return as_actor(model, settings.temperature, "log_prob")
    if AutoTokenizer.from_pretrained(settings.teacher).get_vocab() != tokenizer.get_vocab():
        sys.exit(
            "Stopped: --teacher has another vocabulary than --model. Choose one of its family."
        )
    teacher = AutoModelForCausalLM.from_pretrained(settings.teacher, dtype=settings.dtype)
    distiller = Distiller(model, teacher.to(settings.device).eval(), settings.temperature)
    return TensorDictModule(distiller, INPUTS, ["log_prob", "divergence"])


def descend(out: TensorDict, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    optimizer.zero_grad()
    sum(value for name, value in out.items() if name.startswith("loss_")).backward()
    if not nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
        sys.exit("Stopped: the gradient is not finite.")
    optimizer.step()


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
    actor: nn.Module = build_actor(model, tokenizer, settings)
    if group is not None:
        actor = DistributedDataParallel(actor)
    loss = TokenPPOLoss(objective=settings.objective, kl_coeff=settings.kl_coeff, group=group)
    optimizer = torch.optim.Adam(model.parameters(), settings.lr, fused=True)
    # A cache and a whole pass round differently, which shows in half precision.
    most_error = 1.01 if model.dtype == torch.float32 else 1.1

    prompts = [prompt for prompt in PROMPTS[rank::ranks] for _ in range(settings.group_size)]
    prompt_ids = torch.arange(len(prompts), device=settings.device) // settings.group_size
    for step in range(settings.steps):
        batch = reference(roll_out(model, tokenizer, prompts, settings))
        texts = tokenizer.batch_decode(batch["tokens"], skip_special_tokens=True)
        rewards = torch.tensor([reward(text) for text in texts], device=settings.device)
        batch["advantage"] = group_advantages(rewards, prompt_ids)
        metrics = {"reward": masked_mean(rewards, None, group=group)}
        for update in range(settings.updates):
            scored = actor(batch.copy())
            if step == update == rank == 0:
                for finding in check_masks(scored, loss).findings:
                    print(f"check_masks: {finding}")
            out = loss(scored)
            if settings.teacher is not None:
                out["teacher_kl"] = aggregate(scored["divergence"], batch["mask"], group=group)
                out["loss_teacher"] = settings.teacher_coeff * out["teacher_kl"]
            if update == 0:  # the model is still the one that sampled
                metrics |= {name: out[name].detach() for name in LOGGED if name in out}
            if step == 0 and not metrics["mult_prob_error"] < most_error:
                sys.exit("Stopped: this model's log-probs differ between sampling and scoring.")
            descend(out, model, optimizer)
        metrics["clip_fraction"] = out["clip_fraction"]

        if rank == 0:
            numbers = "  ".join(f"{name} {value:.4f}" for name, value in metrics.items())
            print(f"step {step:2d}  {numbers}  {prompts[0] + texts[0]!r}", flush=True)
    if group is not None:
        dist.destroy_process_group()


if __name__ == "__main__":
    main(tyro.cli(Settings, description=__doc__))
