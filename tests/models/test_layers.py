"""Edge cases of the backbone, its blocks and the part locator."""

import gc
from copy import deepcopy

import pytest
import torch
from timm.models.vision_transformer import Block as TimmBlock
from torch import nn
from torch.nn import functional as F

from vgosl.config import Config
from vgosl.models import prepacked_linear
from vgosl.models.backbone import Backbone
from vgosl.models.blocks import Block, compute_attention
from vgosl.models.part_locator import compute_part_targets
from vgosl.rng import KeyedRNG


@pytest.fixture
def timm_block():
    torch.manual_seed(0)
    return TimmBlock(dim=32, num_heads=4, qkv_bias=True)


def test_drop_path_rises_linearly_with_depth():
    blocks = Backbone(Config(backbone="test_vit", image_size=(128, 64))).blocks
    assert [block.drop_path for block in blocks] == pytest.approx([0, 0.02, 0.04, 0.06, 0.08, 0.1])


def test_compute_attention_in_bfloat16_matches_float32():
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 2, 4, 9, 8)
    actual = compute_attention(query.bfloat16(), key.bfloat16(), value.bfloat16()).float()
    torch.testing.assert_close(actual, F.scaled_dot_product_attention(query, key, value), atol=0.03, rtol=0)


def test_block_inference_in_bfloat16_matches_float32(timm_block):
    block, tokens = Block(timm_block).eval(), torch.randn(16, 9, 32)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        actual = block(tokens)
    torch.testing.assert_close(actual, block(tokens), atol=0.03, rtol=0)


def test_compute_class_scores_matches_einsum(timm_block):
    tokens = torch.randn(16, 9, 32)
    query, key, _ = timm_block.attn.qkv(timm_block.norm1(tokens)).view(16, 9, 3, 4, 8).unbind(2)
    expected = torch.einsum("bhd,bnhd->bhn", query[:, 0], key[:, 1:]) / 8**0.5
    torch.testing.assert_close(Block(timm_block).compute_class_scores(tokens), expected)


def test_block_is_the_identity_when_every_sample_is_dropped(timm_block):
    tokens = torch.randn(16, 9, 32)
    torch.testing.assert_close(Block(timm_block, drop_path=0.9999)(tokens, KeyedRNG(0)), tokens)


def test_packed_weights_have_the_lifetime_of_their_layer():
    layer, x = nn.Linear(48, 80).eval(), torch.randn(3, 48)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        prepacked_linear.apply_linear(layer, x)
    assert not prepacked_linear.can_prepack(layer, x) and deepcopy(layer) not in prepacked_linear._CACHE
    gc.collect()
    entry_count = len(prepacked_linear._CACHE)
    del layer
    gc.collect()
    assert len(prepacked_linear._CACHE) == entry_count - prepacked_linear.has_bfloat16_kernel()


@pytest.mark.parametrize(("row", "column"), [(0, 0), (10, 3), (20, 9)])
def test_compute_part_targets_matches_pixel_counts(row, column):
    backbone = Backbone(Config(backbone="test_vit", image_size=(256, 128), stride=12))
    mask = (torch.rand(1, 1, 256, 128, generator=torch.Generator().manual_seed(0)) < 0.3).float()
    targets = compute_part_targets(torch.tensor([[64, 128]]), mask, backbone, parts=4).view(21, 10, 5)
    part_of_pixel_row = ((64 + torch.arange(256) / 2) // 64).long()
    occluded = mask[0, 0, 12 * row :, 12 * column :][:16, :16].mean()
    fractions = part_of_pixel_row[12 * row :][:16].bincount(minlength=4) / 16
    torch.testing.assert_close(targets[row, column], torch.cat([fractions * (1 - occluded), occluded[None]]))
