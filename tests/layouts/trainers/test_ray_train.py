import json
import tempfile

import pytest
import torch
from support.driving import cli, index_of, tend
from support.processes import with_only_loopback
from support.saves import flip_bit, snapshot, state_at

LOSSES = [0.5, 0.1, 0.4]


def build(run):
    listed = []
    for number, loss in enumerate(LOSSES):
        (folder := run / f"checkpoint_2026-01-01_10-00-0{number}.000123").mkdir(parents=True)
        torch.save(state_at(number), folder / "state.pt")
        listed.append({"checkpoint_dir_name": folder.name, "metrics": {"loss": loss}})
    (run / "checkpoint_manager_snapshot.json").write_text(json.dumps({"checkpoint_results": listed}))


def train(run):
    states = [state_at(number) for number in range(3)]
    losses = list(LOSSES)

    def loop():
        import ray.train

        for state, loss in zip(states, losses, strict=True):
            with tempfile.TemporaryDirectory() as folder:
                torch.save(state, f"{folder}/state.pt")
                ray.train.report({"loss": loss}, ray.train.Checkpoint.from_directory(folder))

    def fit():
        import ray
        from ray.train import RunConfig
        from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

        ray.init("local", num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
        try:
            DataParallelTrainer(loop, run_config=RunConfig(name=run.name, storage_path=str(run.parent))).fit()
        finally:
            ray.shutdown()

    with_only_loopback(fit)


@pytest.mark.parametrize("save", [build, pytest.param(train, marks=pytest.mark.integration)])
def test_ray_train_is_listed_and_verified_but_only_observed(run, save):
    save(run)
    first, second, third = sorted(path for path in run.glob("checkpoint_2*"))
    (unlisted := run / "checkpoint_2099-01-01_10-00-00.000000").mkdir()
    torch.save(state_at(9), unlisted / "state.pt")
    flip_bit(third / "state.pt")
    before = snapshot(run)
    tend(run, latest=1, metric="loss:min", prune_untested="ray-train")
    entries = index_of(run)["checkpoints"]
    assert [entry["state"] for entry in entries] == ["incomplete", "corrupt", "good", "good"]
    assert (index_of(run)["resume"], index_of(run)["best"]) == (second.name, second.name)
    assert "Ray Train fails to restart" in cli("why", first).out
    assert cli("repair", run, "--settle", "0").code == 4
    assert snapshot(run) == before
