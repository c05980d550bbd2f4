"""The cases that a GPU run measures, the most important first."""

from dataclasses import replace
from pathlib import Path

from benchmarks.harness.presets import PRESETS, Preset
from fastgat.backends import selection
from fastgat.bench.case import Case
from fastgat.bench.scores import SCORES

# A generated graph with about the nodes and the mean degree of each real one.
_STAND_INS = {
    "cora": "synthetic-2700x4",
    "pubmed": "synthetic-20000x4",
    "amazon_photo": "synthetic-7700x31",
    "tolokers": "synthetic-12000x88",
    "blogcatalog": "synthetic-10000x65",
    "ogbn_arxiv": "synthetic-170000x14",
    "ogbl_ddi": "synthetic-4300x500",
}
_NARROW, _WIDE = ((8, 8),), ((8, 32),)

_SUITE = Preset(workloads=("operator",))
# Low degree, high degree, and hubs of 60 times the mean degree.
_QUICK = replace(_SUITE, graphs=("pubmed", "tolokers", "blogcatalog"), scores=tuple(SCORES))
# Triton's dense tiles have options of their own, with another register limit for half precision.
_DENSE = replace(PRESETS["dense"], densities=(0.3,))
_QUICK_TILES = (
    replace(_DENSE, sizes=_DENSE.sizes[1:2]),
    replace(_DENSE, sizes=_DENSE.sizes[-1:], dtypes=("bfloat16",)),
)
# The layer operator, with the kernels that read edge features.
_QUICK_LAYER = replace(_SUITE, workloads=("layer",), scores=("dot",), edge_terms=True, shapes=_NARROW)
_TABLE = (
    *(replace(_SUITE, scores=(score,)) for score in SCORES),
    replace(_SUITE, workloads=("projected",)),
    replace(PRESETS["dot-edges"], shapes=_WIDE),
    replace(_SUITE, dtypes=("bfloat16",), shapes=_WIDE),
    replace(_SUITE, dropouts=(0.6,), shapes=_NARROW),
    replace(_DENSE, sizes=_DENSE.sizes[1:]),
    replace(_SUITE, workloads=("layer",), scores=tuple(SCORES), shapes=_NARROW),
    replace(_QUICK_LAYER, scores=tuple(SCORES)),
    replace(_SUITE, workloads=("cold",), shapes=_NARROW),
    replace(_DENSE, sizes=_DENSE.sizes[-1:], dtypes=("bfloat16",)),
    replace(_DENSE, sizes=_DENSE.sizes[-1:], scores=("dot",)),
    replace(_SUITE, graphs=("ogbn_arxiv", "ogbl_ddi")),
    replace(PRESETS["odd"], graphs=("amazon_photo",)),
)
# Small enough for Triton's interpreter, which takes milliseconds for each program.
_SMALL_GRAPHS = ("synthetic-7x2", "synthetic-5x9")
_SMALL_SHAPE = (2, 5)
_SMALL_SIZES = ((2, 9, *_SMALL_SHAPE),)


def quick_cases(folder: str | None, device: str, small: bool) -> list[Case]:
    """Edge lists, and dense masks too if Triton's tiles would take them."""
    preset = replace(_QUICK, graphs=_SMALL_GRAPHS, shapes=(_SMALL_SHAPE,)) if small else _QUICK
    # Only the last graph stays loaded, so each graph's cases go together.
    cases = sorted(_cases(preset, folder, device), key=lambda case: str(case.path))
    cases += _cases(replace(_QUICK_LAYER, graphs=preset.graphs[:1], shapes=preset.shapes[:1]), folder, device)
    if selection.select(device, is_dense=True) == "triton":
        for tiles in _QUICK_TILES:
            cases += _cases(replace(tiles, sizes=_SMALL_SIZES) if small else tiles, folder, device)
    return cases


def table_cases(folder: str | None, device: str, small: bool) -> list[Case]:
    tiny = {"graphs": _SMALL_GRAPHS[:1], "shapes": (_SMALL_SHAPE,), "sizes": _SMALL_SIZES}
    presets = [replace(preset, **tiny) if small else preset for preset in _TABLE]  # type: ignore[arg-type]
    # Every graph at one shape comes first, so that a peer that runs out of time has met them all.
    by_shape = [replace(preset, shapes=(shape,)) for preset in presets for shape in preset.shapes]
    return list(dict.fromkeys(case for preset in by_shape for case in _cases(preset, folder, device)))


def _cases(preset: Preset, folder: str | None, device: str) -> list[Case]:
    graphs = tuple(
        name if folder and Path(folder, f"{name}.npz").exists() else _STAND_INS.get(name, name)
        for name in preset.graphs
    )
    return replace(preset, graphs=graphs).cases(folder, device)
