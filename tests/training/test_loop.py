"""`fit` resumes after faults and reports its loss terms, and `defer_signals` handles edge cases."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
import torch
from trainers import create_tiny_trainer

from vgosl.methods.baseline import Baseline
from vgosl.training.checkpoint import CHECKPOINT_FILE
from vgosl.training.loop import defer_signals, fit


class FaultyBaseline(Baseline):
    "The baseline, with an optional fault in its sixth step."

    fault = None

    def losses(self, batch):
        terms = super().losses(batch)
        if batch.draws.step == 5 and self.fault == "interrupt":
            raise KeyboardInterrupt
        if batch.draws.step == 5 and self.fault == "nan":
            terms["triplet"] = terms["triplet"] * torch.nan
        return terms


def run_fit(run_directory, fault=None):
    trainer = create_tiny_trainer(FaultyBaseline, dtype=torch.float32, depth=2, eval_every=0)
    trainer.model.fault = fault
    history = fit(trainer, run_directory)
    return trainer.model.state_dict(), pd.read_csv(history.path).drop(columns="seconds")


@pytest.mark.slow
def test_fit_resumes_after_interrupt_and_nan_loss(tmp_path):
    expected_weights, expected_history = run_fit(tmp_path / "uninterrupted")
    with pytest.raises(KeyboardInterrupt):
        run_fit(tmp_path, "interrupt")
    assert (tmp_path / CHECKPOINT_FILE).exists()
    with pytest.raises(FloatingPointError, match="'triplet' became nan at step 6"):
        run_fit(tmp_path, "nan")
    weights, history = run_fit(tmp_path)
    torch.testing.assert_close(weights, expected_weights, atol=0, rtol=0)
    pd.testing.assert_frame_equal(history, expected_history)


def test_fit_reports_loss_terms_once_before_writing_history(tmp_path):
    calls = []

    def record_call(names):
        calls.append((names, (tmp_path / "history.csv").exists()))

    fit(create_tiny_trainer(depth=2, max_steps=5), tmp_path, on_loss_terms=record_call)
    assert calls == [(["identity", "triplet"], False)]


def test_defer_signals_does_not_defer_second_sigint():
    original_handler, completed = signal.signal(signal.SIGINT, signal.default_int_handler), []
    with pytest.raises(KeyboardInterrupt), defer_signals():
        for count in (1, 2):
            signal.raise_signal(signal.SIGINT)
            completed.append(count)
    assert signal.signal(signal.SIGINT, original_handler) is signal.default_int_handler
    assert completed == [1]


def test_defer_signals_works_outside_main_thread():
    def collect_signals():
        with defer_signals() as deferred:
            return deferred

    with ThreadPoolExecutor() as pool:
        assert pool.submit(collect_signals).result() == []
