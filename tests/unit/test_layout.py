"""Data flows one way, and private APIs stay in one module."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[2]
ORDER = ["schema", "data", "core", "inputs", "blocks", "outputs", "saving", "training", "retrieval", "zoo"]


def imports(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    yield path, ".".join(filter(None, [getattr(node, "module", None), alias.name]))


def test_a_folder_imports_only_from_those_before_it():
    assert {path.parent.name for path in (ROOT / "models").glob("*/__init__.py")} == set(ORDER)
    for position, folder in enumerate(ORDER):
        for path, name in imports(f"models/{folder}"):
            if name.startswith("martlet.models"):
                assert name.split(".")[2] in ORDER[: position + 1], path


def test_embeddings_know_nothing_of_models_and_schemas_nothing_of_tensorflow():
    assert not [path for path, name in imports("embeddings") if name.startswith("martlet.models")]
    foreign = ("tensorflow", "keras")
    assert not [path for path, name in imports("models/schema") if name.split(".")[0] in foreign]


def test_private_modules_are_imported_in_one_place():
    found = [*imports("embeddings"), *imports("models")]
    private = {path.name for path, name in found if name.startswith(("keras.src", "tensorflow.python"))}
    assert private == {"internals.py"}
