"""Machines described by the files that Linux would show under a root folder."""


def write(root, path, text):
    (root / path).parent.mkdir(parents=True, exist_ok=True)
    (root / path).write_text(f"{text}\n")


def machine(root, sockets, cores, smt=2):
    """Numbered as Linux does: first one CPU of every core, then their siblings. Gives all CPUs."""
    total, system = sockets * cores, "sys/devices/system"
    for cpu in range(total * smt):
        siblings = ",".join(str(cpu % total + i * total) for i in range(smt))
        write(root, f"{system}/cpu/cpu{cpu}/topology/thread_siblings_list", siblings)
    for node in range(sockets):
        firsts = [node * cores + i * total for i in range(smt)]
        spans = ",".join(f"{first}-{first + cores - 1}" for first in firsts)
        write(root, f"{system}/node/node{node}/cpulist", spans)
    return frozenset(range(total * smt))


def cgroup(root, version, group="/", shown="/"):
    """Gives the folder where the tree is mounted."""
    name, kind = (
        ("0:", "cgroup2 cgroup2 rw")
        if version == 2
        else ("3:cpu,memory", "cgroup cgroup rw,cpu,memory")
    )
    write(root, "proc/self/cgroup", f"{name}:{group}")
    write(root, "proc/self/mountinfo", f"36 27 0:32 {shown} /sys/fs/cgroup rw shared:9 - {kind}")
    return root / "sys/fs/cgroup"
