"""Everything that can compete in a workload, by name.

pyg, pyg-compiled       PyG's layer, whose `edge_updater` and `propagate` are the operator. The compiled
                        one has `fullgraph=True`, the cell's exact sizes, and its loops added beforehand.
dgl                     DGL's layer, whose sparse calls are the operator, on a graph with all its formats
dense, dense-pairwise   the plain layers of `fastgat.testing`, one for each head: N×N and N×N×2d'
plain, plain-compiled   PyTorch with all samples and heads in one tensor
flex                    compiled FlexAttention, on a GPU, without dropout or edge terms
cudnn                   cuDNN's graph attention, on a GPU, with its default backward, which uses atomics
floor                   no attention, only the movement of the data
no-dropout              fastgat on the same case without its dropout
"""

from collections.abc import Iterable

from fastgat.bench.contenders.base import Contender
from fastgat.bench.contenders.cudnn import CuDNN
from fastgat.bench.contenders.dense import Dense
from fastgat.bench.contenders.dgl import DGL
from fastgat.bench.contenders.flex import Flex
from fastgat.bench.contenders.floor import Floor
from fastgat.bench.contenders.fused import Fused, FusedWithoutDropout
from fastgat.bench.contenders.plain import Plain
from fastgat.bench.contenders.pyg import PyG

CONTENDERS: dict[str, Contender] = {
    contender.name: contender
    for contender in (
        Fused(),
        FusedWithoutDropout(),
        Floor(),
        Dense(pairwise=False),
        Dense(pairwise=True),
        PyG(compiled=False),
        PyG(compiled=True),
        DGL(),
        Plain(compiled=False),
        Plain(compiled=True),
        Flex(),
        CuDNN(),
    )
}
OURS = Fused.name
# cuDNN runs only when it is named: few machines have it, and a fault in it ends the process.
PEERS = tuple(name for name, peer in CONTENDERS.items() if peer.role == "peer" and name != CuDNN.name)
PLAIN = tuple(name for name, contender in CONTENDERS.items() if contender.role == "plain")
CHOICES = (*PEERS, CuDNN.name, *PLAIN, FusedWithoutDropout.name, "all", "none")


def select(words: Iterable[str], workload: str) -> list[str]:
    """fastgat's rivals in `workload`: the floor, and what `words` name, as far as they have that workload."""
    groups = {"all": (*PLAIN, *PEERS), "none": ()}
    names = dict.fromkeys(name for word in (Floor.name, *words) for name in groups.get(word, (word,)))
    return [name for name in names if workload in CONTENDERS[name].workloads]
