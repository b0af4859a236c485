"""Every covered loss and estimator (a row of rows.py) against every property (a column here)."""

import copy
import inspect
import itertools
import pickle

import pytest
import torch
import torch.distributed as dist
from tensordict import lazy_stack
from torch.nn.parallel import DistributedDataParallel

import torchrl_safe as safe
from conformance.rows import ROWS, is_covered, with_one_encoder
from support import (
    INF,
    MASK,
    NAN,
    VERSION,
    SameNoise,
    assert_ignores_poison,
    assert_same,
    at,
    close,
    cut,
    on_two_ranks,
    padded,
    spoiled,
    stock,
    trained,
)

SIZE = 10
SHARES = {"7 and 1": (7, 1), "5 and 0": (5, 0)}
COLUMNS = {}
STATE = ("_cache", "_has_met_a_mask")


def column(check):
    COLUMNS[check.__name__] = check
    return check


def gaps():
    return torch.tensor([1, 1, 0, 1, 0, 0, 1, 1, 1, 0]).bool()


def built(row, library=safe, fill=None, **options):
    torch.manual_seed(1)
    module = row.build(safe if row.no_stock else library, **options)
    if fill is not None:
        module.fill = fill
    return module


def outputs(module, data):
    torch.manual_seed(2)
    with SameNoise():
        out = module(data)
    if isinstance(module, stock.ValueEstimatorBase):
        return {key: out[key] for key in ("advantage", "value_target")}
    return {key: x for key, x in out.items() if isinstance(x, torch.Tensor)}


def total(out):
    return sum(x.sum() for key, x in out.items() if key.startswith("loss"))


def step(module, data, keep=None):
    """The outputs, the priorities and the gradients; under `keep`, at the rows that count."""
    data = data.copy()
    found = outputs(module, data)
    named = {key: x for key, x in module.named_parameters() if x.requires_grad}
    if isinstance(module, stock.LossModule):
        grads = torch.autograd.grad(total(found), list(named.values()), materialize_grads=True)
        found |= {f"grad {key}": x for key, x in zip(named, grads, strict=True)}
        found |= {"priority": data["td_error"]} if "td_error" in data else {}
    return found if keep is None else at(keep, found)


def counted(row, data, keep):
    return (cut(data, keep) if row.has_returns else data[keep]).clone()


def assert_equals_stock(row, data, keep, make=built):
    expected = step(make(row, stock), counted(row, data, keep))
    for fill in row.fills:
        found = step(make(row, fill=fill), spoiled(data, keep), keep)
        assert_same(found, expected, tol=tolerance())


def assert_gives_zeros(module, data):
    found = step(module, spoiled(data, torch.zeros(SIZE, dtype=torch.bool)))
    assert found and not [key for key, x in found.items() if x.any() and key != "alpha"]


def tolerance():
    return 1e-9 if torch.get_default_dtype() == torch.float64 else 1e-5


@column
def stock_on_the_valid_rows(row, data):
    assert_equals_stock(row, data, gaps())


@column
def all_true(row, data):
    assert_equals_stock(row, data, gaps() | True)
    assert_same(step(built(row), data), step(built(row, stock), data.clone()), tol=tolerance())


@column
def one_valid_row(row, data):
    keep = torch.arange(SIZE) == 3
    for fill in row.fills:
        found, usual = (step(built(row, fill=fill), spoiled(data, x)) for x in (keep, gaps()))
        assert {k: x.shape for k, x in found.items()} == {k: x.shape for k, x in usual.items()}
        # Twice the row has the same means, and spares TorchRL a dimension of size 1.
        twice = step(built(row, stock), counted(row, data, keep)[[0, 0]].clone())
        twice = trained(twice) or {key: x[:1] for key, x in twice.items()}
        found = trained(found) or at(keep, found)
        if not getattr(built(row), "normalize_advantage", False):  # TorchRL's is then 0 / 0
            assert_same(found, twice, tol=tolerance())
        assert all(x.isfinite().all() for x in found.values())


@column
def no_valid_row(row, data):
    for fill in row.fills:
        assert_gives_zeros(built(row, fill=fill), data)


@column
def poison(row, data):
    for fill in row.fills:
        assert_ignores_poison(built(row, fill=fill), data, gaps(), step)


@column
def more_padding(row, data):
    """A metric for each row is 0 in the padding, so its mean is over the rows that count."""
    is_token = "skip" not in row.fills
    data = row.data((20,) if is_token else (3, 20))
    keep = torch.arange(20) < (4 if is_token else torch.tensor([[4], [2], [3]]))
    for fill in row.fills:
        means = []
        for length in (4, 9, 20):
            part = keep[..., :length]
            found = step(built(row, fill=fill), spoiled(data[..., :length], part), part)
            means.append({key: x.mean() for key, x in found.items()})
        assert_same(means[1], means[0], tol=tolerance())
        assert_same(means[2], means[0], tol=tolerance())


