"""Two ranks in two network namespaces, joined by a virtual cable."""

import json
import os
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from graph.twins import arrays, assert_same
from server import job
from server.processes import run

ADDRESSES = "10.77.0.1", "10.77.0.2"
PREFIX = f"kancil-{os.getpid()}-"


def ip(*arguments):
    done = run("ip", *arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def hosts():
    first, second = names = [PREFIX + address for address in ADDRESSES]
    if not shutil.which("ip") or run("ip", "netns", "add", first).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    try:
        ip("netns", "add", second)
        ip("-n", first, "link", "add", "wire", "type", "veth", "peer", "wire", "netns", second)
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for link in ("wire", "lo"):
                ip("-n", name, "link", "set", link, "up")
        # MPI cannot start on a link until its automatic IPv6 address is ready.
        for name in names:
            for _ in range(100):
                shown = ip("-n", name, "address", "show", "wire")
                if "inet6" in shown and "tentative" not in shown:
                    break
                time.sleep(0.1)
        yield names
    finally:
        for name in names:
            run("ip", "netns", "delete", name)


def test_ranks_on_two_hosts_match_one_process(hosts, tmp_path):
    # It stands in for rsh: its arguments are a host and a command.
    shell = tmp_path / "shell"
    shell.write_text(f'#!/bin/sh\nhost=$1\nshift\nexec ip netns exec {PREFIX}$host sh -c "$*"\n')
    shell.chmod(0o755)
    done = run(
        *("ip", "netns", "exec", hosts[0], Path(sys.executable).with_name("mpiexec")),
        *("-launcher", "rsh", "-launcher-exec", shell, "-iface", "wire"),
        *("-hosts", ",".join(ADDRESSES), "-n", "2"),
        *(sys.executable, "-m", "server.job", "training", tmp_path),
        MPIR_CVAR_NOLOCAL="1",
        MPIR_CVAR_CH4_NETMOD="ofi",
        FI_PROVIDER="tcp",
        FI_TCP_IFACE="wire",
    )
    assert done.returncode == 0, done.stdout + done.stderr
    first, second = (dict(np.load(tmp_path / f"{rank}.npz")) for rank in range(2))
    assert_same(first, arrays(job.training()), 1e-5)
    assert_same(second, first)
    # Every step of the four runs sends at least the second convolution's weight gradient.
    (wire,) = json.loads(ip("-n", hosts[0], "-json", "-statistics", "link", "show", "wire"))
    assert wire["stats64"]["tx"]["bytes"] > 4 * job.STEPS * (8 * 4 * 9 * 4)
