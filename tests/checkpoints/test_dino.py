"""Files of DINO, DINOv2 and timm, against timm's ViT and against the official baseline, which is DINO's."""

import argparse
import json
import re

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

import chvit
from chvit.inference import embed
from tests.data.plates import make_plate

SIZES = {"img_size": 28, "patch_size": 7, "embed_dim": 16, "depth": 2, "num_heads": 2}
IMAGES = [torch.randn(2, 1, *size) for size in [(28, 28), (14, 21), (49, 28)]]


def shaken(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return model.eval()


def of_timm(**settings):
    return shaken(timm.models.VisionTransformer(**SIZES, num_classes=0, dynamic_img_size=True, **settings))


def assert_same(model, tokens_of, colours):
    assert model.channels_are_alike
    for x in IMAGES:
        (got,) = model.get_intermediate_layers(x, channels=[model.in_chans - 1])
        torch.testing.assert_close(got, tokens_of(x.expand(-1, colours, -1, -1)), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "settings", [{}, {"reg_tokens": 4, "no_embed_class": True}, {"reg_tokens": 3}], ids=["plain", "reg4", "placed"]
)
def test_a_file_and_a_folder_of_timm(tmp_path, settings):
    source = of_timm(init_values=0.5, **settings)
    save_file(source.state_dict(), tmp_path / "model.safetensors")
    assert_same(chvit.load(tmp_path / "model.safetensors", num_heads=2), source.forward_features, 3)
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "vit_small_patch14_reg4_dinov2"}))
    chvit.load(tmp_path, num_heads=2, in_chans=5).save(tmp_path / "own")
    assert_same(chvit.load(tmp_path / "own"), source.forward_features, 3)


@pytest.mark.parametrize("form", ["released", "teacher in chunks"])
def test_dinov2_with_registers_in_its_own_layout(tmp_path, form):
    source = of_timm(init_values=0.5, reg_tokens=4, no_embed_class=True)
    state, first = source.state_dict(), torch.randn(1, 1, 16)
    state |= {"cls_token": state["cls_token"] - first, "pos_embed": torch.cat([first, state["pos_embed"]], 1)}
    state |= {"register_tokens": state.pop("reg_token"), "mask_token": torch.zeros(1, 16)}
    back = timm.models.vision_transformer.checkpoint_filter_fn(dict(state), source)
    torch.testing.assert_close(back, dict(source.state_dict()))  # timm reads it as that layout too.
    if form != "released":
        chunked = {"backbone." + re.sub(r"^blocks\.(\d)", r"blocks.\1.\1", key): value for key, value in state.items()}
        state = {"teacher": chunked | {"dino_head.mlp.0.weight": torch.zeros(4, 16)}}
    torch.save(state, tmp_path / "m.pth")
    model = chvit.load(tmp_path / "m.pth", num_heads=2)
    assert model.memory_tokens == 4
    assert_same(model, source.forward_features, 3)


def training_checkpoint(path):
    teacher, student = (shaken(chvit.vit_tiny(**SIZES, in_chans=1)) for _ in range(2))
    stored = {
        "student": student.state_dict(prefix="module.backbone.") | {"module.head.mlp.0.weight": torch.zeros(4, 16)},
        "teacher": teacher.state_dict(prefix="backbone.") | {"head.mlp.0.weight": torch.zeros(4, 16)},
        "optimizer": {"param_groups": [{"lr": np.float64(1e-4)}]},
        "args": argparse.Namespace(arch="vit_small"),
    }
    torch.save(stored, path)
    return teacher


def test_the_teacher_of_a_single_channel_dino_takes_any_stains(tmp_path):
    teacher, (table, manifest) = training_checkpoint(tmp_path / "checkpoint.pth"), make_plate(tmp_path, rows=4)
    model = chvit.load(tmp_path / "checkpoint.pth", num_heads=2)
    assert (model.reads, model.in_chans) == ("tokens", 1)
    for alike in model, chvit.with_channels(model, list("abcde")):
        assert_same(alike, lambda x: teacher.get_intermediate_layers(x)[0], 1)
    assert embed(model, manifest, tmp_path / "e.csv") == len(table)


def test_a_bare_single_channel_vit_stays_one_unless_more_is_asked(tmp_path):
    source = shaken(chvit.vit_tiny(**SIZES, in_chans=1))
    torch.save(source.state_dict(), tmp_path / "m.pth")
    same, wider = (chvit.load(tmp_path / "m.pth", num_heads=2, **more) for more in ({}, {"channel_names": ["a", "b"]}))
    assert (type(same), wider.reads) == (type(source), "tokens")
    for model in same, wider, chvit.with_channels(same, list("abc")):
        assert_same(model, lambda x: source.get_intermediate_layers(x)[0], 1)


def test_a_folder_with_the_publishers_own_code(tmp_path):
    source = shaken(chvit.vit_tiny(**SIZES, in_chans=1))
    save_file(source.state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "cells", "auto_map": {}, "num_heads": 2}))
    assert_same(chvit.load(tmp_path), lambda x: source.get_intermediate_layers(x)[0], 1)


def test_channels_that_differ_are_not_alike():
    one = chvit.channelvit_tiny(**SIZES, in_chans=1, pixel_mean=[1], pixel_std=[2])
    scaled = chvit.with_channels(one, ["a", "b"], pixels={"a": (5, 2), "b": (1, 2)})
    others = [scaled, chvit.channelvit_tiny(**SIZES), chvit.vit_tiny(**SIZES), chvit.multivit_tiny(**SIZES)]
    assert one.channels_are_alike and not any(model.channels_are_alike for model in others)


def test_what_cannot_be_converted(tmp_path):
    training_checkpoint(tmp_path / "m.pth")
    with pytest.raises(chvit.InputError, match="how many heads"):
        chvit.load(tmp_path / "m.pth")
    state = of_timm(init_values=1.0).state_dict()
    torch.save(state | {"blocks.0.mlp.w12.weight": torch.zeros(1)}, tmp_path / "m.pth")
    with pytest.raises(chvit.InputError, match="plain GELU"):
        chvit.load(tmp_path / "m.pth")
    save_file(state, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "vit_base_patch16_224", "global_pool": "avg"}))
    with pytest.raises(chvit.InputError, match="read at CLS"):
        chvit.load(tmp_path)
