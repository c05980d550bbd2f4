"""What Triton's compiler makes of the kernels. No GPU is needed."""

import functools
import re
from unittest import mock

import pytest
import torch

from fastgat import Graph
from fastgat.backends import memory
from fastgat.backends.triton import tuning
from fastgat.backends.triton.dense import packing
from fastgat.backends.triton.support import is_interpreted
from fastgat.graph import plan
from fastgat.graph.graph import mask_graph
from tests.contract.test_aggregate import make
from tests.contract.test_edge_terms import with_features
from tests.problems import TERMS, Problem, every_score, hub_graph, make_problem, random_graph
from tests.triton.offline import Launch, compile_launch, compiled, costs, launches_of, resources

pytestmark = pytest.mark.skipif(is_interpreted(), reason="the interpreter compiles nothing")
both_gpus = pytest.mark.parametrize("arch", [80, 90], ids="sm_{}".format)
amd_gpus = pytest.mark.parametrize("arch", ["gfx942", "gfx1100"])

EVERYTHING = {"terms": TERMS, "dropout": 0.3, "return_attention": True, "batch": (2,)}
SPARSE = ["Forward", "Forward merge", "Targets", "Targets merge", "Sources", "Sources merge"]
SAVING = ["Forward", "Forward merge", "TargetsFromSums", "Sources", "Sources merge"]
DENSE = ["Forward", "Targets", "Sources"]


@pytest.fixture(autouse=True)
def plans_as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(plan, "DEVICES", plan.DEVICES | {"cpu"})


def with_hubs():
    """Of a mean degree at which GAT saves no sums."""
    return hub_graph([300], 150)


def saving_sums():
    return hub_graph([300], 9)


def mask(*shape):
    return Graph.from_adjacency(torch.rand(shape) < 0.5)


def spills(kernels):
    return {name: size for name, kernel in kernels.items() if (size := costs(kernel).spilled)}


@both_gpus
@every_score
@pytest.mark.parametrize("width", [8, 32])
def test_the_suites_shapes_spill_nothing_and_load_16_bytes(arch, score, width):
    kernels = compiled(make_problem(with_hubs(), 8, width, score=score), arch)
    assert list(kernels) == SPARSE
    assert spills(kernels) == {}
    for name in DENSE:
        assert "ld.global.v4.b32" in kernels[name].asm["ptx"], name
        # With a row's edges spread over a warp, every pass takes 133 or more at 8×8, and 68 at 8×32.
        assert costs(kernels[name]).exchanges <= (40 if width == 8 else 56 if score == "gat" else 104), name


@amd_gpus
@every_score
def test_on_amd_the_sparse_kernels_spill_nothing_and_load_16_bytes(arch, score):
    kernels = compiled(make_problem(with_hubs(), 8, 8, score=score), arch)
    assert list(kernels) == SPARSE
    assert spills(kernels) == {}
    for name in DENSE:
        assert re.search("_load_(dwordx4|b128)", kernels[name].asm["amdgcn"]), name
        assert costs(kernels[name]).exchanges <= 64, name  # about 200 with a row's edges spread over a warp


@both_gpus
@pytest.mark.parametrize(("width", "dtype"), [(8, torch.float32), (32, torch.float32), (32, torch.bfloat16)])
def test_saving_sums_spills_nothing_and_loads_16_bytes(arch, width, dtype):
    kernels = compiled(make_problem(saving_sums(), 8, width, dtype=dtype), arch)
    assert list(kernels) == SAVING
    assert spills(kernels) == {}
    for name in ("Forward", "TargetsFromSums"):
        assert "ld.global.v4.b32" in kernels[name].asm["ptx"], name


def with_16_features(graph, score, width, **options):
    if score == "gatv2":
        return with_features(graph, 8, width, 16, **options)
    return make_problem(graph, 8, width, score="dot", terms=["edge_term"], features=16, **options)


@pytest.mark.parametrize("score", ["gatv2", "dot"])
@pytest.mark.parametrize("arch", [pytest.param(90, id="sm_90"), "gfx942", "gfx1100"])
def test_edge_features_spill_nothing_and_take_no_more_launches(arch, score):
    graph, passes = (with_hubs(), SPARSE) if score == "dot" else (random_graph(), DENSE)
    kernels = compiled(with_16_features(graph, score, 32 if arch == 90 else 8), arch)
    assert list(kernels) == passes
    assert spills(kernels) == {}


