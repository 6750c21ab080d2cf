"""Writes docs/api.md from the public names' signatures and docstrings."""

import dataclasses
import inspect
import re
from pathlib import Path

import tiletwin as tw
from tiletwin._ops.catalogue import every_op
from tiletwin._ops.op import CONTRACT

PAGE = Path(__file__).parents[1] / "docs/api.md"
HEAD = """# Python reference

`scripts/make_api_page.py` writes this page from what `help()` shows. Whatever is not here is private.
"""
# These mirror other interfaces: the ops, and Tenstorrent's.
UNLISTED = ("reference", "ttnn")


def spelled(name, function):
    """Without annotations, which name private types."""
    parameters = inspect.signature(function).parameters.values()
    bare = [item.replace(annotation=item.empty) for item in parameters if item.name != "self"]
    return f"`{name}{inspect.Signature(bare)}`"


def described(value):
    doc = inspect.getdoc(value) or ""
    return "" if doc.startswith(f"{getattr(value, '__name__', '')}(") else doc  # a dataclass's own


def members(kind):
    if dataclasses.is_dataclass(kind):
        fields = [f"`{item.name}`" for item in dataclasses.fields(kind) if not item.name.startswith("_")]
        yield f"- Fields: {', '.join(fields)}."
    own = (base for base in reversed(kind.__mro__) if base.__module__.startswith("tiletwin"))
    for name, member in {name: x for base in own for name, x in vars(base).items()}.items():
        if not name.startswith("_") and (isinstance(member, property) or callable(getattr(kind, name))):
            title = f"`{name}`" if isinstance(member, property) else spelled(name, getattr(kind, name))
            summary = " ".join(described(getattr(kind, name)).split())
            yield f"- {title}{': ' * bool(summary)}{summary}"


def entry(name, value):
    if inspect.isclass(value):
        parts = [described(value), "\n".join(members(value))]
    else:
        parts = [spelled(name, value), described(value)]
    return "\n\n".join([f"### {name}", *filter(None, parts)])


def is_listed(value):
    return inspect.isclass(value) or inspect.isfunction(value)


def module_section(module, names):
    values = {name: getattr(module, name) for name in names}
    constants = [f"`{name}`" for name, value in values.items() if not is_listed(value) and not inspect.ismodule(value)]
    yield f"## {module.__name__}\n\n{inspect.getdoc(module)}"
    if constants:
        yield f"Constants: {', '.join(constants)}."
    yield from (entry(name, value) for name, value in values.items() if is_listed(value))


def op_section():
    yield f"## Ops\n\nEach also takes `device`, `threads`, `progress` and settings.{CONTRACT.format(client='')}"
    for name, op in sorted(every_op().items()):
        if getattr(tw, name) is op.function:
            yield f"### {name}\n\n{spelled(name, op.reference)}\n\n{op.description}"


def page():
    own = [name for name in dir(tw) if name != "__version__"]
    names = [*own, *(name for name in tw._FRONTENDS if hasattr(tw, name))]
    modules = [value for name in names if inspect.ismodule(value := getattr(tw, name))]
    declared = {op.function for op in every_op().values()}
    sections = [*module_section(tw, [name for name in own if getattr(tw, name) not in declared]), *op_section()]
    for module in sorted(modules, key=lambda module: module.__name__):
        sections += module_section(module, () if module.__name__.endswith(UNLISTED) else module.__all__)
    return re.sub(r" +\n", "\n", "\n\n".join([HEAD.strip(), *sections])) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
