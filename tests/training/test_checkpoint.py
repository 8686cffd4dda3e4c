"""Checkpoints restore the training state, and are deleted only if they are corrupt."""

import pytest
import torch
from trainers import create_tiny_trainer

from vgosl.errors import CorruptFileError, FormatVersionError
from vgosl.serialization import read_tensors, write_tensors
from vgosl.training.checkpoint import (
    CHECKPOINT_FILE,
    PREVIOUS_CHECKPOINT_FILE,
    load_checkpoint,
    save_checkpoint,
)


@pytest.fixture(scope="module")
def trainer():
    return create_tiny_trainer(depth=2)


def assert_next_steps_equal(*trainers):
    for trainer in trainers:
        trainer.step()
    torch.testing.assert_close(*(trainer.model.state_dict() for trainer in trainers), atol=0, rtol=0)


@pytest.mark.parametrize(
    "overrides", [{"optimiser": "adamw"}, {"optimiser": "muon"}, {"precision": "float16"}], ids=str
)
def test_load_checkpoint_resumes_exactly(tmp_path, overrides):
    original, resumed = (create_tiny_trainer(dtype=torch.float32, depth=2, **overrides) for _ in range(2))
    original.step()
    save_checkpoint(original, tmp_path, "one step")
    assert load_checkpoint(resumed, tmp_path) == "one step"
    assert_next_steps_equal(original, resumed)
    assert all(type(state.get("use_muon", True)) is bool for state in resumed.optimizers[0].state.values())


def test_load_checkpoint_restores_muon_state_of_first_release(tmp_path):
    "Release 0.1.0 stored `momentum` and `step` for each matrix, and no `use_muon`."
    original, resumed = (create_tiny_trainer(optimiser="muon", depth=2) for _ in range(2))
    original.step()
    save_checkpoint(original, tmp_path, "one step")
    tensors, header = read_tensors(path := tmp_path / CHECKPOINT_FILE, "checkpoint")
    tensors = {key: tensor for key, tensor in tensors.items() if not key.endswith("/use_muon")}
    prefixes = [key.removesuffix("momentum_buffer") for key in tensors if key.endswith("/momentum_buffer")]
    assert len(prefixes) == 2 * 4  # blocks × linear layers
    for prefix in prefixes:
        tensors[f"{prefix}momentum"] = tensors.pop(f"{prefix}momentum_buffer")
        tensors[f"{prefix}step"] = torch.zeros(())
    write_tensors(path, "checkpoint", tensors, {"done": header["done"], "scaler": header["scaler"]})
    load_checkpoint(resumed, tmp_path)
    assert_next_steps_equal(original, resumed)


def test_load_checkpoint_falls_back_from_truncated_files(tmp_path, trainer):
    for history_csv in ("first", "second", "third"):
        save_checkpoint(trainer, tmp_path, history_csv)
    for file_name, expected in [(CHECKPOINT_FILE, "second"), (PREVIOUS_CHECKPOINT_FILE, None)]:
        (path := tmp_path / file_name).write_bytes(path.read_bytes()[:-100])
        assert load_checkpoint(trainer, tmp_path) == expected
        assert not path.exists()


def test_load_checkpoint_keeps_file_of_later_format(tmp_path, trainer, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("vgosl.serialization.FORMAT", 99)
        save_checkpoint(trainer, tmp_path, "from a later release")
    with pytest.raises(FormatVersionError, match="format 99"):
        load_checkpoint(trainer, tmp_path)
    assert (tmp_path / CHECKPOINT_FILE).exists()


@pytest.mark.parametrize("message", ["Upgrade vgosl.", "The file is corrupt."])
@pytest.mark.parametrize("error_type", [CorruptFileError, FormatVersionError, ValueError, PermissionError])
def test_load_checkpoint_deletes_by_error_type_only(tmp_path, trainer, monkeypatch, error_type, message):
    def raise_error(*_):
        raise error_type(message)

    (path := tmp_path / CHECKPOINT_FILE).touch()
    monkeypatch.setattr("vgosl.training.checkpoint.read_tensors", raise_error)
    if error_type is CorruptFileError:
        assert load_checkpoint(trainer, tmp_path) is None and not path.exists()
    else:
        with pytest.raises(error_type):
            load_checkpoint(trainer, tmp_path)
        assert path.exists()