@column
def steps_to_next_obs(row, data):
    """Two steps at a discount of 0.9 are one at 0.81."""
    for fill in row.fills:
        module, squared = built(row, fill=fill), built(row, fill=fill)
        holder = getattr(squared, "_value_estimator", None) or squared
        holder.gamma = holder.gamma**2
        twos = data.copy().set("steps_to_next_obs", torch.full((SIZE,), 2))
        expected = step(squared, spoiled(data, gaps()))
        assert_same(step(module, spoiled(twos, gaps())), expected, tol=1e-6)
        assert_same(step(module, twos), step(squared, data), tol=1e-6)


@column
def shared_encoder(row, data):
    can_separate = "separate_losses" in inspect.signature(type(built(row))).parameters
    for options in [{}] + [{"separate_losses": True}] * can_separate:

        def make(row, library=safe, fill=None, options=options):
            with pytest.MonkeyPatch.context() as monkeypatch:
                torch.manual_seed(3)
                with_one_encoder(monkeypatch)
                return built(row, library, fill, **options)

        assert_equals_stock(row, data, gaps(), make)
        for fill in row.fills:
            assert_gives_zeros(make(row, fill=fill), data)


@column
def lazy_stack_of_rows(row, data):
    data = spoiled(data, gaps())
    for fill in row.fills:
        found = step(built(row, fill=fill), lazy_stack([each.clone() for each in data]))
        assert_same(found, step(built(row, fill=fill), data), tol=tolerance())


@column
def mask_dtypes(row, data):
    data = spoiled(data, gaps())
    for fill in row.fills:
        expected = step(built(row, fill=fill), data)
        for dtype in (torch.uint8, torch.int64, torch.float16, torch.float64):
            found = step(built(row, fill=fill), data.copy().set(MASK, gaps().to(dtype)))
            assert_same(found, expected, tol=0)


@column
def callers_data(row, data):
    for fill in row.fills:
        for batch in (spoiled(data, gaps()), padded(data, gaps() | True), data.clone()):
            before = dict(batch.clone().items(True, True))
            outputs(built(row, fill=fill), batch)
            after = {key: batch[key] for key in before}
            torch.testing.assert_close(after, before, rtol=0, atol=0, equal_nan=True)


@column
def leaves_nothing_on_the_module(row, data):
    def attributes():
        holders = [module, getattr(module, "_value_estimator", None) or module]
        return [{k: id(x) for k, x in vars(each).items() if k not in STATE} for each in holders]

    for fill in row.fills:
        module, seen = built(row, fill=fill), []
        outputs(module, data.clone())  # at which TorchRL fills in what it has put off
        before = attributes()
        with torch.nn.modules.module.register_module_forward_hook(
            lambda *_, seen=seen: seen.append(attributes())
        ):
            outputs(module, spoiled(data, gaps()))
        assert seen and all(each == before for each in [*seen, attributes()])


@column
def no_rows(row, data):
    for fill in row.fills:
        found = step(built(row, fill=fill), padded(data[:0], []))
        assert not [key for key, x in found.items() if x.any() and key != "alpha"]


@column
def terminal_nan(row, data):
    """A truncated step still bootstraps, so there it must show."""

    def with_next_state(index, value):
        batch = data.clone()
        batch["next", "done"][:2] = True
        batch["next", "terminated"][0], batch["next", "terminated"][1] = True, False
        for key, x in batch["next"].items(True, True):
            if x.is_floating_point() and key != "reward":
                x[index] = value
        return batch

    for fill in row.fills:
        found = {x: step(built(row, fill=fill), with_next_state(0, x)) for x in (NAN, INF, 0, 3)}
        assert all(x.isfinite().all() for x in found[NAN].values())
        assert_same(found[INF if fill == "copy" else 0], found[NAN], tol=0)
        if not row.is_foreign:  # TorchRL's CQL also draws actions there
            assert_same(trained(found[3]), trained(found[NAN]), tol=0)
    if isinstance(module := built(row), safe.CrossQLoss):
        with pytest.raises(RuntimeError, match="std >= 0"):
            module(with_next_state(1, NAN))
    else:
        assert not all(x.isfinite().all() for x in step(module, with_next_state(1, NAN)).values())


@column
def overwritten_masks(row, data):
    """Once a call has returned, and before its backward pass."""

    def gradients(fill, batch, overwrites):
        module, batch = built(row, fill=fill), batch.clone()
        leaves = [x for x in module.parameters() if x.requires_grad]
        if isinstance(module, stock.ValueEstimatorBase):
            module.differentiable, leaves = True, [batch["observation"].requires_grad_()]
        loss = sum(x.square().sum() for x in outputs(module, batch).values() if x.requires_grad)
        for x in batch.values(True, True):
            if overwrites and x.dtype == torch.bool:
                x.zero_()
        return torch.autograd.grad(loss, leaves, materialize_grads=True)

    for case in itertools.product(row.fills, (data, spoiled(data, gaps()))):
        kept, overwritten = gradients(*case, False), gradients(*case, True)
        assert any(x.any() for x in kept)
        torch.testing.assert_close(overwritten, kept, rtol=0, atol=0)


