"""The imports that the fork server in `children.py` performs once, on behalf of all child processes."""

import timm  # noqa: F401
import torch._dynamo  # noqa: F401 (the optimizers import it)

import vgosl.experiments.train  # noqa: F401
