"""Two real processes under DistributedDataParallel give what one gives on the whole batch."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from tensordict import TensorDict
from torch.nn.parallel import DistributedDataParallel
from torchrl.modules.distributions import LLMMaskedCategorical

import torchrl_safe as safe
from builders import continuous
from builders.batches import batch
from builders.networks import masked_actor, mlp, reads
from support import ACTIONS, FEATURES, IS_OLD, MASK, NAN, on_two_ranks, padded, since, stock

# The ranks add in another order, and in float32 a loss whose terms cancel would show it.
pytestmark = pytest.mark.usefixtures("float64")

ROWS, STEPS = 5, 4
SHARES = {"90-10": (18, 2), "100-0": (13, 0), "0-0": (0, 0)}


class Step(torch.nn.Module):
    """One case's parameters, with a forward pass that returns its loss and its metrics."""

    def __init__(self, case, group):
        super().__init__()
        torch.manual_seed(0)
        self.case, self.group = case, group
        self.kind, _, self.option = case.removesuffix(", skipping").partition(" ")
        if self.kind in ("ClipPPOLoss", "KLPENPPOLoss", "MAPPOLoss"):
            critic = reads(mlp(1), "observation", "state_value")
            extra = {"value_norm": stock.RunningValueNorm()} if self.kind == "MAPPOLoss" else {}
            options = {
                "normalize_advantage": True,
                "normalize_advantage_exclude_dims": (),
                "reduction": self.option or "mean",
                "clip_value": 0.2 if self.option else None,
                "group": group,
            }
            self.loss = getattr(safe, self.kind)(masked_actor(safe), critic, **options, **extra)
            self.loss.make_value_estimator(average_gae=self.kind == "ClipPPOLoss")
        elif self.kind == "DiscreteSACLoss":
            critic = reads(mlp(ACTIONS), "observation", "action_value")
            options = {"action_space": "categorical", "num_actions": ACTIONS, "delay_qvalue": False}
            self.loss = safe.DiscreteSACLoss(masked_actor(safe), critic, group=group, **options)
        else:
            self.net = mlp(ACTIONS)
        if self.kind == "MaskedRunningNorm":
            self.norm = safe.MaskedRunningNorm(FEATURES, group=group)
        if case.endswith(", skipping"):
            self.loss.fill = "skip"

    def forward(self, data, normalizer=None):
        if hasattr(self, "loss"):
            return self.loss(data.exclude("advantage")).exclude("kl").to_dict()
        mask, logits = data[MASK], self.net(data["observation"].nan_to_num())
        x = logits[..., 0].masked_fill(~mask, NAN)
        if self.kind == "TokenPPOLoss":
            objective, mode = self.option.split()
            options = {"aggregation": mode, "entropy_coeff": 0.1, "group": self.group}
            loss = safe.TokenPPOLoss(
                objective=objective, normalize_advantage=normalizer is None, **options
            )
            loss.set_keys(mask=MASK, tokens="action", old_log_prob="action_log_prob")
            return loss(data.copy().set("logits", logits), normalizer=normalizer).to_dict()
        if self.kind == "packed":
            return self.packed(data.copy().set("logits", logits))
        if self.kind in ("GRPOLoss", "SFTLoss"):
            return self.drop_in(data, logits)
        if self.kind == "MaskedRunningNorm":
            self.norm(2 * data["observation"] + 1, mask)
            x = self.net(self.norm(data["observation"], mask))[..., 0]
            return {"loss_": safe.masked_mean(x, mask, group=self.group)}
        if self.kind == "aggregate":
            return {"loss_": safe.aggregate(x, mask, self.option, group=self.group)}
        if self.kind == "columns":  # far from 0, under weights that depend on the parameters
            weight = mask * logits[..., 1].sigmoid()
            var = safe.masked_var(x + 100, weight, 0, correction=0, group=self.group)
            return {"loss_": var.sum(), "var": var}
        result = getattr(safe, self.kind)(x, mask, group=self.group)
        if self.kind == "masked_normalize":
            result = safe.masked_mean(result * data["advantage"][..., 0], mask, group=self.group)
        return {"loss_": result}

    def drop_in(self, data, logits):
        """Each row is a completion, and the actor hands back what is computed already."""
        mask, old = data[MASK], data["action_log_prob"]
        entries = {("tokens", "full"): data["action"], "advantage": data["advantage"]}
        entries |= {("log_probs", "full"): old, ("next", "ref_log_probs", "full"): 1.2 * old}
        entries |= {("masks", f"all_{name}_mask"): mask for name in ("assistant", "attention")}
        entries["history", "full"] = logits.log_softmax(-1)[..., 0]
        actor = reads(torch.nn.Identity(), ("history", "full"), ("log_probs", "full"))
        actor.get_dist = lambda *_, **__: LLMMaskedCategorical(logits, mask)
        options = {"aggregation": self.option} if self.option else {"tokenizer": object()}
        loss = getattr(safe, self.kind)(actor, kl_to_ref_coeff=0.3, group=self.group, **options)
        out = loss(TensorDict(entries, data.shape[:1]))
        return {name: x.sum() for name, x in out.items() if isinstance(x, torch.Tensor)}

    def packed(self, data):
        """A rank packs its rows into one. The single process keeps them as they are."""
        objective, mode, level = self.option.split()
        advantage = data["observation"][..., 0].nan_to_num().sum(-1)
        data = data.select("logits", "action", "action_log_prob", MASK)
        data["sampler_log_prob"] = 1.3 * data["action_log_prob"] + 0.2
        data["sampler_mask"] = data["action"] != 1
        if self.group is not None:
            data["segment_ids"] = torch.arange(ROWS)[:, None].expand(ROWS, STEPS)
            data = data.reshape(1, -1)
            advantage = advantage[data["segment_ids"]]
        data.batch_size = data.shape[:1]
        options = {"sampler_correction": "mask", "sampler_bounds": (0, 1.4), "sampler_level": level}
        options |= {"objective": objective, "aggregation": mode, "group": self.group}
        loss = safe.TokenPPOLoss(normalize_advantage="sequence", **options)
        loss.set_keys(mask=MASK, tokens="action", old_log_prob="action_log_prob")
        out = loss(data.set("advantage", advantage)).to_dict()
        ids = data.get("segment_ids", None)
        x = data["logits"][..., 0]
        return out | {
            "loss_": safe.aggregate(x, data[MASK], mode, segment_ids=ids, group=self.group)
        }


