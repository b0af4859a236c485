"""What a loss or an estimator reads. Its settings tell, so nothing is run."""

from typing import Any, NamedTuple

from tensordict import TensorDictBase
from tensordict.nn import ProbabilisticTensorDictModule
from torch import nn
from torchrl.modules import QValueModule
from torchrl.objectives.value import TD0Estimator, ValueEstimatorBase

from ...masking._entries import Key, listed, path
from ...masking._options import BatchModule, _estimator_of, _sums_over_time
from ...masking._reading import Reading, mask_keys
from .._reach import networks_in


class Choice(NamedTuple):
    """The action that is chosen under a mask, and the sizes of its heads if it has several."""

    action: Key
    nvec: Any = ()
    uses: Any = None
    is_subset: bool = False


class Readers:
    def __init__(self, loss: Any, batch: TensorDictBase) -> None:
        self.loss, self.name = loss, getattr(loss, "__name__", type(loss).__name__)
        self.is_ours = isinstance(loss, BatchModule)  # a user's own may read what it likes
        self.is_known = self.is_ours or type(loss).__module__.startswith("torchrl.")
        keys = getattr(getattr(loss, "tensor_keys", None), "__dict__", {})
        self.keys = {name: path(*listed(key)[:1]) for name, key in keys.items() if key}
        self.validity = [self.keys[name] for name in ("mask", "valid") if name in self.keys]
        if self.is_ours:
            self.validity += BatchModule._mask_keys(loss, batch)
        elif self.is_known and (given := getattr(loss, "loss_mask_key", None)):
            self.validity += mask_keys(batch, given, None) if given == "auto" else [path(given)]
        self.actions: list[Key] = []
        self.switches: list[Key] = []  # the masks of each MaskedDistribution
        self.choices: dict[Key, Choice] = {}
        networks = networks_in([loss] if isinstance(loss, nn.Module) else [])
        for network in networks:
            self._note_choice(network)
        self.is_greedy = any(isinstance(network, QValueModule) for network in networks)
        self.written = {path(key) for network in networks for key in network.out_keys}
        self.inputs = {path(key) for network in networks for key in network.in_keys} - self.written
        # PPO does not bootstrap if another estimator has written the advantage.
        is_given = "advantage" in self.keys and self.keys["advantage"] in batch.keys(True)
        has_estimator = bool(getattr(loss, "default_value_estimator", None)) and not is_given
        self.bootstraps = has_estimator or isinstance(loss, ValueEstimatorBase)
        # A return or a recurrent state may run from one row into the following one.
        sums = _sums_over_time(how := _estimator_of(loss)) and not isinstance(how, TD0Estimator)
        self.follows_time = ("is_init",) in self.inputs or (self.bootstraps and sums)

    def of(self, key: Key) -> str | None:
        """What reads the entry."""
        if key in (*self.choices, *self.validity, *self.keys.values()):
            return "the policy" if key in self.choices else self.name
        is_wrappers = key[0] == "masks" and self.is_known  # where a language model keeps its own
        return "a network" if is_wrappers or key in self.written or self.is_input(key) else None

    def is_input(self, key: Key) -> bool:
        return any(key[: len(read)] == read for read in self.inputs)

    def read(self, batch: TensorDictBase) -> Reading:
        if self.is_ours:  # a subclass's own method may note that it has met a mask
            return BatchModule._reading(self.loss, batch)
        return Reading.of(batch, self.validity, getattr(self.loss, "tensor_keys", None))

    def _note_choice(self, network: Any) -> None:
        if isinstance(network, QValueModule):
            self.actions.append(action := path(network.out_keys[0]))
            if network.action_mask_key is not None:
                self.choices[path(network.action_mask_key)] = Choice(action, network.var_nums or ())
        elif isinstance(network, ProbabilisticTensorDictModule):
            self.actions.append(action := path(network.dist_sample_keys[0]))
            kind, options = network.distribution_class, network.distribution_kwargs
            options = getattr(kind, "keywords", {}) | options  # of a functools.partial
            mask = dict(zip(network.dist_keys, network.in_keys, strict=True)).get("mask")
            if mask is not None and "MaskedDistribution" in repr(kind):
                self.switches.append(path(mask))
            elif mask is not None:
                heads = options.get("nvec", ()), options.get("uses"), "k" in options
                self.choices[path(mask)] = Choice(action, *heads)
