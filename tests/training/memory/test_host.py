"""How much host memory a run may pin, on made-up machines."""

import pytest

from liger_models.training.memory import host

MIB = 2**20


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"memory.max": 60 * MIB}, 20),  # Docker
        ("4:memory:/docker/a\n0::/", {"memory/memory.limit_in_bytes": 60 * MIB}, 20),
        ("0::/slurm/job/step", {"slurm/job/memory.max": 30 * MIB, "slurm/job/step/memory.max": "max"}, 10),
        ("5:cpu:/other\n4:memory:/job/step", {"memory/job/memory.limit_in_bytes": 30 * MIB}, 10),
        ("0::/mine", {"other/memory.max": 3 * MIB}, 50),  # other jobs have taken the rest of the machine
    ],
)
def test_ranks_share_what_their_job_may_have(groups, files, expected, tmp_path, monkeypatch):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files |= {"proc/self/cgroup": groups, "proc/meminfo": "MemFree:  1024 kB\nMemAvailable:   102400 kB"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(host, "ROOT", tmp_path)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert host.host_bytes() == expected * MIB // 2