MODES = ("token_mean", "sequence_mean", "sequence_sum")
CASES = [
    "masked_sum",
    "masked_mean",
    "masked_var",
    "masked_normalize",
    "columns",
    "MaskedRunningNorm",
    "ClipPPOLoss sum",
]
CASES += [f"aggregate {mode}" for mode in MODES]
CASES += [
    f"TokenPPOLoss {objective} {mode}" for objective in ("ppo", "gspo", "cispo") for mode in MODES
]
CASES += ["packed ppo token_mean token", "packed gspo sequence_mean sequence"]
CASES += ["packed cispo sequence_sum sequence"]
CASES += ["ClipPPOLoss, skipping", "DiscreteSACLoss, skipping"]
CASES += ["GRPOLoss token_mean", "GRPOLoss prompt_mean", "SFTLoss"]
CASES += ["ClipPPOLoss", "KLPENPPOLoss", "DiscreteSACLoss", "accumulation"] + (
    [] if IS_OLD else ["MAPPOLoss"]
)


def run(case, share, rank=None):
    """Outputs and gradients: of one rank, or without `rank` of the whole batch in one process."""
    torch.manual_seed(1)
    keep = torch.cat([torch.randperm(ROWS * STEPS) < count for count in SHARES[share]])
    data = padded(batch(masked_actor(safe), (2 * ROWS, STEPS)), keep.view(-1, STEPS))
    data["observation"][~data[MASK]] = NAN
    accumulates = case == "accumulation"
    step = Step(
        "TokenPPOLoss ppo token_mean" if accumulates else case,
        None if rank is None else dist.group.WORLD,
    )
    model, parts = step, [data]
    if rank is not None:
        model, data = DistributedDataParallel(step), data[rank * ROWS : (rank + 1) * ROWS]
        parts = data.split(2) if accumulates else [data]
    for part in parts:
        out = model(part, keep.sum() if accumulates else None)
        sum(x for name, x in out.items() if name.startswith("loss_")).backward()
    grads = {f"grad {name}": p.grad for name, p in step.named_parameters() if p.grad is not None}
    buffers = dict(step.named_buffers())
    return TensorDict(grads | buffers | ({} if accumulates else out)).detach().to_dict()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_two_ranks("test_distributed", tmp_path_factory.mktemp("ranks"))


def run_rank(rank):
    torch.set_default_dtype(torch.float64)
    return {(case, share): run(case, share, rank) for case in CASES for share in SHARES}


@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize("share", SHARES)
@pytest.mark.parametrize("case", CASES)
def test_two_ranks_equal_one_process(ranks, case, share):
    expected = run(case, share)
    assert share == "0-0" or any(x.any() for name, x in expected.items() if name.startswith("grad"))
    for found in ranks:
        torch.testing.assert_close(found[case, share], expected, rtol=1e-12, atol=1e-12)


@pytest.fixture
def alone(tmp_path):
    """A process group of one rank."""
    dist.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_a_deep_copy_shares_the_group(alone):
    original = Step("ClipPPOLoss", alone).loss
    twin = copy.deepcopy(original)
    assert twin.group is twin.value_estimator.group is alone
    twin.group = None
    assert original.group is alone


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_step_of_ppo_takes_eight_all_reduces(alone, reduction):
    """The losses are run back one by one, as for an optimiser each."""
    loss = Step(f"ClipPPOLoss {reduction}", alone).loss
    data = padded(batch(masked_actor(safe), (ROWS, STEPS)), torch.rand(ROWS, STEPS) < 0.7)
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        out = loss(data)
        (out["loss_objective"] + out["loss_entropy"]).backward()
        out["loss_critic"].backward()
    assert 0 < all_reduce.call_count <= 8


@pytest.mark.parametrize("norm", [torch.nn.BatchNorm1d, stock.BatchRenorm1d])
@pytest.mark.parametrize("name", ["DDPGLoss", pytest.param("BCLoss", marks=since(13))])
def test_a_drop_in_refuses_a_network_that_normalises_by_one_ranks_batch(alone, name, norm):
    actor = reads(mlp(continuous.SIZE).insert(1, norm(8)), "observation", "action")
    critics = [continuous.q_critic()] * (name == "DDPGLoss")
    loss = getattr(safe, name)(stock.SafeSequential(actor), *critics, group=alone)
    with pytest.raises(ValueError, match=r"cannot be exact under `group`.*batch normalisation"):
        loss(continuous.transitions())
