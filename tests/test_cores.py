import os

import pytest
from helpers import write

from hf_multifile import cores


@pytest.mark.parametrize(
    "visible, ranks, membership, files, expected",
    [
        (200, None, "", {}, 200),
        (12, None, "", {}, 12),
        (200, "8", "", {}, 25),
        (25, "8", "", {}, 25),  # each rank is bound to its own
        (64, "8", "", {}, 8),
        (200, "0", "", {}, 200),
        (200, "1000", "", {}, 1),
        (200, None, "0::/", {"cpu.max": "max 100000"}, 200),
        (200, None, "0::/", {"cpu.max": "250000 100000"}, 3),
        (2, None, "0::/", {"cpu.max": "800000 100000"}, 2),
        (200, "4", "0::/pod/job", {"pod/cpu.max": "1600000 100000", "pod/job/cpu.max": "max 100000"}, 4),
        (200, None, "4:cpu,cpuacct:/x", {"cpu,cpuacct/cpu.cfs_quota_us": "6", "cpu,cpuacct/cpu.cfs_period_us": "1"}, 6),
        (200, None, "4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 200),
    ],
)
def test_the_default_on_a_machine_of_200_cores(visible, ranks, membership, files, expected, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "cpu_count", lambda: 200)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(visible)), raising=False)
    monkeypatch.setattr(cores, "_CGROUPS", tmp_path / "groups")
    monkeypatch.setattr(cores, "_MEMBERSHIP", tmp_path / "membership")
    write(tmp_path / "membership", membership)
    for name, content in files.items():
        write(tmp_path / "groups" / name, content + "\n")
    if ranks:
        monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    assert cores.own_cores() == expected
