"""Batch augmentation."""

import torch

from vgosl.data.transforms import fill_boxes, flip_and_shift, random_erase
from vgosl.rng import KeyedRNG


def test_random_erase_fills_standard_normal_noise_with_given_probability():
    erased = random_erase(torch.zeros(400, 3, 32, 16), KeyedRNG(1), 0.5)
    assert 0.42 < erased.flatten(1).any(1).float().mean() < 0.58
    assert abs(erased[erased != 0].std() - 1) < 0.03


def test_fill_boxes_changes_only_the_box():
    expected = torch.zeros(1, 3, 32, 16, dtype=torch.bool)
    expected[..., 2:7, 3:7] = True
    filled = fill_boxes(torch.zeros(1, 3, 32, 16), torch.tensor([[2, 3, 5, 4]]), KeyedRNG(0))
    assert torch.equal(filled != 0, expected)


def test_flip_and_shift_is_identity_without_flip_or_padding():
    images = torch.arange(144, dtype=torch.uint8).view(2, 6, 4, 3)
    assert torch.equal(flip_and_shift(images, KeyedRNG(0), flip=0, pad=0), images)
