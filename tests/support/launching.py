"""What a test needs before it can start a Horovod job."""

import importlib.util
import subprocess
from pathlib import Path

import pytest

LOOPBACK = Path(__file__).parents[2] / "tools" / "loopback.sh"


def require_horovod():
    if not importlib.util.find_spec("horovod"):
        pytest.skip("Horovod is not installed: run `make horovod`")
    if (probe := subprocess.run([LOOPBACK, "true"], capture_output=True, text=True)).returncode:
        pytest.skip(f"There is no loopback-only network namespace to be had: {probe.stderr}")
