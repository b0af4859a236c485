"""What TorchRL's recurrent modules need: to be told where each sequence starts, and no `vmap`."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.modules import GRUModule, LSTMModule

from ._alignment import fit, pad_right, previous
from ._entries import Leaf, leaves

STEPS = "steps_to_next_obs"


def are_recurrent(networks: Iterable[nn.Module | None]) -> bool:
    """Whether any has a recurrent layer, in whichever mode."""
    return any(
        isinstance(module, nn.RNNBase) or hasattr(module, "recurrent_mode")
        for module in _modules(networks)
    )


def run_along_time(networks: Iterable[nn.Module | None]) -> bool:
    """Only TorchRL's sequence modules say so. To another network, rows may be unrelated steps."""
    return any(getattr(module, "recurrent_mode", False) for module in _modules(networks))


def is_slow_when_flat(module: nn.Module) -> bool:
    """Whether it runs TorchRL's recurrent code, which pads a flat batch or steps through it."""
    return isinstance(module, GRUModule | LSTMModule) and (
        not _is_ours(module) or module.recurrent_backend in ("scan", "triton")
    )


def restart(data: TensorDictBase, starts: Tensor) -> None:
    """Have a recurrent module take up the stored state at `starts`."""
    if (is_init := data.get("is_init", None)) is not None:
        data.set("is_init", is_init | pad_right(fit(starts, is_init.shape), is_init.ndim))


def restart_agents(
    data: TensorDictBase,
    keep: Tensor,
    networks: Iterable[nn.Module | None],
    is_per_agent: Callable[[Leaf, Tensor], bool],
) -> None:
    """Give `"is_init"` an entry for each agent, so that no state runs across a death."""
    modules: list[Any] = [m for m in _modules(networks) if getattr(m, "recurrent_mode", False)]

    def is_another_teams(module: Any) -> bool:
        """Whether its input or its states have several rows in a step, none of them an agent's."""
        found = [(x, 1) for x in leaves(data, module.in_keys[:1])]
        found += [(x, 2) for x in leaves(data, module._state_keys)]
        teams = [x for x, own_dims in found if x.tensor.ndim > data.batch_dims + own_dims]
        return bool(teams) and not any(is_per_agent(x, keep) for x in teams)

    if not any(map(_is_ours, modules)):
        return
    if not all(map(_is_ours, modules)) or any(map(is_another_teams, modules)):
        warnings.warn(
            "An agent that comes back keeps its state, since a recurrent module needs one "
            "'is_init' for the team. Import each from torchrl_safe, keep its state in the agents' "
            "group, and run any other team's before the loss.",
            stacklevel=2,
        )
        return
    returns = (keep & ~previous(keep, data.batch_dims - 1)).unsqueeze(-1)
    data.set("is_init", pad_right(data.get("is_init"), returns.ndim) | returns)


def restart_next(later: TensorDictBase, now: TensorDictBase) -> None:
    """Start the sequences of next states where those of the current ones start.

    N-step transitions skip or repeat next states wherever their number of steps changes.
    """
    if (is_init := now.get("is_init", None)) is not None:
        restart(later, is_init)
    if (steps := now.get(STEPS, None)) is not None:
        restart(later, steps != previous(steps, now.batch_dims - 1))


def stored_next(data: TensorDictBase, network: nn.Module) -> TensorDictBase | dict[str, Any]:
    """What to put back into `data` once `network` has run on it.

    Along time, a recurrent module blanks the next states of all steps but a sequence's last. The
    pass over the next states needs that of the first.
    """
    is_at_risk = all(data.get(key, None) is not None for key in ("next", "is_init"))
    return data.select("next").copy() if is_at_risk and run_along_time([network]) else {}


def under_vmap(networks: Iterable[nn.Module | None], call: Callable[..., Any], *args: Any) -> Any:
    """`call(*args)`, which may run `networks` under `vmap`."""
    try:
        return call(*args)
    except RuntimeError as error:
        # On a GPU it fails earlier, as PyTorch flattens the weights for cuDNN.
        is_vmaps = re.match("vmap|Batching rule|Cannot access data pointer", str(error))
        if not are_recurrent(networks) or not is_vmaps:
            raise
        raise RuntimeError(
            "`vmap` cannot run this recurrent network. Pass deactivate_vmap=True to the loss or "
            f"the estimator that calls it, or to make_value_estimator. It said: {error}"
        ) from error


def _modules(networks: Iterable[nn.Module | None]) -> Iterator[nn.Module]:
    return (module for network in networks if network is not None for module in network.modules())


def _is_ours(module: nn.Module) -> bool:
    return hasattr(module, "_state_keys")
