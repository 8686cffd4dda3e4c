"""Muon equals PyTorch's optimizers, and SGD survives a step that loss scaling skips."""

from copy import deepcopy

import torch
from torch import nn

from vgosl.config import Config
from vgosl.training.optim import create_optimizer, set_learning_rate


def test_muon_equals_torch_muon_for_matrices_and_adamw_for_biases():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 24), nn.Linear(24, 8), nn.Linear(8, 24))
    reference, initial = deepcopy(model), deepcopy(model.state_dict())
    parameters = dict(model.named_parameters(prefix="backbone.blocks"))
    optimizer = create_optimizer(parameters, Config(optimiser="muon", weight_decay=0.5))
    set_learning_rate(optimizer, 0.01)
    options = {"weight_decay": 0.5, "momentum": 0.9, "ns_steps": 4, "adjust_lr_fn": "match_rms_adamw"}
    optimizers = [
        optimizer,
        torch.optim.Muon([layer.weight for layer in reference], lr=0.02, **options),
        torch.optim.AdamW([layer.bias for layer in reference], lr=0.01, weight_decay=0),
    ]
    for _ in range(3):
        for parameter, reference_parameter in zip(model.parameters(), reference.parameters(), strict=True):
            parameter.grad = torch.randn_like(parameter)
            reference_parameter.grad = parameter.grad.clone()
        for each in optimizers:
            each.step()
    for name, expected in reference.state_dict().items():
        tolerance = 0.05 if name.endswith("weight") else 1e-4  # the matrices are orthogonalized in bfloat16
        assert (model.state_dict()[name] - expected).norm() < tolerance * (expected - initial[name]).norm()


def test_sgd_momentum_is_zero_after_skipped_first_step():
    layer, scaler = nn.Linear(50, 50), torch.amp.GradScaler("cpu", init_scale=1)
    optimizer = create_optimizer(dict(layer.named_parameters()), Config(weight_decay=0))
    set_learning_rate(optimizer, 0.1)
    initial = layer.weight.detach().clone()
    for gradient in (torch.inf, 1.0):  # the first step overflows
        optimizer.zero_grad()
        scaler.scale(gradient * layer.weight.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    torch.testing.assert_close(layer.weight.detach(), initial - 0.1)
