"""What can be checked of FlexAttention and cuDNN without a GPU."""

import ctypes
import math

import pytest
import torch
import torch.nn.functional as F

from benchmarks.harness import cudnn_binding
from fastgat.backends.reference import softmax_parts
from fastgat.bench.case import Case, Pairs
from fastgat.bench.cell import Contest
from fastgat.bench.contenders import CONTENDERS, flex
from fastgat.bench.workloads import make_workload


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("workload", ["operator", "dense"])
@pytest.mark.parametrize("score", ["gat", "dot"])
def test_flex_attention_computes_the_same_output(graph_file, monkeypatch, workload, score):
    monkeypatch.setattr(flex, "compile_for", lambda function, case: function)
    place = {"pairs": Pairs(3, 37, 0.3)} if workload == "dense" else {"path": graph_file}
    case = Case(workload=workload, score=score, heads=2, dim=5, dtype="float64", **place)
    inputs = make_workload(case)

    def output(contender):
        if workload == "dense":
            return contender.dense_operator(case)(*inputs.tensors.values(), inputs.mask)
        return contender.operator(case, inputs.edge_index)(*inputs.tensors.values())

    torch.testing.assert_close(output(CONTENDERS["flex"]), output(CONTENDERS["fastgat"]))


def at(address, *shape, dtype=torch.float32):
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(
        getattr(address, "value", address)
    )
    return torch.frombuffer(memory, dtype=dtype).view(shape)


