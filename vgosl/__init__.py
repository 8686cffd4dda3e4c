"Occluded person re-identification. Each public name is imported on first use, so `import vgosl` does not load torch."

__version__ = "0.2.0"

import time
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # static imports, for editors and type checkers
    from vgosl.analysis.audit import audit as audit
    from vgosl.analysis.explain import explain as explain
    from vgosl.analysis.explorer import explore as explore
    from vgosl.data.loading import load_dataset as load_dataset
    from vgosl.experiments.store import runs as runs
    from vgosl.experiments.train import train as train
    from vgosl.inference.calibration import calibrate as calibrate
    from vgosl.inference.calibration import compare as compare
    from vgosl.inference.evaluation import score as score
    from vgosl.inference.gallery import Gallery as Gallery
    from vgosl.inference.model_io import load_model as load_model
    from vgosl.inference.model_io import save_model as save_model
    from vgosl.inference.onnx_export import export_onnx as export_onnx
    from vgosl.inference.wrapped_model import wrap_model as wrap_model
    from vgosl.methods.base import Method as Method
    from vgosl.methods.registry import create_model as create_model
    from vgosl.reporting.sweeps import run_sweep as run_sweep
    from vgosl.reporting.tables import table as table
    from vgosl.retrieval.metrics import evaluate as evaluate
    from vgosl.tracking.adapters import TrackerAdapter as TrackerAdapter
    from vgosl.tracking.clustering import cluster_tracklets as cluster_tracklets
    from vgosl.tracking.crops import extract_crops as extract_crops

IMPORT_TIME = time.time()  # A source file that is modified after it may differ from the loaded code

_MODULES = {
    "Gallery": "inference.gallery",
    "Method": "methods.base",
    "TrackerAdapter": "tracking.adapters",
    "audit": "analysis.audit",
    "calibrate": "inference.calibration",
    "cluster_tracklets": "tracking.clustering",
    "compare": "inference.calibration",
    "create_model": "methods.registry",
    "evaluate": "retrieval.metrics",
    "explain": "analysis.explain",
    "explore": "analysis.explorer",
    "export_onnx": "inference.onnx_export",
    "extract_crops": "tracking.crops",
    "load_dataset": "data.loading",
    "load_model": "inference.model_io",
    "run_sweep": "reporting.sweeps",
    "runs": "experiments.store",
    "save_model": "inference.model_io",
    "score": "inference.evaluation",
    "table": "reporting.tables",
    "train": "experiments.train",
    "wrap_model": "inference.wrapped_model",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'vgosl' has no attribute {name!r}")
    return getattr(import_module(f"vgosl.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
