"""The keywords and call forms of ChannelViT."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import chvit
from chvit.models.layers import positions
from chvit_kernels import use_backend
from tests.models.common import SMALL, assert_passes_match, golden_model, gradients

NAMES = ["DNA", "ER", "RNA", "AGP", "Mito", "BF"]
X = torch.randn(3, 6, 32, 32, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
MASK = torch.tensor([[1, 0, 0, 0, 0, 0], [1, 1, 0, 1, 1, 0], [0, 0, 1, 0, 0, 1]]).bool()
close = torch.testing.assert_close


def test_every_way_to_name_channels():
    model, x = golden_model(channel_names=NAMES), X[:, [0, 3, 4]]
    expected = model(X, mask=torch.tensor([1, 0, 0, 1, 1, 0]).bool().expand(3, 6))
    for ids in [0, 3, 4], np.array([0, 3, 4]), torch.tensor([0, 3, 4]).int(), [[0, 3, 4]] * 3, ["DNA", "agp", 4]:
        close(model(x, channels=ids), expected)
        close(model(x, {"channels": ids, "label": 0}), expected)
        close(model(list(x), channels=ids), expected)
    close(model(x[:, :1], channels="DNA"), model(x[:, :1], channels=[0]))
    close(model(x.flip(1), channels=[4, 3, 0]), expected)
    close(model(X), model(X, {"channels": torch.arange(6)}))


def test_a_list_of_any_sizes_equals_each_image_alone():
    model = golden_model()
    images = [X[0, :2], X[1, :1, :16, :27], X[2, :3], X[0, 2:5, :16, :27], X[1, 5:]]
    channels = [[0, 1], [4], [5, 2, 1], [0, 2, 3], [3]]
    alone = torch.cat([model(image[None], channels=ids) for image, ids in zip(images, channels, strict=True)])
    together = model(images, channels=channels)
    close(together, alone)
    close(gradients(model, together), gradients(model, alone))
    tokens, maps = (
        model.prepare_tokens(images, channels=channels),
        model.get_last_selfattention(images, channels=channels),
    )
    assert [len(one) for one in tokens] == [33, 7, 49, 19, 17]
    close(maps[3], model.get_last_selfattention(images[3][None], channels=channels[3])[0])


def test_a_list_of_batches_is_one_pass():
    model, small = golden_model(), X[:, :, :16, :16]
    close(model([X, small], mask=MASK), torch.cat([model(X, mask=MASK), model(small, mask=MASK)]))
    close(model(list(X), mask=MASK), model(X, mask=MASK))


@pytest.mark.parametrize("hcs", ["batch", "sample", "balanced"])
@pytest.mark.parametrize("mask", [None, MASK])
def test_training_takes_the_draw_of_sample_channels_and_eval_takes_all(hcs, mask):
    model, plain = golden_model(hcs=hcs), golden_model(hcs=None).train()
    close(model(X, mask=mask), plain(X, mask=mask))
    for seed in range(3):
        torch.manual_seed(seed)
        drawn = model.train()(X, mask=mask)
        torch.manual_seed(seed)
        expected = plain(X, mask=chvit.sample_channels(torch.ones(3, 6).bool() if mask is None else mask, hcs))
        close(drawn, expected)
        close(gradients(model, drawn), gradients(plain, expected))


@pytest.mark.parametrize("images", [2, 3])
def test_balanced_shapes_are_static(images):
    model = golden_model(hcs="balanced").train()
    assert len({model.plan(X[:images]).table.shape for _ in range(20)}) == 1
    assert len({model.plan(X[:images], mask=MASK[torch.randperm(3)][:images]).table.shape for _ in range(20)}) == 1


def test_defaults_of_the_factories_and_of_the_class():
    bare, plain = chvit.ChannelVisionTransformer(**SMALL), chvit.channelvit_tiny(**SMALL)
    assert (bare.norm.eps, bare.blocks[0].attn.qkv.bias, bare.hcs) == (1e-5, None, None)
    assert (plain.norm.eps, plain.blocks[0].attn.qkv.bias.shape, plain.hcs) == (1e-6, (96,), None)
    options = {}, {"enable_sample": False}, {"hcs": None}, {"hcs": "sample"}
    assert [chvit.hcs_channelvit_tiny(**SMALL, **k).hcs for k in options] == ["batch", None, None, "sample"]
    rates = [
        block.drop_path.drop_prob for block in chvit.channelvit_tiny(**SMALL | {"depth": 3}, drop_path_rate=0.2).blocks
    ]
    assert rates == [0, 0.1, 0.2]
    assert plain.blocks[0].mlp.fc1.weight.std().item() == pytest.approx(0.02, rel=0.05)
    assert chvit.channelvit_tiny(**SMALL, num_classes=5)(X.float()).shape == (3, 32)
    with torch.device("meta"):
        sizes = [getattr(chvit, f"channelvit_{size}")() for size in ("tiny", "small", "base", "large")]
    found = [(m.embed_dim, len(m.blocks), m.blocks[0].attn.num_heads) for m in sizes]
    assert found == [(192, 12, 3), (384, 12, 6), (768, 12, 12), (1024, 24, 16)]


@pytest.mark.parametrize(("rows", "cols"), [(4, 4), (1, 1), (2, 7), (4, 9), (23, 3)])
def test_the_position_table_and_its_gradient_are_pytorchs(rows, cols):
    table = torch.randn(16, 5, dtype=torch.float64, requires_grad=True)
    factors = (rows + 0.1) / 4, (cols + 0.1) / 4
    expected = F.interpolate(table.T.view(1, 5, 4, 4), scale_factor=factors, mode="bicubic")[0].flatten(1).T
    got, cotangent = positions.resample(table, rows, cols), torch.randn_like(expected)
    close(got, expected)
    close(torch.autograd.grad(got, table, cotangent), torch.autograd.grad(expected, table, cotangent))


def test_four_channels_at_half_size_take_the_resampled_table():
    model, x = golden_model(), X[:1, :4, :16, :16]
    close(model.prepare_tokens(x, channels=range(4))[:, :9], model.prepare_tokens(x[:, :2], channels=range(2)))


def test_resample_native_off_takes_the_stored_table():
    model = golden_model(resample_native=False)
    close(model.prepare_tokens(X)[:, :17], golden_model().prepare_tokens(X[:, :1], channels=[0]))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16])
def test_raw_pixels(dtype):
    raw = torch.randint(0, 256 if dtype == torch.uint8 else 65536, X.shape)
    mean, std = raw.float().mean((0, 2, 3)), raw.float().std((0, 2, 3))
    model = golden_model(pixel_mean=mean, pixel_std=std)
    expected = golden_model()((raw.double() - mean[:, None, None]) / std[:, None, None], mask=MASK)
    close(model(raw.to(dtype), mask=MASK), expected)
    close(model(list(raw.to(dtype)), mask=MASK), expected)
    assert model.half().patch_embed.normalisation(raw)[0].equal(mean)


@pytest.mark.parametrize("how", ["autocast", "weights"])
def test_bfloat16_keeps_a_float32_stream(how):
    model, streams = golden_model(dtype=torch.float32 if how == "autocast" else torch.bfloat16), []
    model.blocks[0].register_forward_hook(lambda _, __, out: streams.append(out[0].dtype))
    with torch.autocast("cpu", torch.bfloat16, enabled=how == "autocast"):
        features = model(X.float(), mask=MASK)
        assert model.get_last_selfattention(X.float()).shape == (3, 2, 97, 97)
        with use_backend("reference"):
            plain = model(X.float(), mask=MASK)
    assert (features.dtype, streams[0]) == (model.norm.weight.dtype, torch.float32)
    exact = golden_model()
    assert_passes_match((model, features), (model, plain), (exact, exact(X, mask=MASK)))


def test_drop_path_is_drawn_per_image():
    model = golden_model(hcs=None, drop_path_rate=0.5).train()
    features = model(X[:1, :2].expand(200, -1, -1, -1), channels=[0, 1])
    outcomes = features.round(decimals=6).unique(dim=0, return_counts=True)[1]  # Block 1 has two branches to drop.
    assert len(outcomes) == 4
    assert outcomes.min() > 30


def test_attention_dropout_says_that_it_takes_the_torch_backend():
    with pytest.warns(UserWarning, match="torch backend"):
        model = golden_model(hcs=None, attn_drop_rate=0.3, drop_rate=0.1)
    close(model(X, mask=MASK), golden_model()(X, mask=MASK))
    model.train()
    assert not torch.equal(model(X, mask=MASK), model(X, mask=MASK))
    assert gradients(model, model(X, mask=MASK))["blocks.0.attn.qkv.weight"].abs().sum() > 0


def test_hooks_and_adapters_are_not_fused_away():
    model, seen = golden_model(), []
    expected = model(X)
    model.blocks[1].norm2.register_forward_hook(lambda *_: seen.append("norm"))
    model.blocks[1].attn.qkv = nn.Sequential(model.blocks[1].attn.qkv)
    close(model(X), expected)
    assert seen == ["norm"]
    assert chvit.channelvit_tiny(**SMALL, norm_layer=nn.RMSNorm)(X.float()).isfinite().all()


@pytest.mark.parametrize("hcs", [None, "batch", "balanced"])
def test_an_empty_batch(hcs):
    model = golden_model(hcs=hcs, drop_path_rate=0.1).train()
    assert model(X[:0]).shape == model([]).shape == (0, 32)
    assert not any(grad.any() for grad in gradients(model, model(X[:0])).values())


@pytest.mark.parametrize(
    ("x", "keywords", "message"),
    [
        (X[0], {}, r"x has shape \[6, 32, 32\]; it needs \[B, C, H, W\]"),
        (X.numpy(), {}, "x is a ndarray"),
        (X.long(), {}, "x is torch.int64"),
        (X.to(torch.uint8), {}, "pixel_mean and pixel_std"),
        (X.to("meta"), {}, "x is on meta; it needs to be on cpu"),
        (X[:, :4], {}, "x has 4 channels and the model 6"),
        (X[:, :0], {"channels": []}, "no channel"),
        (X[..., :7], {}, "x is 32 x 7 pixels.*one patch of 8 x 8"),
        (X[:, :2], {"channels": [0, 1, 2]}, r"channels has shape \[3\]; it needs \[2\] or \[3, 2\]"),
        (X[:, :2], {"channels": [0, 6]}, "the id 6 for image 0; it needs ids of 0 to 5"),
        (X[:, :2], {"channels": [-1, 0]}, "the id -1"),
        (X[:, :2], {"channels": [[0, 1], [2, 2], [0, 1]]}, "the id 2 twice for image 1"),
        (X[:, :2], {"channels": [[0, 1], [2], [0, 1]]}, "rows of different lengths"),
        (X[:, :2], {"channels": [0.0, 1.0]}, "integer ids or channel names"),
        (X[:, :2], {"channels": ["DNA", "Golgi"]}, "'Golgi'.*its channels are DNA, ER"),
        (X[:, :2], {"channels": [0, 1], "extra_tokens": {"channels": [0, 1]}}, "give the ids once"),
        (X, {"extra_tokens": {"channel": range(6)}}, "the key 'channel'"),
        (X[:, :2], {"extra_tokens": [0, 1]}, "extra_tokens is a list"),
        (X, {"mask": MASK.int()}, r"mask is torch.int32 \[3, 6\]; it needs bool \[3, 6\]"),
        (X, {"mask": MASK & MASK[:1]}, "image 2 keeps no channel"),
        ([X[0], X[1, 0]], {}, r"x\[1\] has shape \[32, 32\]"),
        ([X[0, :1], X[1, :1]], {"channels": [[0]]}, "channels has 1 entries"),
        ([X[0, :1], X[1, :1, :8]], {"channels": [[0], [9]]}, "the id 9 for image 1"),
    ],
)
@pytest.mark.parametrize("training", [False, True])
def test_bad_calls(x, keywords, message, training):
    with pytest.raises(chvit.InputError, match=message):
        golden_model(channel_names=NAMES).train(training)(x, **keywords)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"depht": 3}, "depht"),
        ({"hcs": "yes"}, "hcs is 'yes'"),
        ({"hcs": "batch", "enable_sample": False}, "give one of the two"),
        ({"num_heads": 5}, "num_heads needs to divide"),
        ({"in_chans": 0}, "in_chans is 0"),
        ({"img_size": 4}, "at least the patch_size"),
        ({"img_size": [32, 64]}, "one side"),
        ({"channel_names": NAMES[:2]}, "a list of 6 names"),
        ({"channel_names": [*NAMES[:5], "dna"]}, "letter case"),
        ({"pixel_mean": [0] * 6}, "pixel_std is None"),
        ({"pixel_mean": [0] * 6, "pixel_std": [0] * 6}, "6 positive numbers"),
    ],
)
def test_bad_keywords(keywords, message):
    with pytest.raises((chvit.InputError, TypeError), match=message):
        chvit.hcs_channelvit_small(**SMALL | keywords)


def test_importing_leaves_time_to_turn_the_interpreter_on():
    subprocess.run([sys.executable, "-c", "import sys, chvit; assert 'triton' not in sys.modules"], check=True)


def test_the_core_runs_without_triton_or_any_extra():
    absent = "triton lightning timm matplotlib typer rich tifffile pyarrow tensorly yaml huggingface_hub PIL h5py"
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({absent.split()})); import chvit, torch;"
        "chvit.hcs_channelvit_tiny(depth=1)(torch.randn(2, 3, 32, 32)).sum().backward()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.gpu
def test_on_a_gpu_pytorch_copies_a_table_of_the_native_size():
    """What docs/model.md says of `resample_native` rests on this."""
    table = torch.randn(1, 5, 14, 14, device="cuda")
    assert torch.equal(F.interpolate(table, scale_factor=14.1 / 14, mode="bicubic"), table)