@pytest.mark.parametrize("score", ["gatv2", "dot"])
def test_edge_features_make_no_tensor_larger_than_their_own_gradient(score, monkeypatch):
    sizes, allocate = [], memory.allocate
    monkeypatch.setattr(memory, "allocate", lambda *a, **k: sizes.append(a[1]) or allocate(*a, **k))
    launches_of(with_16_features(random_graph(3000, 3000, 300_000), score, 32))
    assert max(torch.Size(size).numel() for size in sizes) == 300_000 * 16


def test_saving_sums_takes_three_launches_without_hubs():
    launches = launches_of(make_problem(random_graph(11, 7, 70), 8, 8))
    assert [launch.name for launch in launches] == ["Forward", "TargetsFromSums", "Sources"]


@both_gpus
@pytest.mark.parametrize(("width", "score"), [(16, "gat"), (64, "gatv2"), (16, "dot")])
def test_tiles_spill_nothing_and_keep_float32(arch, width, score):
    kernels = compiled(make_problem(mask(2, 40, 50), 4, width, score=score, batch=(2,)), arch)
    assert list(kernels) == DENSE
    assert spills(kernels) == {}
    assert not any(".tf32" in kernel.asm["ptx"] for kernel in kernels.values())


@both_gpus
def test_tiles_use_tf32_where_torch_allows_it(arch):
    problem = make_problem(mask(40, 50), 4, 16)
    previous = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        kernels = compiled(Problem(None, problem.tensors | {"edge_bias": torch.randn(40, 50, 1)}), arch)
    finally:
        torch.set_float32_matmul_precision(previous)
    assert list(kernels) == [*DENSE, "Terms"]
    assert all(re.search(r"mma.*\.tf32", kernel.asm["ptx"]) for kernel in kernels.values())


@both_gpus
@pytest.mark.parametrize(
    ("dtype", "width", "kind"), [(torch.bfloat16, 16, "bf16"), (torch.float16, 64, "f16")]
)
def test_tiles_multiply_halves_as_halves_and_two_programs_fit_a_multiprocessor(arch, dtype, width, kind):
    kernels = compiled(make_problem(mask(40, 50), 4, width, dtype=dtype), arch)
    assert spills(kernels) == {}
    for name in DENSE:
        assert set(re.findall(r"mma\.sync\S*\.f32\.(\w+)\.\w+\.f32", kernels[name].asm["ptx"])) == {kind}, (
            name
        )
        assert 2 * 32 * kernels[name].metadata.num_warps * resources(kernels[name])["REG"] <= 65536, name


@both_gpus
def test_the_dot_products_tiles_run_on_tensor_cores_and_spill_nothing(arch):
    kernels = compiled(make_problem(mask(40, 50), 4, 64, score="dot", dtype=torch.bfloat16), arch)
    assert list(kernels) == DENSE and spills(kernels) == {}
    # The scores and the sum of values; or the scores, <d_out, value> and two sums. A sum takes two products.
    products = [kernels[name].asm["ttir"].count("tt.dot ") for name in DENSE]
    assert products == [3, 6, 6] and all("mma.sync" in kernel.asm["ptx"] for kernel in kernels.values())


@pytest.mark.parametrize("arch", [80, 90, "gfx942", "gfx1100"])
def test_packing_and_filled_rows_compile(arch):
    launches = []
    with mock.patch.object(packing.fastgat_pack, "run", lambda *a, grid, warmup: launches.append((grid, a))):
        for dtype, is_level in ((torch.float32, torch.empty(5, dtype=torch.bool)), (torch.bool, None)):
            packing.pack((-1, -1, 0), torch.empty(5, 40, dtype=dtype), torch.empty(5, 2).int(), is_level)
    for launch in launches:
        assert not costs(compile_launch(Launch(packing.fastgat_pack, *launch, {}), arch)).spilled
    filled = mask_graph(mask(40, 50)._structure.filling_empty_rows())
    assert len(launches) == 2 and spills(compiled(make_problem(filled, 1, 8), arch)) == {}


@pytest.mark.parametrize("arch", [90, "gfx942"])
def test_the_sparse_kernels_compile_for_a_listed_mask(arch):
    graph = mask(2, 130, 140)
    kernels = compiled(make(graph, 8, "mean" if arch == 90 else "max", True, (2,)), arch)
    assert set(kernels) >= {"Listing", "Listing again", "Sums merge", "Dots"} and spills(kernels) == {}
    problem = make_problem(mask(9, 5), 2, 8, score="dot", terms=["edge_term"])
    assert set(compiled(problem, arch)) == {"Listing", "Listing again", *DENSE}


