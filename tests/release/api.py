"""The public names and their signatures. `python -m tests.release.api` adds new ones to public_api.json."""

import dataclasses
import importlib
import inspect
import json
from pathlib import Path

from fastgat import Graph
from fastgat.data import GraphData
from fastgat.sampling import Batch
from tests.release import commands

PINNED = Path(__file__).with_name("public_api.json")
MODULES = ["", ".nn", ".testing", ".distributed", ".compat.pygat", ".compat.pyg", ".compat.dgl"]


def parameters(function):
    """As they would be written: `*` stands before the keyword-only ones."""
    signature = inspect.signature(function)
    words = []
    for p in signature.parameters.values():
        default = (
            "" if p.default is p.empty else f"={getattr(p.default, '__name__', None) or repr(p.default)}"
        )
        prefix = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**", p.KEYWORD_ONLY: "*, "}.get(p.kind, "")
        words.append(f"{prefix}{p.name}{default}")
    return words


def describe(suffix):
    """{name: its parameters, or [] for what is not called}."""
    module, found = importlib.import_module(f"fastgat{suffix}"), {}
    for name in module.__all__:
        thing = getattr(module, name)
        if inspect.ismodule(thing):
            continue
        # A Graph or a Shard is made by functions, and its constructor is private.
        found[name] = [] if name in ("Graph", "Shard") else parameters(thing)
        for owner in thing.__mro__ if inspect.isclass(thing) else ():
            for member in vars(owner) if owner.__module__.startswith("fastgat") else ():
                if not member.startswith("_"):
                    value = getattr(thing, member)
                    found[f"{name}.{member}"] = parameters(value) if inspect.isfunction(value) else []
    return found


def records():
    """{type and member: its place or default} for what fastgat returns, whose fields no signature shows."""
    found = {f"Batch.{name}": [str(place)] for place, name in enumerate(Batch._fields)}
    found["Batch.to"] = parameters(Batch.to)
    for field in dataclasses.fields(GraphData):
        found[f"GraphData.{field.name}"] = (
            [] if field.default is dataclasses.MISSING else [repr(field.default)]
        )
    public = (field.name for field in dataclasses.fields(Graph) if not field.name.startswith("_"))
    return found | {f"Graph.{name}": [] for name in public}


OTHER_SECTIONS = {
    "commands": commands.flags,
    "records": records,
    "defaults": commands.defaults,
    "json keys": commands.json_keys,
    "environment": commands.variables,
}


if __name__ == "__main__":
    from fastgat.bench.contenders.dgl import import_dgl

    import_dgl()
    record = {f"fastgat{suffix}": describe(suffix) for suffix in MODULES}
    record |= {section: find() for section, find in OTHER_SECTIONS.items()}
    sections = (
        f' "{section}": {{\n' + ",\n".join(f'  "{k}": {json.dumps(v)}' for k, v in names.items()) + "\n }"
        for section, names in record.items()
    )
    PINNED.write_text("{\n" + ",\n".join(sections) + "\n}\n", encoding="utf-8")
