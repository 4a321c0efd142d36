"""The manual's code runs, its links lead somewhere, and every public name has a docstring."""

import inspect
import json
import re
from pathlib import Path

import keras
import matplotlib
import pytest
from support.cells import run_cells

import martlet.embeddings as de
import martlet.models as mm

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "notebooks" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", list(filter(python_blocks, PAGES)), ids=lambda page: page.name)
def test_the_blocks_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    blocks = python_blocks(page)
    assert len(blocks) == page.read_text().count("```py"), "Tag a block `python`, at the start of a line."
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    keras.utils.set_random_seed(0)
    run_cells(blocks, page.name)


def test_links_lead_to_files():
    texts = {page: page.read_text() for page in PAGES}
    for path in (ROOT / "notebooks").glob("*.ipynb"):
        texts[path] = "".join(
            line for cell in json.loads(path.read_text())["cells"] for line in cell["source"]
        )
    links = [
        (path, link)
        for path, text in texts.items()
        for link in re.findall(r"\]\(([\w./-]+\.\w+|[\w./-]+/)[#)]", text)
    ]
    assert links
    assert [(path.name, link) for path, link in links if not (path.parent / link).exists()] == []


def public_names():
    """What the packages export, and the methods and properties that Martlet gives those classes."""
    packages = [module for module in vars(mm).values() if inspect.ismodule(module)]
    for module in (*packages, de, de.callbacks):
        for name in getattr(module, "__all__", ()):
            value = getattr(module, name)
            if callable(value) or inspect.ismodule(value):
                yield name, value.__doc__
            if inspect.isclass(value):
                yield from members(value)


def members(kind):
    for owner in (base for base in kind.__mro__ if base.__module__.startswith("martlet.")):
        for name, member in vars(owner).items():
            is_code = inspect.isroutine(member) or isinstance(member, property)
            # An override, such as `call` or `get_config`, is described where it was introduced.
            if is_code and name[0] != "_" and not any(hasattr(base, name) for base in owner.__mro__[1:]):
                yield f"{owner.__name__}.{name}", getattr(owner, name).__doc__


def test_every_public_name_has_a_docstring():
    docstrings = dict(public_names())
    assert {"DLRMModel", "Table.lookup", "Schema.infer", "plot_history"} <= docstrings.keys()
    # A partial or a dataclass without a docstring makes one up.
    made_up = ("partial(", "Create a new function with partial")
    lacking = [
        name for name, text in docstrings.items() if not text or text.startswith((f"{name}(", *made_up))
    ]
    assert not lacking, " ".join(sorted(lacking))
