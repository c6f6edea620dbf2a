"""Trackers, with their real clients and no network."""

import json
import socket

import mlflow
import pytest
from helpers import codes, losses, wandb_records

from maskwright.reporting import trackers
from maskwright.reporting.trackers import scalars_of
from maskwright.telemetry.events import Eval, Step, decode


def wandb_history(path):
    for record in wandb_records(path):
        yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}


def test_both_trackers_get_every_loss_and_one_run_across_a_resume(train, run, tmp_path, monkeypatch):
    database = f"sqlite:///{tmp_path}/mlflow.db"
    environment = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_CACHE_DIR": str(tmp_path)}
    for name, value in (environment | {"MLFLOW_TRACKING_URI": database, "MLFLOW_DISABLE_TELEMETRY": "true"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(trackers, "_LAST_WAIT_SECONDS", 150)
    for steps in (4, 8):
        train(steps=steps, tracker=["wandb", "mlflow"], set={"schedule.shape": "constant"})
    assert "tracker-failed" not in codes(run)

    client = mlflow.MlflowClient(database)
    (tracked,) = client.search_runs([client.get_experiment_by_name("maskwright").experiment_id])
    assert (tracked.info.status, tracked.data.params["batch_size"]) == ("FINISHED", "8")
    sent = {metric.step: metric.value for metric in client.get_metric_history(tracked.info.run_id, "train/loss")}
    assert sent == pytest.approx(dict(enumerate(losses(run), 1)))

    files = list(run.glob("wandb/offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1
    sent = {
        row["train/step"]: row["train/loss"] for file in files for row in wandb_history(file) if "train/loss" in row
    }
    assert sent == pytest.approx(dict(enumerate(losses(run), 1)))


def test_no_number_is_named_as_the_folder_of_another(train, run):
    """MLflow's file store keeps each under its name."""
    train(steps=2, recipe="bert")
    events = map(decode, (run / "events.jsonl").read_bytes().splitlines())
    names = {name for event in events if isinstance(event, Step | Eval) for name in scalars_of(event)}
    assert {"train/loss_nsp", "eval/loss_mlm"} <= names
    assert names.isdisjoint(name.rpartition("/")[0] for name in names)


def test_a_tracker_that_fails_or_hangs_does_not_stop_the_run(train, monkeypatch):
    monkeypatch.setattr(trackers, "_LAST_WAIT_SECONDS", 8)
    with socket.create_server(("127.0.0.1", 0)) as never_answers:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{never_answers.getsockname()[1]}")
        monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        monkeypatch.setenv("WANDB_MODE", "no-such-mode")
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        result = train(steps=150, tracker="wandb,mlflow")
    assert result.health == "healthy"
    assert {finding.subject for finding in result.findings if finding.code == "tracker-failed"} == {"wandb", "mlflow"}
