"""The free memory, read from files that are laid out as Linux's are."""

import pytest

from slimskip.backends import allocator, host_memory
from slimskip.conversion.steering import SteadyFigure

MIB = 2**20
LIMITS = "Max data size   {}   unlimited   bytes\nMax address space   {}   unlimited   bytes\n"
SYSTEM = {
    "proc/meminfo": "MemTotal: 9000000 kB\nMemFree: 1024 kB\nMemAvailable: 4096000 kB\n",
    "proc/self/cgroup": "4:memory:/jobs/own\n3:cpu,cpuacct:/\n0::/jobs/own\n",
    "proc/self/limits": LIMITS.format("unlimited", "unlimited"),
    "proc/self/status": "VmSize:\t 307200 kB\nVmData:\t 102400 kB\n",
}


def version_2(folder, most, high="max"):
    files = {"max": most, "high": high, "current": 500 * MIB, "stat": f"inactive_file {50 * MIB}"}
    return {f"cgroup/{folder}/memory.{name}": text for name, text in files.items()}


def version_1(folder, most):
    stat = f"inactive_file 1\ntotal_inactive_file {50 * MIB}"
    files = {"limit_in_bytes": most, "usage_in_bytes": 500 * MIB, "stat": stat}
    return {f"cgroup/memory/{folder}/memory.{name}": text for name, text in files.items()}


@pytest.mark.parametrize(
    ("files", "mebibytes"),
    [
        ({}, 4000),
        (version_2("jobs/own", "max"), 4000),
        (version_2("jobs/own", 1000 * MIB), 550),
        (version_2("jobs/own", 1000 * MIB, high=900 * MIB), 450),
        (version_2("jobs/own", 1000 * MIB) | version_2("jobs", 700 * MIB), 250),
        (version_2(".", 100 * MIB), 0),
        (version_1("jobs/own", 2**63 - 4096), 4000),
        (version_1(".", 800 * MIB), 350),  # a container sees its own cgroup as the root
        ({"proc/self/limits": LIMITS.format(1000 * MIB, "unlimited")}, 900 + 8),
        ({"proc/self/limits": LIMITS.format(1000 * MIB, 1000 * MIB)}, 700 + 8),
    ],
)
def test_the_tightest_limit_counts(files, mebibytes, tmp_path, monkeypatch):
    for name, text in (SYSTEM | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}")
    monkeypatch.setattr(host_memory, "PROC", tmp_path / "proc")
    monkeypatch.setattr(host_memory, "CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(allocator, "hole_bytes", lambda: 8 * MIB)
    monkeypatch.setattr(allocator, "map_most_blocks", lambda: None)
    assert host_memory.free_bytes() == mebibytes * MIB


def test_a_figure_falls_at_once_ignores_noise_and_rises_when_memory_stays_free():
    steady = SteadyFigure()
    readings = [1000, 1100, 600, 590, 610, 2000, 600, *[2000] * 8]
    assert list(map(steady.follow, readings)) == [1000, 1000, *[570] * 12, 2000]
