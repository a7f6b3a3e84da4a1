"""A method's memory on one layer, driven by given measurements."""

import torch
from torch import nn

from hf_nullspace.rules import create_rule
from hf_nullspace.subspace.spectrum import Spectrum


def one_layer(name, size, measurements, memory=None, **settings):
    method = create_rule(name, settings)
    method.before_task(nn.Sequential(nn.Linear(size, 1)))
    method.memory = {f"0/{key}": tensor for key, tensor in (memory or {}).items()}
    for measured in measurements:
        method.commit(method.remember({"0": measured}))
    return method


def dense(method):
    operator = method.operators()["0"]
    return operator(torch.eye(len(operator.basis_IK)).double())


def diagonal(*values):
    return torch.diag(torch.tensor(values, dtype=torch.float64))


def features(*values):
    """Inputs whose Gram matrix is diagonal."""
    return Spectrum.of_gram(diagonal(*values))