def test_tiles_of_halves_have_registers_for_edge_terms():
    problem = make_problem(mask(40, 50), 4, 64, dtype=torch.float16, terms=["edge_bias"], dropout=0.3)
    assert spills(compiled(problem, 90)) == {}


@pytest.mark.parametrize("setting", tuning.SWEEP)
def test_every_setting_of_the_sweep_compiles_within_its_registers(setting, monkeypatch):
    tiles = tuning.parse(setting)
    monkeypatch.setattr(tuning, "chosen", lambda: tiles)
    sparse = compiled(make_problem(random_graph(), 8, 8), 90)
    dense = compiled(make_problem(mask(40, 50), 4, 16, dtype=torch.bfloat16), 90)
    assert list(sparse) == list(dense) == DENSE
    for name in DENSE:
        assert resources(sparse[name])["REG"] <= tiles.registers
        assert resources(dense[name])["REG"] <= tiles.dense_half_registers
        assert dense[name].metadata.num_warps == tiles.dense_warps


@pytest.mark.parametrize(("degrees", "min_edges"), [([], 8192), ([], 0), ([300], 8192)])
def test_only_hubs_cost_launches_and_scratch(degrees, min_edges, monkeypatch):
    monkeypatch.setattr(plan, "MIN_EDGES", min_edges)
    graph, sizes, allocate = hub_graph(degrees, 400), [], memory.allocate

    def recording(like, shape, *args, **options):
        if len(shape) == 1:  # results have an axis for the heads
            sizes.extend(shape)
        return allocate(like, shape, *args, **options)

    monkeypatch.setattr(memory, "allocate", recording)
    launches = launches_of(make_problem(graph, 8, 32))
    assert [launch.name for launch in launches] == (SPARSE if degrees else DENSE)
    chunks = graph._structure.by_dst.num_chunks
    # Each pass keeps a partial result for each chunk, and backward also a delta for each target and head.
    assert sizes == [chunks * 8 * (32 + 2), 400 * 8 + chunks * 8 * (32 + 2)]


# Between them, these take every branch that a constant decides.
VARIANTS = {
    "gat-float16": lambda: make_problem(with_hubs(), 3, 20, dtype=torch.float16, **EVERYTHING),
    "gatv2-float64": lambda: make_problem(
        with_hubs(), 3, 2, score="gatv2", channels=3, dtype=torch.float64, **EVERYTHING
    ),
    "gatv2-bfloat16-pieces": lambda: make_problem(
        random_graph(), 1, 1032, score="gatv2", dtype=torch.bfloat16, terms=["edge_term"]
    ),
    "dot-float16-pieces-of-a-mask": lambda: make_problem(
        mask(9, 5), 1, 7, score="dot", channels=1032, dtype=torch.float16, terms=["edge_bias"], dropout=0.3
    ),
    "gatv2-features-blocks-of-heads": lambda: with_features(random_graph(), 3, 130, 3, dtype=torch.float16),
    "dot-features-pieces": lambda: make_problem(
        random_graph(), 2, 3, score="dot", terms=["edge_term"], features=1028
    ),
    "tiles-gat-float64": lambda: make_problem(mask(9, 5), 1, 7, dtype=torch.float64, **EVERYTHING),
    "tiles-gatv2-bfloat16-pieces": lambda: make_problem(
        mask(2, 9, 5), 3, 7, score="gatv2", channels=70, dtype=torch.bfloat16, **EVERYTHING
    ),
}


@both_gpus
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_compiles(arch, variant):
    problem = VARIANTS[variant]()
    kernels = compiled(problem, arch)
    assert set(kernels) >= {*DENSE, *["Weights"] * ("return_attention" in problem.options)}


@both_gpus
@pytest.mark.parametrize(
    ("reduce", "width", "weighted", "dtype"),
    [("mean", 64, False, torch.float32), ("max", 19, True, torch.float16)],
)
def test_aggregation_compiles_and_spills_nothing(arch, reduce, width, weighted, dtype):
    kernels = compiled(make(with_hubs(), width, reduce, weighted, dtype=dtype), arch)
    assert set(kernels) >= {"Sums", "Sums merge", *["Maxima", "Maxima merge", "Dots"] * weighted}
    assert spills(kernels) == {}


