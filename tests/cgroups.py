"""A folder that looks like /proc and /sys do inside a container."""

_FILES = {
    1: (
        "4:memory:/job\n",
        "memory/job",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "memory.oom_control",
    ),
    2: ("0::/job\n", "job", "memory.max", "memory.current", "memory.events"),
}


class Cgroup:
    def __init__(self, root, version, limit):
        membership, folder, limit_file, usage, events = _FILES[version]
        self.root, self.folder = root, root / "sys/fs/cgroup" / folder
        self.usage, self.events = self.folder / usage, self.folder / events
        self.folder.mkdir(parents=True)
        (root / "proc/self").mkdir(parents=True)
        (root / "proc/self/cgroup").write_text(membership)
        (self.folder / limit_file).write_text(f"{limit}\n")
        self.usage.write_text("0\n")
        self.events.write_text("oom_kill 0\n")
