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


def start(function, *arguments, job, **options):
    job.write_bytes(pickle.dumps((function.__module__, function.__name__, arguments)))
    paths = [str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    return subprocess.Popen([sys.executable, "-c", _CALL, job], env=environment, text=True, **options)


def in_new_process(function, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        job = Path(folder, "job")
        process = start(function, *arguments, job=job, stderr=subprocess.PIPE)
        _, errors = process.communicate()
        assert process.returncode == 0, errors[-4000:]
        return pickle.loads(job.read_bytes())