# With the test of the sparse kernels above, these have every pass.
ON_AMD = {
    "saving-sums": (lambda: make_problem(saving_sums(), 8, 32, dtype=torch.bfloat16), SAVING),
    "every-option": (
        lambda: make_problem(random_graph(), 3, 20, dtype=torch.float16, **EVERYTHING),
        ["Weights"],
    ),
    "maximum": (lambda: make(with_hubs(), 19, "max", True), ["Maxima merge", "Sums merge", "Dots"]),
    "tiles-gat-float16": (lambda: make_problem(mask(40, 50), 4, 64, dtype=torch.float16), DENSE),
    "tiles-dot": (lambda: make_problem(mask(40, 50), 4, 32, score="dot", dtype=torch.bfloat16), DENSE),
    "tiles-gatv2": (
        lambda: make_problem(mask(40, 50), 4, 16, score="gatv2", **EVERYTHING),
        ["Weights", "Terms"],
    ),
}


@amd_gpus
@pytest.mark.parametrize("variant", ON_AMD)
def test_on_amd_every_pass_compiles_without_tf32_and_spills_nothing(arch, variant, request):
    request.addfinalizer(
        functools.partial(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    )
    torch.set_float32_matmul_precision("high")
    problem, passes = ON_AMD[variant]
    kernels = compiled(problem(), arch)
    assert set(kernels) >= set(passes)
    assert spills(kernels) == {}
    assert not any("inputPrecision = tf32" in kernel.asm["ttir"] for kernel in kernels.values())


# Triton specialises an integer that is 1 or a multiple of 16.
SIZES = [(1, 1, 1), (16, 32, 256), (17, 1, 4096), (1000, 999, 7), (2, 48, 0)]


def assert_compiles_nothing_new(firsts, others):
    known = {id(kernel) for first in firsts for kernel in compiled(first, 90).values()}
    for problem in others:
        assert {id(kernel) for kernel in compiled(problem, 90).values()} <= known, problem.graph


@every_score
def test_a_new_graph_batch_slope_or_scale_does_not_recompile(score, monkeypatch):
    constant = "scale" if score == "dot" else "negative_slope"
    monkeypatch.setattr(plan, "MIN_EDGES", 256)  # so that some have a plan, and some have none
    others = (
        make_problem(random_graph(*sizes), 8, 8, score=score, batch=batch, **{constant: number})
        for sizes in SIZES
        for batch, number in [((), 0.2), ((1,), 0.0), ((16,), 1.0)]
    )
    firsts = [make_problem(graph, 8, 8, score=score) for graph in (with_hubs(), saving_sums())]
    assert_compiles_nothing_new(firsts, others)


def test_a_new_graph_or_dropout_rate_does_not_recompile_with_edge_terms():
    others = (
        make_problem(random_graph(*sizes), 3, 20, dtype=torch.float16, **EVERYTHING | {"dropout": rate})
        for sizes, rate in zip(SIZES[:4], (1e-10, 0.5, 0.9, 1.0), strict=True)
    )
    assert_compiles_nothing_new([VARIANTS["gat-float16"]()], others)


def test_a_mask_may_have_more_pairs_than_an_int32_counts():
    launches = launches_of(make_problem(mask(9, 5), 1, 7, score="dot", terms=["edge_term"]))
    launch = next(launch for launch in launches if launch.name == "Forward")
    position = launch.kernel.arg_names.index("num_edges")
    assert launch.args[position] == 9 * 5
    assert launch.kernel.params[position].annotation_type == "i64"


def test_a_new_mask_does_not_recompile():
    others = (
        make_problem(mask(*lead, dst, src), 4, 16, batch=batch)
        for src, dst, _ in SIZES
        for lead, batch in [((), ()), ((), (16,)), ((3,), (3,))]
    )
    assert_compiles_nothing_new([make_problem(mask(2, 40, 50), 4, 16, batch=(2,))], others)


@every_score
@pytest.mark.parametrize("kind", ["sparse", "dense"])
def test_the_host_reads_no_tensor(kind, score):
    """So it never waits for a GPU: a meta tensor has no contents, and reading one raises."""
    graph = with_hubs() if kind == "sparse" else mask(2, 40, 50)
    launches = launches_of(make_problem(graph.to("meta"), score=score, **EVERYTHING))
    assert {launch.name for launch in launches} >= {*DENSE, "Weights"}
