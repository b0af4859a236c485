"""Every hot path as a function, its arguments and the tensors to differentiate by."""

from functools import partial

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch.distributions import kl_divergence
from torchrl.objectives import SoftUpdate

import torchrl_safe as safe
from builders.batches import action_mask, batch, team_q_batch
from builders.networks import masked_actor, mlp, reads
from builders.q_learning import build_dqn, build_qmix
from support import ACTIONS, IS_OLD, MASK, padded
from torchrl_safe import TokenPPOLoss, token_gae

LOSSES = ["DiscreteSACLoss", "PPOLoss", "ClipPPOLoss", "KLPENPPOLoss", "A2CLoss"]
LOSSES += ["DQNLoss", "QMixerLoss"] + ([] if IS_OLD else ["MAPPOLoss"])
ESTIMATORS = ["GAE", "TD1Estimator", "TDLambdaEstimator"]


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


def outputs_on_packed_tokens(loss, data):
    advantage, target = token_gae(
        data["reward"], data["value"], data["mask"], gamma=0.9, segment_ids=data["segment_ids"]
    )
    return [target, *loss(data.copy().set("advantage", advantage)).values()]


def build_packed_tokens(device):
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
    return outputs_on_packed_tokens, (loss, data), list(loss.parameters())
