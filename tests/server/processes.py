"""Runs code in processes of its own."""

import os
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parents[1]


def environment(**variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("OMP_")}
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    return inherited | {"PYTHONPATH": path, "OMP_WAIT_POLICY": "passive"} | variables


def run(*command, **variables):
    env = environment(**variables)
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)


def python(code, **variables):
    """What it prints."""
    done = run(sys.executable, "-c", code, **variables)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def mpiexec(count, *arguments, options=(), **variables):
    launcher = Path(sys.executable).with_name("mpiexec")
    command = launcher, *options, "-n", str(count), sys.executable, *map(str, arguments)
    return run(*command, **variables)
