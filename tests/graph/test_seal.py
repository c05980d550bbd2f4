import dataclasses

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map

from fastgat import Graph, aggregate
from tests.problems import random_edges


@pytest.fixture(params=["sparse", "dense"])
def graph(request):
    if request.param == "dense":
        return Graph.from_adjacency(torch.rand(300, 300) < 0.5)
    return Graph.from_edge_index(random_edges(300, 300, 3000), 300)


def rebuilt(function, thing):
    """As the apply-to-collection utilities of training frameworks do."""
    if isinstance(thing, torch.Tensor):
        return function(thing)
    if dataclasses.is_dataclass(thing):
        return type(thing)(**{name: rebuilt(function, value) for name, value in vars(thing).items()})
    return type(thing)(*(rebuilt(function, item) for item in thing)) if hasattr(thing, "_fields") else thing


@pytest.mark.parametrize("apply", [tree_map, rebuilt])
def test_a_cast_graph_is_refused(graph, apply):
    for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int16, torch.uint8):
        with pytest.raises(TypeError, match=f"cast to {dtype}"):
            apply(lambda tensor, dtype=dtype: tensor.to(dtype), graph)
        if dtype != torch.int64:
            with pytest.raises(TypeError, match="narrower type and back"):
                apply(lambda tensor, dtype=dtype: tensor.to(dtype).to(tensor.dtype), graph)


@pytest.mark.parametrize("apply", [tree_map, rebuilt])
def test_copying_and_moving_work(graph, apply):
    x = torch.randn(300, 2)
    assert_close(aggregate(x, apply(lambda tensor: tensor.long().int(), graph)), aggregate(x, graph))
    assert apply(lambda tensor: tensor.to("meta"), graph).device.type == "meta"


def test_tensors_cast_in_place_are_refused(graph):
    for tensor in graph._structure.tensors():
        tensor.data = tensor.half()
    with pytest.raises(TypeError, match="cast to"):
        aggregate(torch.randn(300, 2), graph)


def test_casting_a_module_leaves_its_graph_alone(graph):
    module, x = torch.nn.Linear(2, 2), torch.randn(300, 2)
    module.graph, expected = graph, aggregate(x, graph)
    assert_close(aggregate(x, module.to(torch.float16).graph), expected)
