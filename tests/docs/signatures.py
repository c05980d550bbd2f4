"""The signatures on the API page. `python -m tests.docs.signatures` writes them again from the code.

The page has a section for each public module, whose `text` block is generated. Its prose is left alone.
"""

import importlib
import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import fastgat
from tests.release import api

PAGE = Path(__file__).parents[2] / "docs" / "api.md"
MODULES = [f"fastgat{suffix}" for suffix in (*api.MODULES, ".data", ".sampling", ".graph.cache")]
# The public names of a module that has no `__all__`.
_NAMES = {"fastgat.graph.cache": ["clear"]}
_WIDTH = 110


def block_of(module: str, page: str) -> re.Match[str]:
    """The module's block on the page, as group 1."""
    found = re.search(rf"^## `{re.escape(module)}`\n(?:(?!## ).*\n)*?```text\n((?:.*\n)*?)```", page, re.M)
    assert found, f"{PAGE.name} needs a section for {module}, with a text block"
    return found


def listing(module_name: str) -> str:
    """The module's public names, less those that the section of `fastgat` itself shows."""
    module, lines = importlib.import_module(module_name), []
    for name in _NAMES.get(module_name) or module.__all__:
        thing = getattr(module, name)
        if inspect.ismodule(thing) or (module is not fastgat and thing is getattr(fastgat, name, None)):
            continue
        lines += _class_lines(name, thing) if inspect.isclass(thing) else [_call(name, thing)]
    return "".join(textwrap.fill(line, _WIDTH, subsequent_indent=" " * 8) + "\n" for line in lines)


def _call(name: str, function: Callable[..., Any]) -> str:
    words = [word for word in api.parameters(function) if word != "self"]
    # `parameters` puts a star before every keyword-only parameter, and Python only before the first.
    before, star, after = ", ".join(words).partition("*, ")
    return f"{name}({before}{star}{after.replace('*, ', '')})"


def _class_lines(name: str, kind: type) -> Iterator[str]:
    fields = [*getattr(kind, "__dataclass_fields__", ()), *getattr(kind, "_fields", ())]
    # Records are made by fastgat, and a drop-in's constructor is that of the installed library.
    yield name if fields or hasattr(kind, "_stock") else _call(name, kind)
    members = _members(kind, fields)
    methods = [member for member in members if inspect.isfunction(getattr(kind, member, None))]
    yield from (_call(f"    .{member}", getattr(kind, member)) for member in methods)
    if attributes := [f".{member}" for member in members if member not in methods]:
        yield f"    {', '.join(attributes)}"


def _members(kind: type, fields: list[str]) -> list[str]:
    """What fastgat defines, less what only torch or PyG calls, and less what a subclass has from `Graph`."""
    hidden = {"extra_repr", "inspector"}
    if fastgat.Graph in kind.__bases__:
        hidden |= {*vars(fastgat.Graph), *fastgat.Graph.__dataclass_fields__}
    owners = [owner for owner in reversed(kind.__mro__) if owner.__module__.startswith("fastgat")]
    names = dict.fromkeys([*fields, *(name for owner in owners for name in vars(owner))])
    return [name for name in names if not name.startswith("_") and name not in hidden]


def main() -> None:
    from fastgat.bench.contenders.dgl import import_dgl

    import_dgl()
    page = PAGE.read_text(encoding="utf-8")
    for module in MODULES:
        start, end = block_of(module, page).span(1)
        page = page[:start] + listing(module) + page[end:]
    PAGE.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()
