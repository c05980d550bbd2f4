"""When the self-check runs, and what follows from it. The CPU's kernels stand in for a GPU backend's.

tests/contract/test_self_check.py plants faults in the GPU backends themselves.
"""

import contextlib
import json
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fastgat
from fastgat import Graph
from fastgat.backends import cpu, cuda, self_check
from fastgat.cli import main
from tests.backends.planting import plant, start_afresh
from tests.problems import random_edges

NODES = 7
FAILED = "cuda backend failed its self-check on cpu .*result 0 has a relative error.*fastgat info"
pytestmark = pytest.mark.filterwarnings("error:fastgat's")


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """The number of targets in each forward launch of the pretended backend."""
    for name in ("GENERAL", "ADDITIVE", "TILES", "DOT_TILES", "gather", "edge_dots", "missing"):
        monkeypatch.setattr(cuda, name, getattr(cpu, name))
    start_afresh(monkeypatch, "cuda")
    seen = []
    plant(monkeypatch, "cuda", "forward", lambda call, out: seen.append(len(out)))
    return seen


@pytest.fixture
def wrong(monkeypatch):
    plant(monkeypatch, "cuda", "forward", lambda call, out: out.mul_(1.001))


@pytest.fixture(params=["cpu", "reference"])
def successor(request, monkeypatch):
    if request.param == "reference":
        monkeypatch.setattr(cpu, "missing", lambda device_type: "it was not built")
    return request.param


class Attend(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.graph = Graph.from_edge_index(random_edges(NODES, NODES, 30), NODES)

    def forward(self, x, dropout=0.0):
        return fastgat.gat_attention(x, x[..., 0], x[..., 1], self.graph, dropout=dropout)


@pytest.fixture
def attend():
    return Attend()


@pytest.fixture
def x():
    return torch.randn(NODES, 2, 4, requires_grad=True)


def step(function, x):
    out = function(x)
    return out, *(torch.autograd.grad(out, x, x.detach().cos()) if out.requires_grad else ())


def by_reference(attend, x):
    with fastgat.use_backend("reference"):
        return step(attend, x)


def test_each_variant_is_checked_once(launches, attend, x):
    attend(x, 0.1)
    assert len(launches) > 1 and launches[-1] == NODES
    launches.clear()
    Attend()(x, 0.2)
    assert launches == [NODES]
    attend(x.double(), 0.2)
    assert len(launches) > 2


def test_the_check_draws_none_of_the_users_random_numbers(attend, x):
    found = []
    for _ in range(2):
        torch.manual_seed(1)
        found.append((attend(x, 0.5), torch.get_rng_state()))
    torch.testing.assert_close(*found, atol=0, rtol=0)


def test_after_a_failure_the_next_backend_takes_over_with_one_warning(wrong, successor, attend, x, launches):
    with pytest.warns(RuntimeWarning, match=FAILED):
        torch.testing.assert_close(step(attend, x), by_reference(attend, x))
    launches.clear()
    attend(x), attend(x.double())
    assert not launches and fastgat.backends.default_backend("cpu") == successor
    assert "failed its self-check" in fastgat.backends.backend_status()["cuda"]


@pytest.mark.parametrize("is_failure_known", [False, True])
@pytest.mark.parametrize("by_variable", [False, True])
def test_a_named_backend_raises_in_every_call(wrong, attend, x, monkeypatch, by_variable, is_failure_known):
    if is_failure_known:
        with pytest.warns(RuntimeWarning):
            attend(x)
    monkeypatch.setenv("FASTGAT_BACKEND", "cuda" * by_variable)
    with contextlib.nullcontext() if by_variable else fastgat.use_backend("cuda"):
        for _ in range(2):
            with pytest.raises(RuntimeError, match=FAILED):
                attend(x)


def raising(error):
    def spoil(call, out):
        raise error

    return spoil


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (raising(OSError("no ptxas")), "OSError: no ptxas"),
        (lambda call, out: out[3].fill_(torch.nan), "of nan"),
    ],
)
def test_an_exception_or_nan_is_a_failure(monkeypatch, attend, x, spoil, words):
    plant(monkeypatch, "cuda", "forward", spoil)
    with pytest.warns(RuntimeWarning, match=words):
        torch.testing.assert_close(step(attend, x), by_reference(attend, x))


def test_a_lack_of_memory_is_no_verdict(attend, x, launches):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        plant(patch, "cuda", "forward", raising(torch.OutOfMemoryError()))
        attend(x)
    attend(x)
    assert launches[-1] == NODES


