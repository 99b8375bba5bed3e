"""E2E_EXEC runs a command on a login node of two or more nodes, which see this checkout at the same path."""

import re

import pytest

from e2e.conftest import command
from tests.lab.processes import BIN, until


@pytest.fixture
def login():
    run = command("E2E_EXEC")
    return lambda *argv, **options: run(
        "sh", "-c", f'export PATH={BIN}:$PATH PTLAUNCH_JOIN_TIMEOUT=30; exec "$@" 2>&1', "-", *argv, **options
    )


@pytest.mark.parametrize(
    ("starter", "local_ranks"),
    [
        ("srun -N2 ptlaunch --nproc-per-node=2", [0, 1, 0, 1]),
        ("srun -N2 -n4 --ntasks-per-node=2 --overcommit ptlaunch", [0, 1, 0, 1]),
        ("mpirun --allow-run-as-root --oversubscribe --bind-to none -np 3 ptlaunch", [0, 1, 2]),
    ],
)
def test_the_example_trains_with_the_right_ranks(login, tmp_path, starter, local_ranks):
    output = login(*starter.split(), "examples/train.py", "--steps=5", f"--checkpoint={tmp_path}/model.pt")
    expected = [(str(rank), str(len(local_ranks)), str(local)) for rank, local in enumerate(local_ranks)]
    assert sorted(re.findall(r"rank (\d) of (\d) \(local rank (\d)\)", output)) == expected
    assert "training finished" in output and "warning[" not in output


def test_scancel_stops_the_batch_example_cleanly(login, tmp_path):
    log, train = tmp_path / "log", ["--steps=99999", "--step-seconds=0.02", f"--checkpoint={tmp_path}/model.pt"]
    job = login("sbatch", "--parsable", f"--output={log}", "examples/train.sbatch", *train).strip()
    try:
        until(lambda: log.exists() and "step 50" in log.read_text(), log.read_text)
    finally:
        login("scancel", job)
    until(lambda: job not in login("squeue", "--noheader", "--format=%i").split())
    text = log.read_text()
    assert len(re.findall(r"rank \d stops after step", text)) == text.count("error[terminated]") == 2, text
    assert "Traceback" not in text
