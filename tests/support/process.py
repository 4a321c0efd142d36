"""Running a function of a support module in a process that has seen nothing else."""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
_CALL = """
import importlib, pickle, sys
module, name, arguments = pickle.load(open(sys.argv[1], "rb"))
result = getattr(importlib.import_module(module), name)(*arguments)
pickle.dump(result, open(sys.argv[1], "wb"))
"""


def in_new_process(function, *arguments):
    paths = [str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    with tempfile.TemporaryDirectory() as folder:
        job = Path(folder, "job")
        job.write_bytes(pickle.dumps((function.__module__, function.__name__, arguments)))
        done = subprocess.run(
            [sys.executable, "-c", _CALL, job], env=environment, text=True, capture_output=True
        )
        assert done.returncode == 0, done.stderr[-4000:]
        return pickle.loads(job.read_bytes())
