"""The interface between the workloads and whatever competes in them."""

import importlib.util
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from fastgat.bench.case import Case

# A "peer" is another library, "plain" is dense PyTorch, and a "yardstick" computes something cheaper.
Role = Literal["ours", "peer", "plain", "yardstick"]


class Skipped(Exception):
    """A contender cannot take part in a case. The message says why."""


class Layer(NamedTuple):
    """A layer, called as `call(x, *prepare(edge_index, edge_attr))`.

    `prepare` is what its users do once for each graph. The edge list it gets has no added loops.
    In `dense-layer` the call is `call(x, mask)`.
    """

    call: Callable[..., Tensor]
    parameters: list[nn.Parameter]
    prepare: Callable[[Tensor, Tensor | None], tuple[Any, ...]]


class Contender:
    """One way to compute graph attention. It implements the methods that its `workloads` call."""

    name: str
    role: Role
    workloads: tuple[str, ...]

    def refusal(self, case: Case) -> str | None:
        """Why it cannot run a case of its workloads, as far as that is known without loading the peer."""
        return None

    def footprint(self, case: Case) -> int:
        """Estimated peak bytes of one step, where that can be far more than the inputs."""
        return 0

    def operator(self, case: Case, edge_index: Tensor) -> Callable[..., Tensor]:
        """Attention over `edge_index`, which has its loops and is sorted by target.

        The result takes the score's `inputs`, and by keyword its `edge_terms` if the case has them.
        """
        raise NotImplementedError

    def projected_operator(self, case: Case, edge_index: Tensor) -> Callable[..., Tensor]:
        """As GAT's `operator`, from the values and the attention vectors [2, H, D] of sources and targets."""
        attend = self.operator(case, edge_index)
        return lambda value, att, **terms: attend(value, *(value * att.unsqueeze(1)).sum(-1), **terms)

    def dense_operator(self, case: Case) -> Callable[..., Tensor]:
        """As `operator`, for tensors with a batch axis. After them it takes bools [B, N, N], or None."""
        raise NotImplementedError

    def layer(self, case: Case, weights: Mapping[str, Tensor]) -> Layer:
        """A layer with concatenated heads and the `weights` of `workloads.Layer`."""
        raise NotImplementedError

    def model(self, case: Case, features: int, classes: int) -> nn.Module:
        """A model with the interface and `state_dict` of pyGAT's `GAT`."""
        raise NotImplementedError

    def stock_model(
        self, case: Case, build: Callable[..., nn.Module]
    ) -> tuple[nn.Module, Callable[..., Any]]:
        """The model that `build` makes from PyG's layer for the case's score, as this contender runs it.

        With it comes what is done, untimed, to each (edge_index, edge_attr, nodes) before the model gets it.
        """
        raise NotImplementedError


def import_peer(name: str) -> Any:
    """Import a peer's module, or raise `Skipped` if the peer is not installed or does not load."""
    package = name.partition(".")[0]
    if importlib.util.find_spec(package) is None:
        raise Skipped(f"{package} is not installed")
    try:
        return importlib.import_module(name)
    except (ImportError, AttributeError) as error:
        raise Skipped(f"{package} does not load with this torch: {error}") from None


def load_weights(
    module: nn.Module, case: Case, weights: Mapping[str, Tensor], names: Mapping[str, str]
) -> list[nn.Parameter]:
    """Move `module` to the case's device and dtype, give it `weights`, and return those that it trains.

    `names` maps each weight to the module's name for it. The other parameters are biases, which
    libraries put in different places: they are computed, but set to zero.
    """
    module.to(case.device, case.torch_dtype)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.zero_()
        for name, weight in weights.items():
            parameter = module.get_parameter(names[name])
            parameter.copy_(weight.view_as(parameter))
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def require_simple_graph(case: Case) -> None:
    src, dst = case.data.graph.edge_index.long()
    pairs = (dst * case.num_nodes + src)[src != dst]
    if len(pairs.unique()) < len(pairs):
        raise Skipped("an adjacency matrix cannot hold this graph's parallel edges")


def edge_bytes(case: Case, *, messages: float, scores: float) -> int:
    """The size of so many E×H×D and E×H tensors, and of the N×H×D results that any step holds."""
    per_head = case.num_edges * (messages * case.dim + scores) + 4 * case.num_nodes * case.dim
    return int(per_head * case.heads * case.torch_dtype.itemsize)
