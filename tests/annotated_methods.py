"""Methods that use more than pixels, shared by the tests of annotations, CUDA graphs and distributed runs."""

from dataclasses import replace

import numpy as np
import torch
from children import make_tiny_request
from torch.nn import functional as F

from vgosl.methods.annotations import Keypoints, Masks
from vgosl.methods.baseline import Baseline


class Annotated(Baseline):
    "Regresses masks and keypoints with a weight that warms up, and contrasts features with a memory bank."

    annotations = (Masks(), Keypoints(["nose", "left hand", "right hand"]))
    replayable = True

    def create_training_state(self, labels):
        return {"bank": F.normalize(torch.randn(len(labels), self.backbone.embed_dim)), "labels": labels}

    def losses(self, batch):
        feature = self.backbone(batch.images, batch.cameras, batch.draws)
        bank, labels = self.training_state["bank"], self.training_state["labels"]
        probabilities = (F.normalize(feature) @ bank.clone().T).softmax(1)
        bank[batch.indices] = F.normalize(feature.detach()).to(bank.dtype)
        batch.stats["weight"] = weight = ((batch.epoch - 1) / 2).clamp(max=1)
        targets = torch.cat([batch.masks.mean(2)[:, 0, ::8], batch.keypoints.flatten(1) / 100], dim=1)
        return self.supervise("whole", feature, batch.labels) | {
            "memory": -(probabilities * (batch.labels[:, None] == labels)).sum(1).log().mean(),
            "regression": weight * (feature[:, : targets.shape[1]] - targets).square().mean(),
        }


def make_annotated_dataset():
    "Return the tiny dataset, whose images have masks, with three random keypoints for each."
    data = make_tiny_request()["dataset"]
    points = np.random.default_rng(0).random((len(data.train), 3, 3)) * (64, 128, 1)
    return replace(data, train=data.train.assign(keypoints=list(points)))
