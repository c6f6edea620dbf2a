"""The stored form of events."""

import json
import subprocess
import sys
from dataclasses import fields
from typing import get_args

import pytest

from maskwright.reporting import formatting
from maskwright.telemetry import events
from maskwright.telemetry.events import NOTHING_TO_DO, Finding

KINDS = {
    "stage": events.Stage,
    "note": events.Note,
    "start": events.Start,
    "plan": events.Plan,
    "step": events.Step,
    "eval": events.Eval,
    "reference": events.Reference,
    "tradeoff": events.Tradeoff,
    "usage": events.Usage,
    "checkpoint": events.CheckpointSaved,
    "resume": events.Resume,
    "finding": events.Finding,
    "samples": events.Samples,
    "end": events.End,
}


def test_the_kinds_keep_their_stored_names():
    assert [(event_class.kind, event_class) for event_class in get_args(events.Event)] == list(KINDS.items())


@pytest.mark.parametrize(("kind", "event_class"), KINDS.items())
def test_an_event_is_stored_as_its_kind_and_then_its_fields(kind, event_class):
    values = {field.name: 1 for field in fields(event_class)}
    event = event_class(**values)
    line = events.encode(event)
    assert line.startswith(f'{{"event": "{kind}", ')
    assert json.loads(line) == {"event": kind, **values}
    assert "kind" not in values
    assert events.decode(line) == event


def test_events_and_verdicts_import_without_the_packages_that_serving_lacks():
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['psutil', 'rich', 'filelock', 'torch']));"
        "import maskwright.telemetry.log, maskwright.health.verdict, maskwright.health.corpus"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_fix_is_printed_only_if_it_asks_something():
    assert formatting.finding(Finding("code", "info", "Fine.", NOTHING_TO_DO)) == "note [code]: Fine."
    asks = Finding("code", "info", "Odd.", "Nothing to do unless it recurs.")
    assert formatting.finding(asks) == "note [code]: Odd.\n  Fix: Nothing to do unless it recurs."
