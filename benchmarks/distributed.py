"""Measure each rank's memory and traffic in full-graph training, beside the model of docs/distributed.md.

The graph is cut into files first. Each rank is then a fresh process on loopback that reads only its own,
builds its shard, and takes two steps of Adam on a two-layer GAT with random features. Its peak is the
resident size above that of the idle process, set-up included. Linux with glibc only.

examples:
  python benchmarks/distributed.py                     cnr_2000 in 1 and in 4 processes
  python benchmarks/distributed.py --graph pubmed --ranks 2 3
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

try:
    import fastgat
except ModuleNotFoundError:  # A checkout that was built in place.
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    import fastgat

from fastgat.bench import memory
from fastgat.cli import arguments
from fastgat.distributed import balanced_ranges, make_shard

FEATURES, HEADS, WIDTH, CLASSES = 64, 8, 8, 8


def modelled_traffic(sent: int, remote: int) -> int:
    """Bytes that a rank sends in a step: values and source scores of both layers, and their gradients."""
    return 4 * (sent + remote) * (HEADS * WIDTH + HEADS + CLASSES + 1)


def modelled_memory(nodes: int, remote: int, edges: int) -> int:
    """Bytes at a rank's peak.

    The edges are sorted both ways, with and without self-loops. A node has its features, their dropped-out
    copy, and the activations and gradients that are alive together. A remote node has its row, that row's
    gradient and the exchange's buffer. On a CPU, a layer may add up to 32 MiB of saved sums.
    """
    hidden = HEADS * WIDTH
    return 36 * edges + 4 * (nodes * (2 * FEATURES + 5 * hidden + 10 * HEADS) + remote * 3 * (hidden + HEADS))


def train(edge_index: torch.Tensor, nodes: range) -> dict[str, int]:
    model: Any = fastgat.nn.GAT(FEATURES, WIDTH, CLASSES, heads=HEADS)
    graph: Any
    if dist.is_initialized():
        model, graph = DistributedDataParallel(model), make_shard(edge_index, nodes)
    else:
        graph = fastgat.Graph.from_edge_index(edge_index, len(nodes))
    del edge_index
    x, y = torch.randn(len(nodes), FEATURES), torch.randint(CLASSES, (len(nodes),))
    optimizer, exchange, sent = torch.optim.Adam(model.parameters()), dist.all_to_all_single, []

    def counting(arriving: torch.Tensor, leaving: torch.Tensor, *rest: Any) -> None:
        sent.append(leaving.nbytes)
        exchange(arriving, leaving, *rest)

    with mock.patch.object(dist, "all_to_all_single", counting):
        for _ in range(2):
            sent.clear()
            optimizer.zero_grad()
            F.cross_entropy(model(x, graph), y).backward()
            optimizer.step()
    sizes = {"nodes": len(nodes), "remote": graph.num_src - len(nodes), "edges": graph.num_edges}
    return sizes | {"sent": getattr(graph, "num_sent", 0), "traffic": sum(sent)}


def measure(folder: str, rank: int, ranges: list[range]) -> dict[str, int]:
    torch.set_num_threads(1)
    memory.map_each_tensor()
    if len(ranges) > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=len(ranges))
    train(torch.tensor([[(rank + 1) % len(ranges)], [rank]]), range(rank, rank + 1))  # loads all the code
    idle = memory.reset_high_water_mark()
    result = train(torch.load(f"{folder}/{rank}.pt", weights_only=True), ranges[rank])
    result["peak"] = memory.high_water_mark() - idle
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
    return result


def run_job(graph: fastgat.Graph, size: int) -> list[dict[str, int]]:
    ranges, edge_index = balanced_ranges(graph.in_degree, size), graph.edge_index.int()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo"])
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(size, context) as pool:
        for rank, own in enumerate(ranges):
            is_own = (edge_index[1] >= own.start) & (edge_index[1] < own.stop)
            torch.save(edge_index[:, is_own], f"{folder}/{rank}.pt")
        return list(pool.map(measure, [folder] * size, range(size), [ranges] * size))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--graph", default="cnr_2000", help="a name in the data folder, or a path")
    parser.add_argument("--ranks", nargs="+", type=arguments.positive_int, default=[4])
    parser.add_argument("--data", default=os.environ.get("FASTGAT_DATA", "."), help="default: FASTGAT_DATA")
    args = parser.parse_args()
    path = args.graph if Path(args.graph).exists() else Path(args.data, f"{args.graph}.npz")
    graph = fastgat.load_graph(path).graph
    titles = "rank|nodes|remote|edges|peak, MB|model, MB|of one process|bytes sent|model"
    print(f"| {titles.replace('|', ' | ')} |\n{'|---' * 9}|")
    for size in sorted({1, *args.ranks}):
        for rank, found in enumerate(run_job(graph, size)):
            if size == 1:
                alone = found["peak"]
            sizes = [found[name] for name in ("nodes", "remote", "edges")]
            cells = [
                f"{rank + 1} of {size}",
                *(f"{count:,}" for count in sizes),
                *(f"{count / 1e6:.0f}" for count in (found["peak"], modelled_memory(*sizes))),
                f"{found['peak'] / alone:.0%}",
                *(
                    f"{count:,}"
                    for count in (found["traffic"], modelled_traffic(found["sent"], found["remote"]))
                ),
            ]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
