"""`masked` on a user's own classes and functions."""

import copy
import dataclasses
import inspect
import pickle
from collections import namedtuple

import pytest
import torch
from tensordict import TensorDict, tensorclass
from torch import nn
from torchrl.objectives import LossModule

import torchrl_safe as safe
from builders.continuous import transitions
from builders.networks import mlp
from support import FEATURES, MASK, NAN, assert_same, close, padded, results, stock
from torchrl_safe.testing import assert_no_leak

pytestmark = pytest.mark.usefixtures("device", "float64")

KEEP = [True, False, True, True, False, True, True, False]


class Plain(LossModule):
    """Has a statistic of the batch, BatchNorm, a bootstrap and a priority."""

    def __init__(self, beta=1.0, *, group="mine", **config):
        super().__init__()
        torch.manual_seed(1)
        self.net, self.beta, self.group, self.config = mlp(1), beta, group, config
        self.net.insert(1, nn.BatchNorm1d(8))

    def errors(self, tensordict):
        later = tensordict["next"]
        target = later["reward"] + ~later["terminated"] * self.net(later["observation"])
        return (self.net(tensordict["observation"]) - target).squeeze(-1)

    def forward(self, tensordict):
        error = self.errors(tensordict)
        tensordict["td_error"] = error.detach().abs()
        weight = (error.detach() / self.beta).softmax(0)
        return TensorDict(loss=(weight * error.square()).sum(), largest=error.max(), each=error)


@safe.masked
class Decorated(Plain):
    """A loss of my own."""


def nan_padded(data, keep):
    data = padded(data.clone(), keep)
    for key in ("observation", ("next", "observation"), ("next", "reward")):
        data[key][~data[MASK]] = NAN
    return data


def test_a_class_equals_itself_on_the_valid_rows():
    data, keep = transitions(), torch.tensor(KEEP)
    found, expected = (
        results(Decorated(0.5), nan_padded(data, KEEP)),
        results(Plain(0.5), data[keep]),
    )
    assert not found["each"][~keep].any()
    assert_same(found | {"each": found["each"][keep]}, expected)
    assert_same(results(Decorated(), data), results(Plain(), data), tol=0)
    assert_no_leak(Decorated(), padded(data, KEEP), MASK)


def test_written_entries_and_other_methods_go_back_to_their_rows():
    data, keep = nan_padded(transitions(), KEEP), torch.tensor(KEEP)
    expected = torch.zeros(8).masked_scatter(keep, Plain().errors(data[keep]))
    close(Decorated().errors(data), expected, 1e-12)
    Decorated()(data)
    close(data["td_error"], expected.abs(), 1e-12)
    assert data["observation"][~keep].isnan().all()


def test_the_class_keeps_its_name_arguments_and_pickles():
    loss = Decorated(2.0, group="agents", anything=3, loss_mask_key="valid")
    assert (loss.beta, loss.group, loss.config, loss.fill) == (2, "agents", {"anything": 3}, None)
    assert (Decorated.__name__, Decorated.__doc__) == ("Decorated", "A loss of my own.")
    names = ["beta", "group", "loss_mask_key", "fill", "agent_keys"]
    assert list(inspect.signature(Decorated).parameters) == names
    data = transitions().set("valid", torch.tensor(KEEP))
    for clone in (copy.deepcopy(loss), pickle.loads(pickle.dumps(loss))):
        close(clone(data)["loss"], Plain(2.0)(data[data["valid"]])["loss"], 1e-12)


@pytest.mark.parametrize("decorate", [safe.masked, lambda cls: cls])
def test_a_subclass_is_covered_too(decorate):
    @decorate
    class Penalised(Decorated):
        def forward(self, tensordict):
            return super().forward(tensordict).set("size", tensordict["observation"].mean())

    data = nan_padded(transitions(), KEEP)
    close(Penalised()(data)["size"], data["observation"][data[MASK]].mean(), 1e-12)


