"""The rules of docs/architecture.md."""

import ast
import inspect
import re
import runpy
from collections import Counter
from pathlib import Path

import pytest

import tiletwin as tw
from tiletwin._ops.catalogue import every_op

ROOT, PACKAGE = Path(__file__).parents[1], Path(tw.__file__).parent
TABLE = re.findall(
    r"^\| (`.*?) \|",
    (ROOT / "docs/architecture.md").read_text().partition("## Layers")[2].partition("\n## ")[0],
    re.MULTILINE,
)
ORDER = [name for row in TABLE for name in re.findall(r"`(\w+)`", row)]


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "tiletwin":
            yield from node.module.split(".")[1:2] or (alias.name for alias in node.names)


def test_imports_point_down():
    upward = []
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        if not part.startswith("__"):
            upward += [(path, name) for name in imported_parts(path) if ORDER.index(name) < ORDER.index(part)]
    assert upward == []


def test_few_places_ask_for_a_devices_family():
    asking = re.compile(r"isinstance\(.*\b(Matrix|Tensix|Ipu)(Device|Chip)|\._family (==|!=|in|not in) ")
    places = [
        path for path in PACKAGE.rglob("*.py") for line in path.read_text("utf-8").splitlines() if asking.search(line)
    ]
    assert len([path for path in places if "_families" not in path.parts]) <= 5, places


def test_no_two_classes_share_a_name():
    paths = PACKAGE.rglob("*.py")
    names = Counter(name for path in paths for name in re.findall(r"(?m)^class (\w+)", path.read_text("utf-8")))
    assert [name for name, count in names.items() if count > 1] == []


def test_every_op_is_public():
    assert every_op().keys() <= set(dir(tw))


@pytest.mark.parametrize("name", [name for name in dir(tw) if name != "__version__"])
def test_help_states_the_contract_and_every_keyword(name):
    value = getattr(tw, name)
    assert value.__doc__
    assert not value.__doc__.startswith(f"{name}(")
    if inspect.isfunction(value):
        keywords = [x.name for x in inspect.signature(value).parameters.values() if x.kind == x.KEYWORD_ONLY]
        assert [key for key in keywords if not re.search(rf"\b{key}\b", value.__doc__)] == []


def test_the_python_reference_is_current():
    script = runpy.run_path(ROOT / "scripts/make_api_page.py")
    assert script["PAGE"].read_text("utf-8") == script["page"](), "Run scripts/make_api_page.py."
