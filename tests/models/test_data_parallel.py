"""A replica of `nn.DataParallel` holds its weights as plain attributes, and lists no parameters."""

import importlib

import pytest
import torch

from tests.models.baselines import small as baselines
from tests.models.hierarchical import small as hierarchical


@pytest.mark.parametrize("name", [*baselines.FACTORIES, *hierarchical.OPTIONS])
def test_a_replica_gives_the_models_output_and_gradients(monkeypatch, name):
    model = (baselines if name in baselines.FACTORIES else hierarchical).small(name).double().eval()
    replication = importlib.import_module("torch.nn.parallel.replicate")

    def copies(tensors, devices, *_, **__):
        return [[x.clone() for x in tensors] for _ in devices]

    monkeypatch.setattr(replication, "_broadcast_coalesced_reshape", copies)
    x, results = baselines.images(2, model.in_chans, 64, 64), []
    for each in replication.replicate(model, [0, 1])[1], model:
        out = each(x)
        results.append([out, *torch.autograd.grad(out.square().sum(), list(model.parameters()), allow_unused=True)])
    baselines.close(*results)