def test_with_nothing_valid_a_loss_that_would_be_nan_gives_zeros():
    weight = torch.ones(FEATURES, requires_grad=True)

    @safe.masked
    def loss(data):
        x = data["observation"] @ weight
        return {"loss": ((x - x.mean()) / x.std()).square().mean(), "steps": torch.tensor(len(x))}

    out = loss(nan_padded(transitions(), [False] * 8))
    out["loss"].backward()
    assert out["loss"] == 0 and out["steps"] == 0 and not weight.grad.any()


def test_an_empty_batch_leaves_running_statistics_alone():
    loss = Decorated()
    before = copy.deepcopy(loss.state_dict())
    loss(nan_padded(transitions(), [False] * 8))["loss"].backward()
    torch.testing.assert_close(loss.state_dict(), before)


def test_a_function_takes_the_options_at_either_place():
    Out = namedtuple("Out", ["mean", "rows"])

    def centred(scale, data, weights, *, shift=0):
        x = scale * data["observation"][:, 0] * weights[0] + shift
        return Out(x.mean(), x - x.mean())

    data, keep = transitions().set("ok", torch.tensor(KEEP)), torch.tensor(KEEP)
    weights = torch.rand(8)  # as many as there are rows, by chance
    expected = centred(2, data[keep], weights, shift=1)
    for found in (
        safe.masked(centred, loss_mask_key="ok")(2, data, weights, shift=1),
        safe.masked(loss_mask_key="ok")(centred)(2, data=data, weights=weights, shift=1),
        safe.masked(centred)(2, data, weights, shift=1, loss_mask_key="ok"),
    ):
        close(found.mean, expected.mean, 0)
        close(found.rows, torch.zeros(8).masked_scatter(keep, expected.rows), 0)


def test_neighbours_share_no_return_and_no_state():
    gru = stock.GRUModule(FEATURES, 3, in_key="observation", out_key="features")
    estimator = stock.TDLambdaEstimator(gamma=0.9, lmbda=0.8, value_network=None, vectorized=False)

    def terms(data):
        with stock.set_recurrent_mode(True):
            features = gru(data.copy())["features"]
        return features, estimator.value_estimate(data, next_value=data["next", "reward"])

    data = transitions((2, 6)).set("is_init", torch.zeros(2, 6, 1, dtype=torch.bool))
    data["next", "done"][:] = data["next", "terminated"][:] = False
    keep = torch.tensor([[1, 1, 0, 1, 1, 1], [1, 1, 1, 1, 0, 0]]).bool()
    found = safe.masked(terms, fill="skip")(nan_padded(data, keep))
    for stretch in ((0, slice(0, 2)), (0, slice(3, 6)), (1, slice(0, 4))):
        for ours, expected in zip(found, terms(data[stretch]), strict=True):
            close(ours[stretch], expected)

    time_first = nan_padded(data, keep).refine_names(None, "time").transpose(0, 1)
    close(safe.masked(terms, fill="skip")(time_first)[1], found[1].transpose(0, 1), 0)


