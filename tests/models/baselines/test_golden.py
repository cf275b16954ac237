"""ViT and MultiViT against the official code's outputs, layouts, modules and files."""

import json
import re

import pytest
import torch
from torch import nn

import chvit
from tests.models.common import GOLDEN, SMALL, golden, golden_model, under

SIZES = {"vit": {}, "multivit": {"in_chans": 3, "depth": 1}}
CASES = [("vit", "all"), ("vit", "wide"), ("multivit", "all"), ("multivit", "subset")]


def check(model, name, case):
    given = under(golden(name), f"{case}/")
    extra = {"channels": given["channels"]} if "channels" in given else {}
    torch.testing.assert_close(model(given["images"].double(), extra), given["features"], rtol=0, atol=1e-10)


@pytest.mark.parametrize("prefix", ["", "hcs_"])
@pytest.mark.parametrize(("name", "case"), CASES)
def test_features(name, case, prefix):
    model = getattr(chvit, f"{prefix}{name}_small")(**SMALL | SIZES[name])
    model.load_state_dict(under(golden(name), "weights/"))
    assert model.hcs == ("batch" if prefix else None)
    check(model.double().eval(), name, case)


@pytest.mark.parametrize("prefix", ["", "hcs_"])
@pytest.mark.parametrize("name", ["vit_small", "multivit_small"])
def test_layout(name, prefix):
    expected = json.loads((GOLDEN / "layouts.json").read_text())[name]
    with torch.device("meta"):
        state = getattr(chvit, prefix + name)(in_chans=8).state_dict()
    first = [(key, list(value.shape)) for key, value in state.items() if not re.search(r"(blocks|vits)\.[1-9]", key)]
    assert first == list(expected["shapes"].items())
    assert (len(state), sum(map(torch.numel, state.values()))) == (expected["tensors"], expected["parameters"])


@pytest.mark.parametrize(("size", "width", "heads"), [("tiny", 192, 3), ("base", 768, 12), ("large", 1024, 16)])
def test_the_other_sizes(size, width, heads):
    for family in "vit", "hcs_vit", "multivit", "hcs_multivit":
        with torch.device("meta"):
            config = getattr(chvit, f"{family}_{size}")(in_chans=1, depth=1).config
        assert (config["embed_dim"], config["num_heads"], config["norm_eps"]) == (width, heads, 1e-6)


@pytest.mark.parametrize("lightning", [False, True])
@pytest.mark.parametrize(("name", "case"), CASES[1::2])
def test_official_files(tmp_path, name, case, lightning):
    stored = under(golden(name), "weights/")
    if lightning:
        head = nn.Linear(32, 5).state_dict(prefix="classifier.")
        stored = {"state_dict": {f"backbone.{key}": value for key, value in stored.items()} | head}
    torch.save(stored, tmp_path / "official.pth")
    model = chvit.load(tmp_path / "official.pth", num_heads=2)
    check(model.double(), name, case)
    assert model.config["num_classes"] == (5 if lightning else 0)


def foreign(module):
    """The same Parameters and settings in a tree of bare modules, as a class from elsewhere would hold them."""
    if isinstance(module, nn.Linear | nn.Conv2d | nn.LayerNorm | nn.Dropout | nn.GELU):
        return module
    copy = nn.ModuleList() if isinstance(module, nn.ModuleList) else nn.Module()
    for name, child in module.named_children():
        copy.add_module(name, foreign(child))
    for name, parameter in module.named_parameters(recurse=False):
        copy.register_parameter(name, parameter)
    vars(copy).update({name: getattr(module, name) for name in ("num_heads", "scale") if hasattr(module, name)})
    return copy


@pytest.mark.parametrize(("name", "case"), CASES[1::2])
def test_from_official_shares_the_parameters(name, case):
    module = foreign(golden_model(name, **SIZES[name])).eval()
    module.enable_sample, module.input_drop = True, nn.Dropout2d(0.25)
    model = chvit.from_official(module)
    assert {id(p) for p in model.parameters()} == {id(p) for p in module.parameters()}
    assert (model.hcs, model.input_drop) == ("batch", 0.25)
    check(model, name, case)
    assert chvit.from_official(module, hcs="balanced").hcs == "balanced"
