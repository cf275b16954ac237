import functools
from pathlib import Path

import torch
from safetensors.torch import load_file

import chvit
from tests.proof import assert_error_rule

GOLDEN = Path(__file__).parent.parent / "golden"
SMALL = {"img_size": [32], "patch_size": 8, "in_chans": 6, "embed_dim": 32, "depth": 2, "num_heads": 2}


@functools.cache
def golden(name):
    return load_file(GOLDEN / f"{name}.safetensors")


def under(tensors, prefix):
    return {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}


def golden_model(name="hcs_channelvit", dtype=torch.float64, **keywords):
    """A small model in eval mode, with the golden weights: large enough that every term shows."""
    model = getattr(chvit, f"{name}_small")(**SMALL | keywords)
    model.load_state_dict(under(golden(name), "weights/"))
    return model.to(dtype).eval()


def gradients(model, features):
    """The gradient of a fixed random projection of the features, by parameter name."""
    cotangent = torch.randn(features.shape, generator=torch.Generator().manual_seed(1)).to(features)
    model.zero_grad()
    (features * cotangent).sum().backward()
    return {name: parameter.grad.clone() for name, parameter in model.named_parameters()}


def assert_passes_match(got, plain, exact):
    """The error rule for the features and for the gradient of all parameters. Each is a model and its features."""
    runs = got, plain, exact
    assert_error_rule(*(features for _, features in runs), "the features")
    flat = (torch.cat([grad.flatten() for grad in gradients(*run).values()]) for run in runs)
    assert_error_rule(*flat, "the gradient")