class Causal(LossModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.layer = nn.Linear(FEATURES, 1)

    def forward(self, tensordict):
        each = self.layer(tensordict["observation"].cumsum(-2)).squeeze(-1).square()
        return TensorDict(loss=safe.masked_mean(each, tensordict.get(MASK, None)))


@pytest.mark.parametrize("fill", ["zeros", "copy"])
def test_a_loss_that_reads_the_mask_keeps_the_batchs_shape(fill):
    data, keep = transitions((3, 4)), (torch.arange(4) < 2).expand(3, 4)
    loss = safe.masked(Causal, reads_mask=True)(fill=fill, loss_mask_key="ok")
    spoiled = nan_padded(data, keep).rename_key_(MASK, "ok")
    assert_same(results(loss, spoiled), results(Causal(), data[:, :2]))
    with pytest.raises(ValueError, match="reads_mask=True"):
        safe.masked(Causal)(fill=fill)(padded(data, keep))


def test_it_asks_before_it_flattens_unless_batch_norm_needs_that():
    data = padded(transitions((3, 4)), torch.arange(4) < 3 * torch.ones(3, 1))
    with pytest.raises(ValueError, match='Pass fill="skip"'):
        Decorated().eval()(data)
    assert_same(results(Decorated(), data), results(Decorated(fill="skip"), data), tol=0)


def test_a_mask_for_each_agent_needs_a_loss_that_reads_it():
    alive = torch.rand(4, 3) < 0.6
    agents = TensorDict(
        x=torch.randn(4, 3).masked_fill(~alive, NAN), alive=alive, batch_size=(4, 3)
    )
    data, options = TensorDict(agents=agents, batch_size=4), {"loss_mask_key": ("agents", "alive")}

    def mean(data):
        return safe.masked_mean(data["agents", "x"].exp(), data[MASK]), data["agents", "x"].sum()

    found = safe.masked(mean, reads_mask=True, **options)(data)
    close(
        torch.stack(found), torch.stack([agents["x"][alive].exp().mean(), agents["x"][alive].sum()])
    )
    with pytest.raises(ValueError, match="would count masked agents"):
        safe.masked(mean, **options)(data)


def test_a_terminal_state_loses_its_nan_and_a_terminal_reward_does_not():
    read = safe.masked(lambda data: data["next"].select("observation", "reward", "steps").to_dict())
    data = transitions().update({"reward": torch.zeros(8, 1), "steps": torch.zeros(8).long()})
    data["next"].update({"terminated": torch.arange(8)[:, None] < 2, "steps": torch.full((8,), 9)})
    data["next", "observation"][1:3, 0] = data["next", "reward"][0] = NAN
    data["next", "steps"][0] = 100
    found = read(data)
    assert found["observation"].isnan().nonzero().tolist() == [[2, 0]]
    assert found["reward"][0].isnan() and found["steps"][0] == 100


class Clashing(Plain):
    def _validity(self): ...


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: safe.masked(Plain()), r"masked\(LossClass\)"),
        (lambda: safe.masked(nn.Linear), "subclass of LossModule"),
        (lambda: safe.masked(Plain, fill="skip"), r"to Plain\(...\)"),
        (lambda: safe.masked(safe.ClipPPOLoss), "masks for itself"),
        (lambda: safe.masked(Clashing), r"\['_validity'\]"),
        (lambda: safe.masked(len)([1]), "needs a tensordict"),
        (lambda: Decorated(fill="ones"), "`fill` must be one of"),
        (lambda: Decorated()(padded(TensorDict(transitions().to_dict()), KEEP)), "batch_size"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_loss_made_of_other_losses_with_a_recurrent_network_deep_inside():
    class Inner(LossModule):
        def __init__(self):
            super().__init__()
            gru = stock.GRUModule(FEATURES, 3, in_key="observation", out_key="features")
            self.parts = nn.ModuleList([gru])

        def forward(self, tensordict):
            return self.parts[0](tensordict.copy()).select("features")

    @safe.masked
    class Outer(LossModule):
        def __init__(self):
            super().__init__()
            self.inner = Inner()

        def forward(self, tensordict):
            return self.inner(tensordict)

    loss, data = Outer(), transitions().set("is_init", torch.zeros(8, 1, dtype=torch.bool))
    close(loss(nan_padded(data, KEEP))["features"][2:4], loss.inner(data[2:4])["features"])


def test_the_flags_that_a_loss_gets_at_a_seam():
    read = safe.masked(lambda data: data["next"].exclude("observation", "reward").to_dict())
    data = transitions().exclude(("next", "terminated"))
    ends = (torch.arange(8)[:, None] == 3).to(torch.uint8)
    data["next"].update({"done": ends, "truncated": 0 * ends})
    found = {
        key: x.flatten().nonzero().flatten().tolist() for key, x in read(padded(data, KEEP)).items()
    }
    assert found == {"done": [0, 3], "terminated": [3], "truncated": [0]}
    assert read(data)["done"].dtype == torch.bool


def test_another_batch_is_left_alone_and_an_ensemble_may_come_first():
    data, keep, log = transitions(), torch.tensor(KEEP), {}

    @safe.masked
    def terms(expert, data, log):
        log["rows"] = len(expert), len(data)
        return torch.stack([data["action"]] * 2)

    close(terms(data, padded(data, KEEP), log), (data["action"] * keep[:, None]).expand(2, 8, 2), 0)
    assert log == {"rows": (8, 5)}
    with pytest.raises(ValueError, match="found 2 that have a mask"):
        terms(padded(data, KEEP), padded(data, KEEP), log)


class Scaled(LossModule):
    def set_loss_weight(self, weight):
        self.weight = weight

    def forward(self, batch):
        return Result(batch.get("x").mean(), batch.get("x"))


@dataclasses.dataclass
class Result:
    mean: torch.Tensor
    rows: torch.Tensor


@tensorclass
class Rows:
    x: torch.Tensor
    valid: torch.Tensor


def rows(kind=TensorDict):
    return kind(
        x=torch.tensor([1, NAN, 3]), valid=torch.tensor([True, False, True]), batch_size=[3]
    )


@pytest.mark.parametrize("kind", [TensorDict, Rows])
def test_a_dataclass_as_the_result_and_a_tensorclass_as_the_batch(kind):
    loss = safe.masked(Scaled)(loss_mask_key="valid")
    out = loss(rows(kind))
    assert out.mean == 2 and out.rows.tolist() == [1, 0, 3]
    loss.set_loss_weight(0.5)
    with pytest.raises(TypeError, match="got a dict that holds a mask"):
        loss(rows().to_dict())


def test_what_the_class_sets_itself_stays():
    class InItsConstructor(Scaled):
        def __init__(self):
            super().__init__()
            self.loss_mask_key, self.group = "valid", nn.Identity()

    class OnTheClass(Scaled):
        loss_mask_key, group = "valid", "agents"

    for cls, group in ((InItsConstructor, nn.Identity), (OnTheClass, str)):
        loss = safe.masked(cls)()
        assert loss(rows()).mean == 2 and isinstance(loss.group, group)
        assert safe.masked(cls)(loss_mask_key="auto")(rows()).mean.isnan()


def test_a_single_step():
    loss = safe.masked(Scaled)(loss_mask_key="valid")
    assert [loss(step).mean for step in rows()] == [1, 0, 3]


def test_a_terms_entry_outside_the_group_is_one_agents():
    alive = torch.tensor([[True, False]])
    data = TensorDict(agents=TensorDict(alive=alive, batch_size=(1, 2)), batch_size=1)
    data["advantage"] = data["state"] = torch.tensor([[1, 5.0]])
    total = safe.masked(lambda x: (x["advantage"].sum(), x["state"].sum()), reads_mask=True)
    assert total(data, loss_mask_key=("agents", "alive")) == (1, 6)


def test_a_group_stands_for_the_same_group_under_next():
    agents = TensorDict(x=torch.tensor([[1, 5.0]]), batch_size=(1, 2))
    data = TensorDict(agents=agents.copy(), next={"agents": agents}, batch_size=1)
    data["agents", "alive"] = torch.tensor([[True, False]])
    total = safe.masked(lambda x: x["next", "agents", "x"].sum(), reads_mask=True)
    assert total(data, loss_mask_key=("agents", "alive")) == 1


def test_a_row_that_starts_where_the_last_one_stopped_is_still_another_row():
    data = transitions((2, 4)).set(("next", "done"), torch.zeros(2, 4, 1, dtype=torch.bool))
    read = safe.masked(lambda data: data["next", "done"].squeeze(-1), fill="skip")
    assert read(padded(data, [[1, 1, 0, 0], [0, 0, 1, 1]])).nonzero().tolist() == [[0, 1]]
