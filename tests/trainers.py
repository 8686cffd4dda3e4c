"""A tiny trainer, shared by the tests of training."""

import torch
from annotated_methods import make_annotated_dataset
from children import make_tiny_request

from vgosl.data.images import decode_images
from vgosl.methods.registry import configure
from vgosl.training.trainer import Trainer, create_initial_model


def create_tiny_trainer(method="baseline", device="cpu", dtype=torch.float64, **overrides):
    "Return a trainer for 3 epochs of 4 batches of 8 images. Its prerequisite models are untrained."
    overrides = {"dataset": make_annotated_dataset()} | overrides
    request = make_tiny_request(**{"drop_path": 0.5, "camera_weight": 1.0, "optimiser": "sgd"} | overrides)
    frame = request["dataset"].train

    def create_model(method):
        config = configure(**request | {"method": method})
        if "min_overlap" in config.options:  # so that every sample is mixed
            config = configure(**request | {"method": method}, min_overlap=0.0, transfer_probability=1.0)
        model = create_initial_model(config, 8, ["1", "2", "3", "4"]).to(device, dtype)
        model.prerequisite_models = {
            name: create_model(prerequisite["method"]).eval().requires_grad_(False)
            for name, prerequisite in model.prerequisites(config).items()
        }
        return model

    model = create_model(method)
    return Trainer(model, frame, decode_images(frame.path, model.config.image_size, "bicubic"))
