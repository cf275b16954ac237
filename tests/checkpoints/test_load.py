import collections
import json
import sys
import types
from pathlib import Path

import pytest
import safetensors.torch
import torch
from lib.plain_model import PlainChannelViT
from torch import nn

import chvit
from chvit.checkpoints import own
from tests.models.common import SMALL, golden, golden_model, gradients, under

X = torch.randn(2, 6, 32, 32, generator=torch.Generator().manual_seed(0))
close = torch.testing.assert_close


@pytest.mark.parametrize("name", ["channelvit", "hcs_channelvit"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_save_and_load(tmp_path, name, dtype):
    stats = {"pixel_mean": [0.5] * 6, "pixel_std": [2.0] * 6}
    model = golden_model(name, dtype, hcs="balanced", channel_names=list("abcdef"), qk_scale=0.3, **stats)
    model.head = nn.Linear(32, 4, dtype=dtype)
    model.save(tmp_path / "new" / "model.safetensors")
    before = torch.get_rng_state()
    loaded = chvit.load(tmp_path / "new")
    assert torch.equal(torch.get_rng_state(), before)
    assert loaded.config == model.config
    assert list(loaded.state_dict()) == list(model.state_dict())
    assert torch.equal(loaded.head(loaded(X)), model.head(model(X)))
    assert all(parameter.requires_grad for parameter in loaded.parameters())
    assert chvit.load(tmp_path / "new", hcs=None).hcs is None


def test_a_file_of_format_1_still_opens():
    """The file is frozen: never write it again."""
    model = chvit.load(Path(__file__).parent / "format_1.safetensors")
    x = torch.arange(2 * 8 * 8.0).view(1, 2, 8, 8).sin()
    assert (model.hcs, model.channel_names) == ("balanced", ["DNA", "ER"])
    close(model(x)[0, :3], torch.tensor([-1.317542, -0.355004, -0.871834]), atol=1e-5, rtol=0)


def test_either_layout_loads_into_either_model():
    for source, target in ("channelvit", "hcs_channelvit"), ("hcs_channelvit", "channelvit"):
        state, model = golden_model(source).state_dict(), golden_model(target)
        keys = list(state)
        model.load_state_dict(state)
        assert list(state) == keys
        close(model(X.double()), golden_model(source)(X.double()))


@pytest.mark.parametrize("name", ["channelvit", "hcs_channelvit"])
@pytest.mark.parametrize("form", ["pth", "legacy", "safetensors"])
def test_official_state_dicts(tmp_path, name, form):
    state, path = under(golden(name), "weights/"), tmp_path / f"weights.{form}"
    if form == "safetensors":
        safetensors.torch.save_file(state, path)
    else:
        torch.save(state, path, _use_new_zipfile_serialization=form == "pth")
    with pytest.raises(chvit.InputError, match="num_heads="):
        chvit.load(path)
    close(chvit.load(path, num_heads=2).double()(golden(name)["all/images"].double()), golden(name)["all/features"])


def test_a_lightning_checkpoint_opens_without_its_classes(tmp_path, monkeypatch):
    module = types.ModuleType("their_configs")
    module.Config = type("Config", (), {"__module__": "their_configs"})
    config = module.Config()
    config.content, config.cache = {"lr": 0.1, "folder": Path("runs")}, collections.defaultdict(dict)
    model, classifier = chvit.hcs_channelvit_tiny(8, 6, img_size=32, depth=1).eval(), nn.Linear(192, 4)
    state = nn.ModuleDict({"backbone": model, "classifier": classifier}).state_dict()
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "their_configs", module)
        torch.save({"state_dict": state, "epoch": 3, "hyper_parameters": {"cfg": config}}, tmp_path / "last.ckpt")
    loaded = chvit.load(tmp_path / "last.ckpt")
    close(loaded.head(loaded(X)), classifier(model(X)))


def test_no_code_in_a_checkpoint_runs(tmp_path):
    class Toucher:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    torch.save({"state_dict": under(golden("channelvit"), "weights/"), "extra": Toucher()}, tmp_path / "odd.ckpt")
    with pytest.raises(chvit.InputError, match="without running code"):
        chvit.load(tmp_path / "odd.ckpt", num_heads=2)
    assert not (tmp_path / "touched").exists()


def test_bad_files(tmp_path):
    good = tmp_path / "good.safetensors"
    golden_model().save(good)
    (tmp_path / "cut.safetensors").write_bytes(good.read_bytes()[:-100])
    (tmp_path / "text.pth").write_text("not a checkpoint")
    (tmp_path / "empty.pth").touch()
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "other.pth")
    (tmp_path / "cut.pth").write_bytes((tmp_path / "other.pth").read_bytes()[:-50])
    state, header = own.read(good)
    safetensors.torch.save_file(
        state, tmp_path / "later.safetensors", {"chvit": json.dumps(header | {"format_version": 4})}
    )
    for name, message in {
        "absent.pth": "does not exist",
        "cut.safetensors": "not a whole safetensors file",
        "text.pth": "is no checkpoint",
        "empty.pth": "is no checkpoint",
        "cut.pth": "is damaged",
        "other.pth": "has no cls_token",
        "later.safetensors": "format version 4.*upgrade chvit",
    }.items():
        with pytest.raises(chvit.InputError, match=message):
            chvit.load(tmp_path / name)


def test_a_model_that_could_not_be_loaded_is_not_saved(tmp_path):
    model, path = golden_model(), tmp_path / "model.safetensors"
    model.save(path)
    before = path.read_bytes()
    model.extra = nn.Linear(2, 2)
    with pytest.raises(chvit.InputError, match=r"extra\.weight is extra"):
        model.save(path)
    with pytest.raises(chvit.InputError, match="RMSNorm"):
        chvit.channelvit_tiny(**SMALL, norm_layer=nn.RMSNorm).save(path)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_from_official_shares_the_parameters():
    module = PlainChannelViT(32, 8, 6, 32, 2, 2, fused=False).double()
    module.patch_embed.enable_sample = True
    model = chvit.from_official(module.eval())
    assert [id(p) for p in model.parameters()] == [id(p) for p in module.parameters()]
    assert (model.hcs, model.training) == ("batch", False)
    close(model(X.double()), module(X.double(), torch.arange(6)))
    close(gradients(module, model(X.double())), gradients(module, module(X.double(), torch.arange(6))))
    with pytest.raises(chvit.InputError, match="has no cls_token"):
        chvit.from_official(nn.Linear(2, 2))
