"""The operation count follows the backbone's geometry."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from vgosl.experiments.planning import budget
from vgosl.models.pretrained import load_network


def test_budget_uses_patch_size_of_backbone(tmp_path, monkeypatch):
    "Patches of 32 pixels at stride 16 cover a 128×64 image with a 7×3 grid."
    monkeypatch.setenv("VGOSL_DATA_ROOT", str(tmp_path))
    geometry = {"backbone": "vit_base_patch32_224", "stride": 16, "image_size": (128, 64), "depth": 2}
    request = {"method": "baseline", "profile": "cpu", "max_steps": 1, "batch_identities": 8, "batch_images": 4}
    with torch.device("meta"):
        blocks = load_network(geometry["backbone"], pretrained=False).blocks[:2]
        with FlopCounterMode(display=False) as counter:
            blocks(torch.ones(32, 1 + 7 * 3, 768, requires_grad=True)).sum().backward()
    assert budget([request | geometry]).FLOP.item() == pytest.approx(counter.get_total_flops(), rel=0.01)
