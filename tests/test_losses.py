"""Edge cases of the loss functions."""

import math

import pytest
import torch

from vgosl.devices import autocast
from vgosl.losses import cosine_loss, identity_loss, triplet_loss


def test_triplet_loss_matches_a_loop_under_autocast():
    torch.manual_seed(0)
    features, labels, ignore = torch.randn(12, 5), torch.arange(12) // 3, torch.randint(-1, 4, (12,))
    losses = []
    for i in range(12):
        distances = (features[i] - features).norm(dim=1)
        positive = max(distances[j] for j in range(12) if labels[j] == labels[i])
        negative = min(distances[j] for j in range(12) if labels[j] not in (labels[i], ignore[i]))
        losses.append(math.log1p(math.exp(positive - negative)))
    with autocast(features.device, "bfloat16"):
        assert triplet_loss(features, labels, ignore) == pytest.approx(sum(losses) / 12, rel=1e-5)


@pytest.mark.parametrize("labels", [[1, 1, 3, 4], [1, 1, 1, 1], [1, 2, 3, 4]], ids=str)
def test_triplet_loss_has_finite_gradients_for_duplicate_vectors(labels):
    features = torch.ones(4, 3, requires_grad=True)
    loss = triplet_loss(features, torch.tensor(labels))
    loss.backward()
    assert loss.isfinite() and features.grad.isfinite().all()


def test_label_smoothing_gives_no_share_to_the_ignored_identity():
    logits, labels, ignore = torch.randn(2, 5), torch.tensor([0, 1]), torch.tensor([4, 4])
    expected = torch.nn.functional.cross_entropy(logits[:, :4], labels, label_smoothing=0.2)
    torch.testing.assert_close(identity_loss(logits, labels, ignore, 0.2), expected)

    features, prototypes, targets = torch.randn(2, 3), torch.randn(5, 3), torch.eye(5)[:2]
    expected = cosine_loss(features, prototypes[:4], targets[:, :4], None, 8.0, 0.2, 0.2)
    torch.testing.assert_close(cosine_loss(features, prototypes, targets, ignore, 8.0, 0.2, 0.2), expected)
