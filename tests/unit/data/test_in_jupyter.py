"""DuckDB behaves differently where it finds itself in a notebook, which it decides once, at import."""

import subprocess
import sys

import pytest

from martlet.models.data import database

PROGRAM = """
import runpy, sys, types
if sys.argv[2] == "jupyter":
    shell = types.SimpleNamespace(config={"IPKernelApp": {}})
    sys.modules["IPython"] = types.SimpleNamespace(get_ipython=lambda: shell)
    sys.modules["ipywidgets"] = None
import duckdb
database = runpy.run_path(sys.argv[1])
with database["connect"]() as private:
    for connection in (private, database["parser"]()):
        print(connection.sql("SELECT current_setting('enable_progress_bar')").fetchall()[0][0])
"""


@pytest.mark.parametrize("place", ["jupyter", "prompt"])
def test_connections_open_without_a_progress_bar(place):
    command = [sys.executable, "-c", PROGRAM, database.__file__, place]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.stdout.split() == ["False", "False"], process.stderr
