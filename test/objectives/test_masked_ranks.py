"""A user's masked loss on two processes, one of which may have nothing valid."""

import pytest
import torch
import torch.distributed as dist
from tensordict import TensorDict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torchrl.objectives import LossModule

import torchrl_safe as safe
from builders.continuous import build
from support import MASK, close, on_two_ranks, spoiled

pytestmark = pytest.mark.xdist_group("ranks")
SHARES = [(7, 1), (5, 0), (0, 0)]


@safe.masked
class Plain(LossModule):
    def __init__(self, net, reduce=torch.mean):
        super().__init__()
        self.net, self.reduce = net, reduce

    def forward(self, data):
        return {"loss": self.reduce(self.net(data["x"]).square())}


@safe.masked
class WithItsOwnGroup(LossModule):
    def __init__(self, net, group):
        super().__init__()
        self.net, self.group = net, group

    def forward(self, data):
        return {
            "loss": safe.masked_sum(self.net(data["x"]).square(), torch.ones(()), group=self.group)
        }


class WithDemonstrations(Plain):
    def forward(self, data):
        return {"loss": self.square_loss(data) + self.square_loss(self.demonstrations)}

    def square_loss(self, data):
        return self.net(data["x"]).square().mean()


class Augmenting(WithDemonstrations):
    def forward(self, data):
        return {"loss": self.square_loss(TensorDict(x=data["x"] + 1, batch_size=data.shape))}

    def square_loss(self, data):
        return self.net(data["x"] - 1).square().mean()


def by_function(net, group, case):
    def own_mean(data):
        each = net(data["x"]).square()[:, 0]
        mask = data[MASK] if "reading" in case else torch.ones_like(each)
        return {"loss": safe.masked_mean(each, mask, group=group)}

    def plain(data):
        return {"loss": net(data["x"]).square().mean()}

    if case == "function":
        return lambda data: safe.masked(plain)(data, group=group)
    return safe.masked(own_mean, reads_mask="reading" in case, fill=case.split()[-1])


CASES = ["class", "function", "reading zeros", "reading skip", "own mean skip", "own group"]
CASES += ["augmenting"]


def setting(share):
    torch.manual_seed(0)
    data = TensorDict(x=torch.randn(2, 8, 3), batch_size=(2, 8))
    return torch.nn.Linear(3, 1), spoiled(data, torch.arange(8) < torch.tensor(share)[:, None])


def run_rank(rank):
    found, group = {}, dist.group.WORLD
    for share in SHARES:
        for case in CASES:
            net, data = setting(share)
            model = DistributedDataParallel(net)
            kind = {"class": Plain, "own group": WithItsOwnGroup, "augmenting": Augmenting}.get(
                case
            )
            loss = kind(model, group=group) if kind else by_function(model, group, case)
            (out := loss(data[rank])["loss"]).backward()
            found[case, share] = out.detach(), net.weight.grad
        net, data = setting(share)
        Plain(fully_shard(net, mesh=init_device_mesh("cpu", (2,))))(data[rank])["loss"].backward()
        found["sharded", share] = net.weight.grad.full_tensor()
        net, data = setting(share)
        loss = WithDemonstrations(DistributedDataParallel(net), group=group)
        loss.demonstrations = setting((2, 6))[1][rank]
        (out := loss(data[rank])["loss"]).backward()
        found["second batch", share] = out.detach(), net.weight.grad
        norm = safe.MaskedRunningNorm(3, group=group)
        norm.update(data[rank]["x"], data[rank][MASK])
        found["statistics", share] = norm.count, norm.mean
    net, data = setting(SHARES[0])
    normalised = torch.nn.Sequential(torch.nn.BatchNorm1d(3), net)
    twice = WithDemonstrations(net)
    twice.reduction, twice.demonstrations = "sum", data[1]
    lagrange = build(safe, "CQLLoss", with_lagrange=True, reduction="sum")
    for name, loss in [
        ("the shape", Plain(net, lambda x: x.mean(0))),
        ("batch norm", Plain(normalised)),
        ("pooled twice", twice),
        ("with_lagrange", lagrange),
    ]:
        loss.group = group
        with pytest.raises(ValueError, match=f"cannot be exact under `group`.*{name}"):
            loss(data[0])
    return found


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_two_ranks("objectives.test_masked_ranks", tmp_path_factory.mktemp("ranks"))


def by_hand(net, rows, reduce):
    total = reduce(net(rows).square()) if len(rows) else 0 * net.weight.sum()
    return total, torch.autograd.grad(total, net.weight)[0]


@pytest.mark.parametrize("share", SHARES, ids=str)
@pytest.mark.parametrize("case", CASES)
def test_the_loss_and_the_gradient_are_those_of_one_process(case, share, ranks):
    net, data = setting(share)
    expected = by_hand(net, data["x"][data[MASK]], torch.sum if case == "own group" else torch.mean)
    for found in ranks:
        for pair in zip(found[case, share], expected, strict=True):
            close(*pair)


@pytest.mark.parametrize("share", SHARES, ids=str)
def test_under_fully_shard_both_ranks_return(share, ranks):
    net, data = setting(share)
    each = [by_hand(net, part["x"][part[MASK]], torch.mean)[1] for part in data]
    for found in ranks:
        close(found["sharded", share], sum(each) / 2)


@pytest.mark.parametrize("share", SHARES[:2], ids=str)
def test_a_second_batch_and_running_statistics_count_on_an_empty_rank(share, ranks):
    (net, data), other = setting(share), setting((2, 6))[1]
    terms = [by_hand(net, each["x"][each[MASK]], torch.mean) for each in (data, other)]
    for found in ranks:
        for ours, *parts in zip(found["second batch", share], *terms, strict=True):
            close(ours, sum(parts))
        count, mean = found["statistics", share]
        assert count == sum(share)
        close(mean, data["x"][data[MASK]].mean(0))