@column
def stocks_state_dict_and_copies(row, data):
    data = spoiled(data, gaps())
    for source, target in ((stock, safe), (safe, stock)):
        source, target = built(row, source), row.build(safe if row.no_stock else target)
        rows = counted(row, data, gaps())
        step(source, rows), step(target, rows)  # which registers a target entropy
        target.load_state_dict(source.state_dict(), strict=True)
        if isinstance(source, stock.LossModule):  # an estimator does not store its critic
            assert_same(step(target, rows), step(source, rows), tol=tolerance())
    ours = built(row)
    expected = step(copy.deepcopy(ours), data)
    assert_same(step(ours, data), expected, tol=0)
    assert pickle.loads(pickle.dumps(type(ours))) is type(ours)


@column
def stocks_keyword_call(row, data):
    ours, theirs = built(row), built(row, stock)
    ours.loss_mask_key = "valid"
    keep, found = torch.arange(SIZE) < 6, []
    for module, batch in ((ours, data.copy().set("valid", keep)), (theirs, data[keep].clone())):
        torch.manual_seed(2)
        with SameNoise():
            out = module(**batch.select(*module.in_keys, strict=False).flatten_keys("_"))
        out = out if isinstance(out, tuple) else (out,)
        found.append({str(key): x for key, x in zip(module.out_keys, out, strict=True)})
    assert_same(at(keep, found[0]), found[1], tol=tolerance())


def use_dtype_of(name):
    """float64, but for the two losses in which TorchRL spells out float32."""
    torch.set_default_dtype(torch.float32 if name in ("GAILLoss", "RNDLoss") else torch.float64)


@pytest.fixture
def row(name):
    if ROWS[name].since > VERSION:
        pytest.skip(f"it came with TorchRL 0.{ROWS[name].since}")
    use_dtype_of(name)
    yield ROWS[name]
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("check", COLUMNS)
@pytest.mark.parametrize("name", ROWS)
def test_cell(name, check, device, row):
    if check in row.exempt:
        pytest.skip(row.exempt[check])
    COLUMNS[check](row, row.data((SIZE,)))


def test_every_public_loss_and_estimator_is_a_row():
    assert {name for name in safe.__all__ if is_covered(getattr(safe, name))} == set(ROWS)
    assert all(check in COLUMNS for row in ROWS.values() for check in row.exempt)


class Step(torch.nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, data):
        return outputs(self.module, data)


def on_ranks(name, fill, share, rank=None):
    """What one of two ranks gets, or else one process with the rows of both."""
    row = ROWS[name]
    use_dtype_of(name)
    torch.manual_seed(0)
    keep = torch.arange(SIZE) < torch.tensor(SHARES[share])[:, None]
    data, module = spoiled(row.data((2, SIZE)), keep), built(row, fill=fill, **row.pooled)
    if name not in ("TQCLoss", "MultiAgentGAE"):
        data["priority_weight"] = torch.rand(2, SIZE)
    if rank is not None:
        module.group, data = dist.group.WORLD, data[rank]
    if isinstance(module, stock.ValueEstimatorBase):
        return outputs(module, data if rank is None else data[None])
    model = Step(module)
    if rank is not None:
        model = DistributedDataParallel(model, find_unused_parameters=True)
    out = model(data.reshape(-1))
    total(out).backward()
    grads = {f"grad {key}": x.grad for key, x in module.named_parameters() if x.grad is not None}
    return trained(out) | grads


def fills_to_try(row):
    return dict.fromkeys([row.fills[0], row.fills[-1]])


def run_rank(rank):
    found = {}
    for name, row in ROWS.items():
        for key in [(name, fill, share) for fill in fills_to_try(row) for share in SHARES]:
            try:
                found[key] = on_ranks(*key, rank) if row.since <= VERSION else None
            except ValueError as error:
                found[key] = str(error)
    return found


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_two_ranks("conformance.test_table", tmp_path_factory.mktemp("ranks"))


@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize("name", ROWS)
def test_two_ranks(name, row, ranks):
    for key in [(name, fill, share) for fill in fills_to_try(row) for share in SHARES]:
        found = [each[key] for each in ranks]
        if row.refuses_group:
            assert all("cannot be exact under `group`" in message for message in found)
            continue
        expected = on_ranks(*key)
        if "advantage" in expected:
            close(torch.cat([each["advantage"] for each in found]), expected["advantage"], 1e-9)
            continue
        for each in found:
            assert_same(each, expected, tol=tolerance())