class Library:
    """The calls as cudnn_gnn_ops.h describes them, in PyTorch on the memory that they are given."""

    def cudnnGnnMhaGatForward(self, stream, graph, src, dst, edge, att, keep, out, scores, *sizes):
        width, edge_width, params, dtype = sizes
        assert (edge, edge_width, dtype) == (None, 0, 0)
        return self.forward(2, graph, params, width, (src, dst, att), keep, out)

    def cudnnGnnMhaGatV2Forward(self, stream, graph, src, dst, edge, att, keep, out, scores, act, *sizes):
        width, params, dtype = sizes
        assert (edge, dtype) == (None, 0) and act and scores
        return self.forward(1, graph, params, width, (src, dst, att), keep, out)

    def cudnnGnnMhaGatBackward(self, stream, graph, d_out, src, dst, edge, att, scores, keep, d_a, *rest):
        d_src, d_dst, d_edge, d_att, d_scores, *workspaces, width, edge_width, params = rest[:-3]
        assert (edge, d_a, d_edge, workspaces, edge_width) == (None, None, None, [None, None], 0) and d_scores
        return self.backward(2, graph, params, width, (src, dst, att), keep, d_out, (d_src, d_dst, d_att))

    def cudnnGnnMhaGatV2Backward(self, stream, graph, d_out, src, dst, edge, att, scores, act, keep, *rest):
        d_a, d_src, d_dst, d_edge, d_att, d_scores, *workspaces, width, params = rest[:-2]
        assert (edge, d_a, d_edge, workspaces) == (None, None, None, [None, None]) and d_scores and act
        return self.backward(1, graph, params, width, (src, dst, att), keep, d_out, (d_src, d_dst, d_att))

    def cudnnGnnMhaSimpleForward(
        self, stream, graph, key, query, value, edge, bias, weight, keep, out, *rest
    ):
        scores, width, scaled, params, dtype = rest
        assert (bias, weight, scaled, dtype) == (None, None, 1, 0) and scores
        return self.forward(0, graph, params, width, (key, query, value, edge), keep, out)

    def cudnnGnnMhaSimpleBackward(self, stream, graph, d_out, key, query, value, edge, weight, scores, *rest):
        keep, d_a, *targets, workspace, d_scores, d_bias, d_weight, width, scaled, params = rest[:-2]
        assert (weight, d_a, workspace, d_bias, d_weight, scaled) == (*[None] * 5, 1) and scores and d_scores
        inputs, targets = (key, query, value, edge), [target for target in targets if target]
        return self.backward(0, graph, params, width, inputs, keep, d_out, targets)

    def forward(self, vectors, graph, params, width, inputs, keep, out):
        result, _ = self.attend(vectors, graph.contents, params.contents, width, inputs, keep)
        at(out, *result.shape).copy_(result)
        return 0

    def backward(self, vectors, graph, params, width, inputs, keep, d_out, targets):
        result, leaves = self.attend(vectors, graph.contents, params.contents, width, inputs, keep)
        gradients = torch.autograd.grad(result, leaves, at(d_out, *result.shape))
        targets = [at(target, *leaf.shape).zero_() for target, leaf in zip(targets, leaves, strict=True)]
        for target, gradient in zip(targets, gradients, strict=True):
            target += gradient
        return 0

    @torch.enable_grad()
    def attend(self, vectors, graph, params, width, inputs, keep):
        assert (graph.idxType, params.activation, params.concatHeads) == (4, 6 if vectors else 0, 1)
        nodes, heads = graph.nDstNodes, params.numHeads
        j = at(graph.cscIndices, graph.nIndices, dtype=torch.int32).long()
        i = torch.repeat_interleave(at(graph.cscOffsets, nodes + 1, dtype=torch.int32).diff().long())
        counts = (graph.nSrcNodes, nodes, vectors) if vectors else (nodes, nodes, nodes, len(j))
        src, dst, third, *edge = leaves = [
            at(address, rows, heads, width // heads).clone().requires_grad_()
            for address, rows in zip(inputs, counts, strict=True)
            if address
        ]
        message = src[j] if vectors else third[j] + sum(edge)
        if vectors == 2:
            e = F.leaky_relu((src[j] * third[0] + dst[i] * third[1]).sum(-1), params.activationAlpha)
        elif vectors == 1:
            e = (F.leaky_relu(src[j] + dst[i], params.activationAlpha) * third[0]).sum(-1)
        else:
            e = ((src[j] + sum(edge)) * dst[i]).sum(-1) / math.sqrt(width // heads)
        weight, total = softmax_parts(e, i, nodes)
        weight = weight / total[i] * (at(keep, heads, len(j)).T if keep else 1)
        return torch.zeros_like(dst).index_add(0, i, weight.unsqueeze(-1) * message), leaves


@pytest.fixture
def library(monkeypatch):
    library = Library()
    monkeypatch.setattr(cudnn_binding, "load_library", lambda: library)
    monkeypatch.setattr(cudnn_binding, "current_stream", lambda device: 0)
    monkeypatch.setattr(CONTENDERS["cudnn"], "refusal", lambda case: None)
    return library


@pytest.mark.parametrize(
    ("score", "workload", "edge_terms"),
    [
        ("gat", "projected", False),
        ("gatv2", "operator", False),
        ("dot", "operator", False),
        ("dot", "operator", True),
        *((score, "layer", False) for score in ("gat", "gatv2", "dot")),
    ],
)
def test_cudnn_is_handed_the_problem_that_fastgat_solves(library, graph_file, score, workload, edge_terms):
    case = Case(
        path=graph_file, workload=workload, score=score, edge_terms=edge_terms, heads=3, dim=5, dropout=0.5
    )
    step, error = Contest(case).enter("cudnn")
    assert error < 1e-5
    assert not torch.equal(step.once()["output"], step.once()["output"])


def test_a_status_of_cudnn_is_an_error(library, graph_file):
    library.forward = lambda *arguments: 3000
    with pytest.raises(RuntimeError, match="cudnnGnnMhaGatV2Forward returned cudnnStatus_t 3000"):
        Contest(Case(path=graph_file, score="gatv2")).enter("cudnn")


def test_the_variable_comes_before_the_installed_library(tmp_path, monkeypatch):
    installed, named = (tmp_path / folder / cudnn_binding.LIBRARY for folder in ("nvidia/cudnn/lib", "own"))
    for path in (installed, named):
        path.parent.mkdir(parents=True)
        path.touch()
    monkeypatch.syspath_prepend(tmp_path)
    for value, found in (("", installed), (named, named), (named.parent, named), (tmp_path, None)):
        monkeypatch.setenv(cudnn_binding.VARIABLE, str(value))
        assert cudnn_binding.find_library() == found
