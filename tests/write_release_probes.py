"""Write `release_probes.json`: what release 0.1.0 computes for the reference probes of each built-in method.

Run it with that release on `PYTHONPATH`. It uses that release's names, and repeats the config and the data of
`vgosl.experiments.probe`.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image
from vgosl.experiments.scoring import Scorer
from vgosl.training.start import starting_model

from vgosl.config import layered
from vgosl.data.cache import cached_images, fingerprint
from vgosl.data.dataset import Dataset
from vgosl.experiments.jobs import training_code
from vgosl.files import digest
from vgosl.methods.registry import BUILT_IN, find_method
from vgosl.training.loop import fit
from vgosl.training.trainer import Trainer

SHARED = {"seed": 20, "backbone": "test_vit", "pretrained": False, "depth": 3, "image_size": (76, 52)}
SHARED |= {"batch_identities": 4, "batch_images": 2, "epochs": 3, "warmup": 1.5, "lr": 3e-3}
SHARED |= {"weight_decay": 0.1, "precision": "float32", "device": "cpu"}
RECIPES = {"sgd": {}, "adamw": {"optimiser": "adamw", "lr_every": "step", "sampler": "spread", "head_lr": 8.0}}


def write_dataset(directory):
    rng = np.random.RandomState(0)
    frame = pd.DataFrame({"identity": [*range(8)] * 2 + [*range(8, 14)] * 3, "camera": np.arange(34) % 4})
    frame["path"] = [str(directory / f"{index}.png") for index in frame.index]
    blocks = rng.randint(0, 160, (14, 4, 2, 3)).repeat(10, axis=1).repeat(10, axis=2)
    for identity, path in zip(frame.identity, frame.path, strict=True):
        Image.fromarray((blocks[identity] + rng.randint(0, 96, (40, 20, 3))).astype(np.uint8)).save(path)
    return Dataset("probe", *(frame[rows].reset_index(drop=True) for rows in np.s_[:16, 16:22, 22:]))


def flatten_state(model):
    return torch.cat([x.flatten() for x in model.state_dict().values() if x.is_floating_point()])


def train_model(method, recipe, data):
    config, values = layered(find_method(method), {"method": method}, SHARED | recipe), []
    model = starting_model(config, 8, ["0", "1", "2", "3"]).double()
    model.trained_on = (fingerprint(data.train),)
    for name, request in model.prerequisites(config).items():
        prerequisite, values = train_model(request["method"], recipe, data)
        model.helpers[name] = prerequisite.eval().requires_grad_(False)
    initial = flatten_state(model)
    with tempfile.TemporaryDirectory() as directory:
        fit(
            Trainer(model, data.train, cached_images(data.train.path, config.image_size, "bicubic")),
            Path(directory),
        )
        values += pd.read_csv(Path(directory, "history.csv")).loss.tolist()
    change = flatten_state(model) - initial
    return model, [*values, initial.norm().item(), change.norm().item(), change.norm(1).item()]


if __name__ == "__main__":
    probes = {}
    with tempfile.TemporaryDirectory() as directory:
        data = write_dataset(Path(directory))
        for method in BUILT_IN:
            probes[method] = {"code": [digest(training_code(find_method(method), x)) for x in (False, True)]}
            for optimizer, recipe in RECIPES.items():
                model, values = train_model(method, recipe, data)
                scores = Scorer(model)(data)
                values = [float(f"{value:.9g}") for value in [*values, scores.mAP, scores.mINP]]
                probes[method][optimizer] = {"training": values[:-2], "scoring": values[-2:]}
    lines = ",\n".join(f"  {json.dumps(method)}: {json.dumps(values)}" for method, values in probes.items())
    Path("release_probes.json").write_text(f"{{\n{lines}\n}}\n")
