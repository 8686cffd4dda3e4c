"""Distributions and gradients of the occlusion augmentations."""

import torch

from vgosl.occlusion.paste import jitter_color, sample_occluder_textures
from vgosl.occlusion.patch_transfer import (
    find_eligible_donors,
    get_ignored_labels,
    sample_donors,
    transfer_patches,
)
from vgosl.rng import KeyedRNG


def test_jitter_color_of_zero_strength_is_the_identity():
    pixels = 255 * torch.rand(6, 3, 8, 4)
    torch.testing.assert_close(jitter_color(pixels, KeyedRNG(1), 0.0), pixels)


def test_jitter_color_changes_half_of_the_images_within_bounds():
    gray = jitter_color(torch.full((1000, 3, 2, 2), 100.0), KeyedRNG(1), 0.3)
    assert 0.45 < (gray == 100).flatten(1).all(1).float().mean() < 0.55
    assert 70 * 0.94 < gray.min() < 72 and 128 < gray.max() < 130 * 1.06


def test_occluder_color_is_independent_of_the_donor():
    textures = sample_occluder_textures(torch.full((50, 3, 32, 16), 7.0), KeyedRNG(1))
    assert textures.std((2, 3)).max() < 1e-3 and textures.mean((2, 3)).std() > 30


def test_sample_donors_is_uniform_over_eligible_donors():
    eligible = torch.tensor([[False, True, True], [False, False, False], [True, False, False]])
    donors = torch.stack([sample_donors(eligible, KeyedRNG(0, step), probability=0.4) for step in range(1000)])
    frequencies = torch.stack([(donors == j).float().mean(0) for j in range(3)], dim=1)
    expected = torch.tensor([[0, 0.2, 0.2], [0, 0, 0], [0.4, 0, 0]])
    torch.testing.assert_close(frequencies, expected, atol=0.05, rtol=0)


def test_find_eligible_donors_keeps_at_least_one():
    torch.manual_seed(0)
    masks = torch.rand(12, 6, 4) < torch.rand(12, 1, 1)
    assert find_eligible_donors(masks, KeyedRNG(0), min_overlap=0, top_share=0).sum(1).tolist() == [1] * 12


def test_transfer_patches_matches_a_loop_with_gradients():
    torch.manual_seed(0)
    masks, donors = torch.rand(20, 8, 4) < 0.4, torch.randint(-1, 8, (20,))
    patches, expected = torch.randn(20, 32, 5, requires_grad=True), []
    for i, j in enumerate(donors):
        mask = masks[j].flatten()[:, None].float()
        expected.append(patches[i] if j < 0 else mask * patches[i] + (1 - mask) * patches[j])
    results = [transfer_patches(patches, masks, donors), torch.stack(expected)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*[torch.autograd.grad(x.square().sum(), patches) for x in results])


def test_get_ignored_labels_matches_a_loop():
    torch.manual_seed(0)
    labels, donors = torch.randint(0, 3, (20,)), torch.randint(-1, 8, (20,))
    expected = [-1 if j < 0 or labels[j] == labels[i] else labels[j] for i, j in enumerate(donors)]
    assert get_ignored_labels(labels, donors).tolist() == expected
