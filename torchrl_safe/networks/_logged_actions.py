"""How likely an actor finds the actions of a log."""

from __future__ import annotations

from tensordict.utils import NestedKey
from torch import Tensor
from torchrl import modules

from ..distributions import MaskedCategorical
from ..functional._checks import assert_async
from ..functional._mask import as_bool
from ..masking._entries import path, require
from ..masking._inputs import Network, inputs, make_finite, samplers
from ..masking._reading import Reading
from ..masking._validity import Validity
from ._calling import Params, action_mask_keys, distribution
from ._policy import Policy

_ILLEGAL = (
    "`action` is outside the action space, or illegal under its own mask, at a step that counts. "
    "Check that the mask is of the step at which it was taken, or leave that step out with "
    "`loss_mask_key`."
)


def score(
    actor: Network, params: Params, batch: Reading, key: NestedKey
) -> tuple[Tensor, Validity]:
    """The log-probs of the actions at `key`, and the rows that count and have a legal action."""
    data, valid, now = batch.data, batch.valid, inputs(batch, actor)
    if (mask_key := _stored_mask_key(actor)) is not None:
        # A NaN in a row that trains nothing would still reach the gradient.
        mask = as_bool(require(now, mask_key, "action mask", "The actor reads it."))
        valid = valid.within_mask_at(mask.any(-1), now, mask_key)
        make_finite(now, valid, actor.in_keys)
    dist = distribution(actor, params, now, action_mask_keys(actor), (key, valid))
    policy, action = Policy(dist, key, valid, len(dist.batch_shape)), require(data, key, "action")
    head, *others = policy.heads.values()
    if others:
        raise ValueError(
            f"The actor has the heads {list(policy.heads)}, but this loss clones one action. Use "
            "one distribution for all its parts, such as MaskedMultiCategorical or MaskedSubset."
        )
    if isinstance(dist := head.dist, MaskedCategorical):
        action = _checked(action, dist, head.acting)
        head.check_in_range(action)
    return policy.log_prob(data.empty().set(key, action)), policy.acting


def _checked(action: Tensor, dist: MaskedCategorical, acting: Validity) -> Tensor:
    """`action` in the shape of a sample. The floor that an illegal one gets would train nothing."""
    shape = (*dist.batch_shape, *[dist.num_samples] * dist.support.event_dim)
    if action.shape not in (shape, (*shape, 1)):
        raise ValueError(
            f"`action` has shape {tuple(action.shape)}, but the actor's distribution gives "
            f"{shape}. Use a one-hot distribution for one-hot actions, and only for those."
        )
    action = action.reshape(shape)
    is_illegal = dist._look_up(dist._decode(action).unsqueeze(-1), dist._log_probs)[1]
    assert_async(~acting.clear(is_illegal), _ILLEGAL)
    return action


def _stored_mask_key(actor: Network) -> NestedKey | None:
    """The dense action mask that `actor` reads from its input, for its one categorical."""
    last = samplers(actor)[-1]
    kind, key = (
        last.distribution_class,
        dict(zip(last.dist_keys, last.in_keys, strict=True)).get("mask"),
    )
    is_categorical = isinstance(kind, type) and issubclass(kind, modules.MaskedCategorical)
    is_read = key is not None and path(key) in map(path, actor.in_keys)
    return key if is_categorical and is_read else None
