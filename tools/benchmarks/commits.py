"""Builds of other commits, which are made once and kept under `build/commits`."""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

_ROOT = Path(__file__).resolve().parents[2]


def resolve(name: str) -> str:
    """The full hash, so that a branch that has moved is built again."""
    command = ["git", "rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}"]
    found = subprocess.run(command, cwd=_ROOT, stdout=subprocess.PIPE, text=True)
    if found.returncode:
        raise SystemExit(f"bench: {name!r} is not a commit of {_ROOT}")
    return found.stdout.strip()


def built(commit: str) -> Path:
    """A folder that holds the commit's `kancil` package."""
    folder = _ROOT / "build" / "commits" / f"{commit}-{sys.implementation.cache_tag}"
    if not folder.exists():
        print(f"bench: building {commit[:7]} in {folder}, once", file=sys.stderr)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder.parent) as scratch:
            source, target = Path(scratch, "source"), Path(scratch, "target")
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--root-user-action=ignore"]
            for command in (
                ["git", "clone", "--quiet", "--shared", "--no-checkout", _ROOT, source],
                ["git", "-C", source, "checkout", "--quiet", "--detach", commit],
                [*pip, "--no-deps", "--target", target, source],
            ):
                if subprocess.run(command).returncode:
                    raise SystemExit(f"bench: cannot build {commit[:7]}")
            target.rename(folder)
    return folder
