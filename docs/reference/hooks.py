"""For `make docs`: the docstrings as `help()` shows them, and the files that lie outside docs/."""

import inspect
import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parents[2]
EXAMPLE = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)


class Docstrings(griffe.Extension):
    """Griffe reads the source, but these packages complete their docstrings when imported."""

    COMPLETED = ("stook.array_api.", "stook.torch.torch_scatter.")

    def on_instance(self, *, obj, **kwargs):
        if obj.path.startswith(self.COMPLETED) and obj.parent.is_module and not obj.is_module:
            obj = _as_imported(obj)
        if obj.docstring:
            obj.docstring.value = EXAMPLE.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)


def _as_imported(obj):
    value = getattr(griffe.dynamic_import(obj.parent.path), obj.name, None)
    if not (inspect.isfunction(value) and value.__doc__):
        return obj
    if obj.is_attribute:  # made from a table
        kind = griffe.ParameterKind.positional_only
        parameters = [
            griffe.Parameter(name, annotation="ArrayLike[Kind]", kind=kind)
            for name in inspect.signature(value).parameters
        ]
        function = griffe.Function(
            obj.name, parameters=griffe.Parameters(*parameters), returns="Kind"
        )
        obj.parent.set_member(obj.name, obj := function)
    obj.docstring = griffe.Docstring(value.__doc__, parent=obj, parser="google")
    return obj


def on_files(files, config):
    for name in ("README.md", "CHANGELOG.md"):
        text = re.sub(r"\]\((?!\w+:|#)", "](../", (ROOT / name).read_text())  # as if in docs/
        files.append(File.generated(config, name.lower(), content=text))
    for path in ROOT.glob("examples/*.py"):
        page, text = f"examples/{path.stem}.md", f"# {path.name}\n```python\n{path.read_text()}```"
        files.append(
            File.generated(config, page, content=text, inclusion=InclusionLevel.NOT_IN_NAV)
        )


def on_page_markdown(markdown, **kwargs):
    """Links that work in the repository, pointed at the pages that `on_files` adds."""
    markdown = markdown.replace("](../docs/", "](")
    markdown = re.sub(r"\]\(\.\./(README|CHANGELOG)", lambda m: f"]({m[1].lower()}", markdown)
    return re.sub(r"\]\(\.\./(examples/\w+)\.py", r"](\1.md", markdown)
