"""Every distribution as a graph, run on another batch than the one that it was recorded on."""

import io

import pytest
import torch

import torchrl_safe as safe
from support import NAN, close

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")

USES = torch.tensor([[True, False], [True, True]])


class Policies(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(5))

    def distributions(self, logits, mask):
        logits, listed = logits * self.scale, torch.where(mask, torch.arange(5), -1)
        return [
            safe.MaskedCategorical(logits, indices=listed, padding_value=-1),
            safe.MaskedOneHotCategorical(logits, mask=mask, temperature=0.5),
            safe.MaskedMultiCategorical(logits, mask=mask, nvec=[2, 3], uses=USES),
            safe.MaskedSubset(logits, mask=mask, k=2),
            safe.MaskedDistribution(safe.MaskedCategorical, logits=logits[:, :2], mask=mask[:, 0]),
        ]

    def forward(self, logits, mask):
        dists = self.distributions(logits, mask)
        return tuple(x for d in dists for x in (d.mode, d.probs, d.logits, d.sample()))


def in_onnx_runtime(model):
    session = pytest.importorskip("onnxruntime").InferenceSession(model)
    names = [each.name for each in session.get_inputs()]

    def run(*inputs):
        feed = {name: x.numpy() for name, x in zip(names, inputs, strict=True)}
        return [torch.from_numpy(x) for x in session.run(None, feed)]

    return run


def traced(module, example):
    stored = torch.jit.trace(module, example, check_trace=False).save_to_buffer()
    return [torch.jit.load(io.BytesIO(stored))]


def exported_and_converted(module, example):
    pytest.importorskip("onnxscript")
    program = torch.export.export(
        module, example, dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}] * 2
    )
    model = torch.onnx.export(program, dynamo=True, verbose=False, optimize=False).model_proto
    return [program.module(), in_onnx_runtime(model.SerializeToString())]


def by_the_older_exporter(module, example):
    pytest.importorskip("onnx")
    names = {"input_names": ["x", "m"], "dynamic_axes": {"x": [0], "m": [0]}}
    torch.onnx.export(module, example, file := io.BytesIO(), dynamo=False, **names)
    return [in_onnx_runtime(file.getvalue())]


@pytest.mark.parametrize("record", [traced, exported_and_converted, by_the_older_exporter])
def test_a_graph_gives_what_python_does(record):
    module = Policies().eval()
    graphs = record(module, (torch.randn(3, 5), torch.ones(3, 5, dtype=torch.bool)))
    # Poison, a tie, a logit below the floor, a single legal action, and none.
    logits = torch.tensor([[0, 1, NAN, 1, -30], [NAN, NAN, 0, NAN, NAN], [NAN] * 5])
    logits, mask = logits.repeat(4000, 1), ~logits.isnan().repeat(4000, 1)
    expected = module(logits, mask)
    for graph in graphs:
        found = graph(logits, mask)
        for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
            if index % 4 < 3:
                torch.testing.assert_close(ours, theirs)
                continue
            assert ours.dtype == theirs.dtype
            shares = [
                torch.nn.functional.one_hot(x + 1, 6).unflatten(0, (-1, 3)).float().mean(0)
                for x in (ours, theirs)
            ]
            close(*shares, 0.04)
            assert not shares[0][shares[1] == 0].any()


def test_a_trace_passes_its_own_check():
    """The check records again without a gradient, and wants the same graph."""

    class Greedy(Policies):
        def forward(self, logits, mask):
            return tuple(dist.mode for dist in self.distributions(logits, mask))

    example = torch.tensor([[0.0, 1, 2, 3, 4]]), torch.tensor([[True, True, True, True, False]])
    assert torch.jit.trace(Greedy(), example)(*example)[3].tolist() == [[3, 2]]
