"""Step times, and TensorBoard events across resumes."""

import torch
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from vgosl.training.history import History, write_events


def add_step(history, step, loss=1.0, start_time=0.0):
    history.add_step({"step": step}, start_time, {"identity": torch.tensor(loss)}, {})


def read_scalars(directory, tag):
    events = EventAccumulator(str(directory), size_guidance={"tensors": 0}).Reload().Tensors(tag)
    return [(event.step, event.tensor_proto.float_val[0]) for event in events]


def test_seconds_include_wait_for_queued_steps(tmp_path, monkeypatch):
    "Four steps are queued within 4 ms, and their results arrive 8 seconds after the first began."
    history = History(tmp_path, None, tensorboard=False)
    for index in range(4):
        add_step(history, index + 1, start_time=100 + index / 1000)
    monkeypatch.setattr("vgosl.training.history.perf_counter", lambda: 108.0)
    history.read_pending_steps()
    assert [row["seconds"] for row in history.rows] == [2, 4, 6, 8]


def test_events_contain_each_point_once_after_resume(tmp_path):
    history = History(tmp_path, None, tensorboard=True)
    add_step(history, 1, 4.0)
    add_step(history, 2, 3.0)
    history.read_pending_steps()
    checkpoint_csv = history.save()
    for loss in (9.0, 2.0):  # the first attempt does not reach another checkpoint
        history.add_scores({"demo mAP": 0.5})
        add_step(history, 3, loss)
        history.read_pending_steps()
        history.close()
        if loss == 9:
            history = History(tmp_path, checkpoint_csv, tensorboard=True)
    assert read_scalars(tmp_path, "loss") == [(1, 4), (2, 3), (3, 2)]
    assert read_scalars(tmp_path, "demo mAP") == [(2, 0.5)]


def test_write_events_logs_stored_history_without_missing_values(tmp_path):
    (tmp_path / "history.csv").write_text("step,loss,demo mAP\n1,4,\n2,3,0.5\n")
    write_events(tmp_path)
    assert read_scalars(tmp_path, "loss") == [(1, 4), (2, 3)]
    assert read_scalars(tmp_path, "demo mAP") == [(2, 0.5)]
