"""What scripts rely on: the commands' defaults and JSON keys, and the environment variables."""

import contextlib
import io
import json
import re
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from fastgat import cli
from fastgat.bench.case import Pairs
from fastgat.cli import bench, check, recipe

ROOT = Path(__file__).parents[2]
# Objects whose keys depend on the machine, on what is installed or on the options.
OPEN = {"not_checked", "entries", "machine.versions"}
# The models and graphs between them use every setting.
RECIPES = ("--model gat", "--model mpnn", "--diffusion walk", "--fanout 2,2")


def _parsers():
    (commands,) = (action for action in cli._build_parser()._actions if action.choices)
    return commands.choices


def flags():
    """{command: its flags}."""
    return {name: sorted(parser._option_string_actions) for name, parser in _parsers().items()}


def defaults():
    """{command and flag: [its default, then its choices]}, and the settings that `train` derives."""
    found = {}
    for command, parser in _parsers().items():
        for action in parser._actions:
            if action.dest != "help":
                name = action.option_strings[0] if action.option_strings else action.dest
                found[f"{command} {name}"] = [str(action.default), *map(str, action.choices or ())]
    found |= {f"bench --{name}": [str(getattr(Pairs, name))] for name in ("batch", "nodes", "density")}
    found["bench without --peers"] = list(bench._DEFAULT_PEERS)
    for options in RECIPES:
        settings = recipe.settings_of(_parsers()["train"].parse_args(options.split()))
        found |= {f"train {options}: {name}": [str(value)] for name, value in settings.items()}
    return found


def save_ring(path):
    node = np.arange(60)
    x = np.eye(3, dtype=np.float32)[node // 20]
    masks = {f"{part}_mask": node % 3 == i for i, part in enumerate(("train", "val", "test"))}
    np.savez(path, edge_index=np.stack([node, (node + 1) % 60]), x=x, y=node // 20, **masks)


def _keys(thing, path=""):
    """The dotted path of every key. A list adds `[]`, and any key of an open object is `*`."""
    if isinstance(thing, list):
        return {key for item in thing for key in _keys(item, f"{path}[]")}
    found = set()
    for key, item in thing.items() if isinstance(thing, dict) else ():
        inner = f"{path}.{'*' if path in OPEN else key}".lstrip(".")
        found |= _keys(item, inner) | (set() if path in OPEN else {inner})
    return found


def json_keys():
    """{command and key: []}, from a small run of each command."""
    found = {}
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(check, "CASES", check.CASES[:1]):
        save_ring(ring := str(Path(folder, "ring.npz")))
        runs = {
            "info": [],
            "check": [],
            "train": [ring, "--epochs", "1", "--checkpoint", f"{ring}.pt"],
            "predict": [f"{ring}.pt", ring, "--out", f"{ring}.csv"],
            "bench": [ring, "--peers", "plain", "--budget", "0", "--no-memory"],
        }
        for command, options in runs.items():
            with contextlib.redirect_stdout(io.StringIO()) as out:
                assert cli.main([command, "--json", *options]) == 0
            found |= {f"{command} {key}": [] for key in sorted(_keys(json.loads(out.getvalue())))}
    return found


def variables():
    """{variable: []} for fastgat's own, and for the others that it reads, at run time or in the build."""
    pattern = r'"((?:FASTGAT|CUDA)_[A-Z_]+)"|environ(?:\.get\(|\[)"(\w+)"'
    sources = [ROOT / "setup.py", *(ROOT / "fastgat").rglob("*.py"), *ROOT.glob("benchmarks/harness/*.py")]
    found = {a or b for path in sources for a, b in re.findall(pattern, path.read_text(encoding="utf-8"))}
    return {name: [] for name in sorted(found)}