class Spy(TorchFunctionMode):
    """It fails on the check's float64."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        assert getattr(result, "dtype", None) != torch.float64
        return result


class DispatchSpy(TorchDispatchMode):
    __torch_dispatch__ = Spy.__torch_function__


def inside(context):
    def wrap(attend, x):
        with context():
            return step(attend, x)

    return wrap


def refuse_float64(tensor):
    assert tensor.dtype != torch.float64
    return tensor


def in_backward(attend, x):
    found, leaf = [], torch.ones((), requires_grad=True)
    leaf.register_hook(lambda grad: found.append(attend(x.detach())))
    (2 * leaf).backward()
    return found


def on_threads(attend, x):
    with ThreadPoolExecutor(4) as pool:
        return [out for out, _ in pool.map(step, [attend] * 4, [x] * 4)][-1:]


def reentrant(attend, x):
    (out := checkpoint(attend, x, use_reentrant=True)).backward(x.detach().cos())
    return out, x.grad


SETTINGS = {
    "no_grad": inside(torch.no_grad),
    "inference_mode": inside(torch.inference_mode),
    "autocast": inside(lambda: torch.autocast("cpu", torch.bfloat16)),
    "function mode": inside(Spy),
    "default device": inside(lambda: torch.device("meta")),
    "dispatch mode": inside(DispatchSpy),
    "hooks": inside(lambda: torch.autograd.graph.saved_tensors_hooks(refuse_float64, refuse_float64)),
    "checkpoint": lambda attend, x: step(lambda x: checkpoint(attend, x, use_reentrant=False), x),
    "reentrant checkpoint": reentrant,
    "backward": in_backward,
    "threads": on_threads,
    "compile": lambda attend, x: step(torch.compile(attend, backend="aot_eager", fullgraph=True), x),
    "export": lambda attend, x: step(torch.export.export(attend, (x,)).module(), x),
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_right_kernels_pass_in_any_setting(setting, attend, x, launches):
    found = SETTINGS[setting](attend, x)
    assert launches[0] != NODES and launches[-1] == NODES
    torch.testing.assert_close(tuple(found), by_reference(attend, x)[: len(found)])


@pytest.mark.parametrize("setting", SETTINGS)
def test_wrong_kernels_fail_in_any_setting(setting, wrong, successor, attend, x):
    with pytest.warns(RuntimeWarning, match=FAILED) as caught:
        found = SETTINGS[setting](attend, x)
    assert sum("self-check" in str(warning.message) for warning in caught) == 1
    torch.testing.assert_close(tuple(found), by_reference(attend, x)[: len(found)])


def test_what_launches_no_kernel_checks_none(attend, x, launches):
    torch.export.export(attend, (x,))
    torch.func.grad(lambda x: attend(x).sum())(x)
    assert not launches


def test_a_checkpoint_repeats_what_ran_before_a_later_failure(monkeypatch, attend, x):
    plant(monkeypatch, "cuda", "forward", lambda call, out: out.mul_(1 + (out.dtype == torch.float64)))
    monkeypatch.setattr(cpu, "missing", lambda device_type: "it was not built")

    def both(x):
        return attend(attend(x).double()).float()

    with pytest.warns(RuntimeWarning, match=FAILED):
        found = step(lambda x: checkpoint(both, x, use_reentrant=False), x)
    torch.testing.assert_close(found, by_reference(both, x))


@pytest.mark.parametrize("is_right", [False, True])
def test_the_report_of_accelerate_counts_the_users_call_alone(request, monkeypatch, is_right):
    conv = pytest.importorskip("torch_geometric.nn").GATConv(4, 4)
    monkeypatch.setattr(cpu, "missing", lambda device_type: "it was not built")
    if not is_right:
        request.getfixturevalue("wrong")
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        fastgat.accelerate(conv, verbose=False)(torch.randn(NODES, 4), random_edges(NODES, NODES, 30))
    assert [row[1:3] for row in fastgat.fusion_report(conv)] == [(int(is_right), int(not is_right))]


def test_a_cuda_graph_is_not_disturbed_and_the_check_comes_later(monkeypatch):
    gpu, trials, state = torch.device("cuda:0"), [], SimpleNamespace(is_capturing=True, sync_mode=2)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: state.is_capturing)
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: state.sync_mode)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: setattr(state, "sync_mode", mode))

    def trusted():
        return self_check.trusted("cuda", gpu, "variant", lambda backend: trials.append(state.sync_mode))

    with pytest.warns(RuntimeWarning, match="Run the same step once before"):
        assert trusted() == "cuda" and not trials
    state.is_capturing = False
    assert trusted() == "cuda" and trials == [0] and state.sync_mode == 2


@pytest.mark.parametrize("outcome", ["passed", "failed"])
def test_info_tells_the_outcome(request, capsys, outcome):
    if outcome == "failed":
        request.getfixturevalue("wrong")
    assert main(["info", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["devices"][0]["self_check"] == f"cuda {outcome}"
    assert ("relative error" in str(report["backends"]["cuda"]["reason"])) == (outcome == "failed")
