"""Every example in the manual and the docstrings runs, and every public name is explained."""

import ast
import doctest
import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import stook
from stook.core.inspection import Plan
from stook.indexing.at import Selection
from stook.torch import torch_scatter

ROOT = Path(__file__).parent.parent
PACKAGE = Path(stook.__file__).parent
MODULES = [stook, *(getattr(stook, name) for name in stook._SUBPACKAGES), torch_scatter]
RETURNED = [Plan, Selection]  # by public functions; users call their methods, but never make one


def is_private(name):
    return name.startswith("_") and name != "__array_namespace_info__"


def is_ours(value):
    return callable(value) and getattr(value, "__module__", "").startswith("stook")


def public_names(module):
    """Every function and class that the module offers, whether or not `__all__` lists it."""
    for name in {*dir(module), *(["SparseAdam"] if module is stook.torch else [])}:
        value = getattr(module, name)
        if is_ours(value) and value.__module__ != "stook.core.public" and not is_private(name):
            yield f"{module.__name__}.{name}", value


def members(name, cls):
    for member in dir(cls):
        value = getattr(cls, member)
        if not is_private(member) and is_ours(getattr(value, "fget", value)):
            yield f"{name}.{member}", value


def public_objects():
    found = {name: value for module in MODULES for name, value in public_names(module)}
    classes = {name: value for name, value in found.items() if inspect.isclass(value)}
    for name, cls in (classes | {cls.__name__: cls for cls in RETURNED}).items():
        found.update(members(name, cls))
    return dict(sorted(found.items()))


def other_docstrings(known):
    """Those with examples anywhere in the source, which is read rather than imported."""
    for path in sorted(PACKAGE.rglob("*.py")):
        if ">>> " not in (source := path.read_text()):
            continue
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                text = ast.get_docstring(node) or ""
                example = text.partition(">>> ")[2].partition("\n\n")[0]
                if example not in known:
                    yield f"{path.relative_to(PACKAGE)}:{getattr(node, 'name', '')}", text


PUBLIC = public_objects()
TEXTS = {name: inspect.cleandoc(value.__doc__ or "") for name, value in PUBLIC.items()}
TEXTS.update(other_docstrings(known="".join(TEXTS.values())))
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
TEXTS.update({str(path.relative_to(ROOT)): path.read_text() for path in PAGES})


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")
@pytest.mark.parametrize("name", [name for name, text in TEXTS.items() if ">>> " in text])
def test_examples(name, threads, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # some write files
    names = {"np": np, "stook": stook}
    test = doctest.DocTestParser().get_doctest(TEXTS[name], names, name, name, 0)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    outcome = runner.run(test, clear_globs=False)  # torch.compile removes its own globals later
    assert outcome.attempted > 0
    assert outcome.failed == 0


def faults_of(value, text):
    if not text:
        yield "no docstring"
    if isinstance(value, property):
        return
    if ">>> " not in text:
        yield "no example"
    if value is not stook.sparse.SparseArray:  # only `stook.sparse`'s functions make one
        section = re.split(r"^(?:Args|Attributes):$", text, flags=re.MULTILINE)[1:]
        explained = re.findall(r"^    \*{0,2}(\w+): \S", "".join(section), re.MULTILINE)
        wanted = [p for p in inspect.signature(value).parameters if p != "self" and p[0] != "_"]
        if explained != wanted:
            yield f"explains {explained}, but takes {wanted}"


def test_every_public_name_has_an_example_and_explains_its_parameters():
    assert {"stook.take", "stook.Array.size", "stook.array_api.acos"} < PUBLIC.keys()
    faults = {name: list(faults_of(value, TEXTS[name])) for name, value in PUBLIC.items()}
    assert {name: own for name, own in faults.items() if own} == {}


def test_the_reference_lists_every_name():
    """The other modules' pages take whole modules; this one sorts its names by topic."""
    listed = re.findall(r"^::: stook\.(\w+)$", TEXTS["docs/reference/stook.md"], re.MULTILINE)
    assert sorted(listed) == stook.__all__
