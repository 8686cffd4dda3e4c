"""Write files of format 1, and the results that they give, into the working directory.

The `release_artifacts` fixture runs this script against the source of release 0.1.0, so it uses that release's names.

    runs/                  finished runs of vgosl (plain, then re-ranked scores), dpm, spt and vgosl-fast
    unfinished_runs/       a baseline run that SIGINT stopped at step 3 of 6, with its checkpoint
    resumed_runs/          the same run, resumed to its end
    <method>.safetensors   calibrated weights of vgosl and dpm
    <method>.gallery       crops/, one labeled file of queries/, and two labeled vectors
    vgosl.onnx             the calibrated vgosl model
    crops/, queries/       12 and 4 images of the demo dataset
    vectors.npz            embeddings of queries/: <method>, <method>_cameras, resumed, onnx; and <method>_gallery
    expected.json          every other result; its paths are relative to the working directory
"""

import json
import os
import shutil
import signal
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np
from torch.optim.optimizer import register_optimizer_step_pre_hook

import vgosl

OVERRIDES = {
    "profile": "demo",
    "backbone": "test_vit",
    "pretrained": False,
    "precision": "float32",
    "max_steps": 6,
    "tests": "demo",
}


def to_relative_path(path):
    return path and os.path.relpath(path)


def copy_images(frame, directory):
    Path(directory).mkdir()
    return [shutil.copy(path, directory) for path in frame.path]


def describe_run(run):
    return {"path": to_relative_path(run.path), "scores": run.scores.loc["demo"].to_dict()}


def write_unfinished_run():
    steps = count(1)

    def interrupt_third_step(*_):  # a hook, because patching the trainer would change the release's run key
        if next(steps) == 3:
            signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
    os.environ["VGOSL_RUNS"] = str(Path("unfinished_runs").absolute())
    with register_optimizer_step_pre_hook(interrupt_third_step), suppress(KeyboardInterrupt):
        vgosl.train("baseline", **OVERRIDES)
    (checkpoint_path,) = Path("unfinished_runs").glob("*/checkpoint.safetensors")
    return {"path": str(checkpoint_path.parent), "step": 3}


def write_gallery(model, path, query_paths):
    gallery = vgosl.Gallery(model, "crops")
    gallery.add(query_paths[:1], "Zoë").add(model.embed(query_paths[1:3]), [7, "007"]).save(path)
    results = gallery.search(query_paths, k=5)
    return gallery.vectors, {
        "paths": list(map(to_relative_path, gallery.table.path)),
        "labels": list(gallery.table.label),
        "threshold": gallery.threshold,
        "search": {name: results[name].tolist() for name in ("query_index", "row", "distance", "match")},
    }


def write_artifacts():
    dataset = vgosl.load_dataset("demo")
    queries = dataset.query.iloc[:8:2]
    crop_paths, query_paths = copy_images(dataset.gallery.iloc[:24:2], "crops"), copy_images(queries, "queries")
    cameras = queries.camera.tolist()
    expected = {"overrides": OVERRIDES, "queries": query_paths, "cameras": cameras, "crops": crop_paths}
    expected |= {"runs": {}, "models": {}, "galleries": {}}
    vectors = {}

    os.environ["VGOSL_RUNS"] = str(Path("runs").absolute())
    for method in ("vgosl", "dpm", "spt", "vgosl-fast"):
        run = vgosl.train(method, **OVERRIDES)
        expected["runs"][method] = describe_run(run)
        model = vgosl.load_model(run.path)
        vectors[method], vectors[f"{method}_cameras"] = (
            model.embed(query_paths),
            model.embed(query_paths, cameras),
        )
        if method not in ("vgosl", "dpm"):
            continue
        vgosl.calibrate(model, dataset)
        vgosl.save_model(model, f"{method}.safetensors")
        comparisons = [vgosl.compare(model, query_paths[0], path) for path in crop_paths]
        expected["models"][method] = {
            "calibration": json.loads(json.dumps(model.calibration)),
            "comparisons": [vars(comparison) for comparison in comparisons],
        }
        vectors[f"{method}_gallery"], expected["galleries"][method] = write_gallery(
            model, f"{method}.gallery", query_paths
        )
    expected["reranked"] = describe_run(vgosl.train("vgosl", rerank=True, **OVERRIDES))

    vgosl.export_onnx(vgosl.load_model("vgosl.safetensors"), "vgosl.onnx")
    vectors["onnx"] = vgosl.load_model("vgosl.onnx").embed(query_paths)

    expected["unfinished"] = write_unfinished_run()
    os.environ["VGOSL_RUNS"] = str(Path(shutil.copytree("unfinished_runs", "resumed_runs")).absolute())
    run = vgosl.train("baseline", **OVERRIDES)
    expected["resumed"], vectors["resumed"] = describe_run(run), vgosl.load_model(run.path).embed(query_paths)

    np.savez("vectors.npz", **{name: np.asarray(array) for name, array in vectors.items()})
    Path("expected.json").write_text(json.dumps(expected, indent=1), encoding="utf-8")


if __name__ == "__main__":
    write_artifacts()
