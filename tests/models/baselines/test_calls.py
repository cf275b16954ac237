"""Every baseline takes ChannelViT's call forms, and they all mean the same."""

import pytest
import torch

import chvit
from tests.models.baselines.small import BASELINES, FACTORIES, NAMES, TRANSFORMERS, close, differ, images, small

KEEP = torch.tensor([[1, 0, 1, 0], [1, 1, 1, 1], [0, 0, 0, 1]]).bool()


@pytest.mark.parametrize("name", BASELINES)
def test_call_forms_agree(name):
    model, x, wide = small(name), images(), images(1, 2, 32, 64)
    subset = model(x[:, [2, 0]], channels=[2, 0])
    differ(subset, model(x))
    close(model(x[:, [0, 2]], channels=["dna", "Mito"]), subset)
    close(model(x[:, [0, 2]], {"channels": torch.tensor([[0, 2]] * 3)}), subset)
    ids = torch.tensor([[0, 2], [3, 1], [1, 0]])
    own = x[torch.arange(3)[:, None], ids]
    close(model(own, channels=ids), model(x, mask=torch.zeros_like(KEEP).scatter(1, ids, True)))
    alone = torch.cat([model(x[i : i + 1, keep], channels=keep.nonzero()[:, 0]) for i, keep in enumerate(KEEP)])
    close(model(x.masked_fill(~KEEP[..., None, None], torch.nan), mask=KEEP), alone)
    listed = model([x[0, [0, 2]], wide[0], x[2, 3:]], channels=[[0, 2], ["ER", "AGP"], [3]])
    close(listed, torch.cat([alone[:1], model(wide, channels=[1, 3]), alone[2:]]))
    close(model([x[:, :2], wide], channels=[1, 3]), torch.cat([model(b, channels=[1, 3]) for b in (x[:, :2], wide)]))
    assert model(x[:0]).shape == model([]).shape == (0, subset.shape[1])


@pytest.mark.parametrize("name", ["vit", "fan", "fan_linear", "resnet"])
def test_absent_channels_are_zeroed_and_the_rest_scaled(name):
    model, x = small(name), images()
    close(model(x, mask=KEEP), model(x * (KEEP * torch.tensor([[2], [1], [4]]))[..., None, None]))


@pytest.mark.parametrize("mode", ["batch", "sample", "balanced"])
@pytest.mark.parametrize("name", ["vit", "multivit", "fan_linear", "untied", "resnet"])
def test_hcs_draws_as_sample_channels_does_and_only_in_training(name, mode):
    model, x = small(name, hcs=mode), images()
    close(model(x), model(x))
    torch.manual_seed(3)
    sampled = model.train()(x, mask=KEEP)
    torch.manual_seed(3)
    drawn = chvit.sample_channels(KEEP, mode)
    assert not drawn.equal(KEEP)
    model.hcs = None
    close(sampled, model(x, mask=drawn))


@pytest.mark.parametrize("name", BASELINES)
def test_save_and_load(tmp_path, name):
    model, x = small(name, hcs="sample", input_drop=0.1), images()
    model.save(tmp_path / "model.safetensors")
    loaded = chvit.load(tmp_path / "model.safetensors")
    assert (type(loaded), loaded.hcs, loaded.input_drop, loaded.channel_names) == (type(model), "sample", 0.1, NAMES)
    assert loaded(x, mask=KEEP).equal(model(x, mask=KEEP))


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_official_methods(name):
    model, x = small(name), images()
    layers = model.get_intermediate_layers(x, {"channels": torch.arange(4)}, n=2)
    close(layers[1][:, 0], model(x))
    differ(layers[0], layers[1])
    last = model.get_intermediate_layers(x, mask=KEEP)[0]
    close(torch.stack([tokens[0] for tokens in last]), model(x, mask=KEEP))
    tokens, maps = {
        "vit": ((17,), (2, 17, 17)),
        "multivit": ((4, 17), (4, 2, 17, 17)),
        "fan": ((16,), (2, 1, 17)),
    }.get(name.split("_")[0], ((65,), (2, 65, 65)))
    assert model.prepare_tokens(x).shape == (3, *tokens, 16)
    attention = model.get_last_selfattention(x)
    close(attention.sum(-1), torch.ones(3, *maps[:-1]).double())
    assert attention.shape == (3, *maps)
    close(model.get_last_selfattention([x[0], images(1, 4, 16, 24)[0]])[0], attention[0])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16])
@pytest.mark.parametrize("name", ["vit", "multivit", "untied"])
def test_raw_pixels(name, dtype):
    mean, std = torch.tensor([100.0, 50, 20, 70]).double(), torch.tensor([10.0, 30, 50, 70]).double()
    model, plain, raw = small(name, pixel_mean=mean, pixel_std=std), small(name), torch.randint(256, (2, 2, 32, 32))
    plain.load_state_dict(model.state_dict())
    x = (raw - mean[[3, 1], None, None]) / std[[3, 1], None, None]
    close(model(raw.to(dtype), channels=[3, 1]), plain(x, channels=[3, 1]))
    with pytest.raises(chvit.InputError, match="pixel_mean and pixel_std"):
        plain(raw.to(dtype), channels=[3, 1])


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_checkpointing_and_autocast(name):
    model, x, grads = small(name, drop_path_rate=0.3).train(), images(), []
    for model.grad_checkpointing in False, True:
        torch.manual_seed(1)
        grads.append(torch.autograd.grad(model(x, mask=KEEP).pow(3).sum(), list(model.parameters())))
    close(*grads)
    exact = model.eval().float()(x.float(), mask=KEEP)
    with torch.autocast("cpu", torch.bfloat16):
        rough = model(x.float(), mask=KEEP)
    rough.sum().backward()
    assert 0 < (rough - exact).norm() / exact.norm() < 0.05


@pytest.mark.parametrize("name", ["vit", "multivit", "fan", "resnet"])
def test_bad_calls(name):
    model, x = small(name), images()
    for keywords, message in (
        ({"channels": [0, 1, 2, 4]}, "the id 4"),
        ({"channels": [0, 1, 1, 2]}, "the id 1 twice"),
        ({"channels": ["DNA", "ER", "Mito", "Golgi"]}, "'Golgi', which the model does not know"),
        ({"mask": KEEP & torch.tensor([[True], [False], [True]])}, "image 1 keeps no channel"),
        ({"mask": KEEP[:2]}, r"needs bool \[3, 4\]"),
    ):
        with pytest.raises(chvit.InputError, match=message):
            model(x, **keywords)
    with pytest.raises(chvit.InputError, match=r"x has 2 channels|in_chans=4"):
        model(x[:, :2])


@pytest.mark.parametrize(
    ("name", "keywords", "message"),
    [
        ("vit", {"input_drop": 1}, "input_drop is 1"),
        ("channelvit", {"input_drop": -0.1}, "input_drop is -0.1"),
        ("vit", {"hcs": "all"}, "hcs is 'all'"),
        ("multivit", {"pooling": "sum"}, "pooling is 'sum'"),
        ("fan", {"stem": "deep"}, "stem is 'deep'"),
        ("fan", {"patch_size": 14}, "patch_size is 14.*stem='linear'"),
    ],
)
def test_bad_keywords(name, keywords, message):
    with pytest.raises(chvit.InputError, match=message):
        FACTORIES[name](**keywords)
    with pytest.raises(TypeError, match="colour"):
        FACTORIES[name](colour=1)
