"""A ChannelViT from an ordinary ViT, against the transformers package's own model."""

import json

import huggingface_hub
import pytest
import torch
import transformers

import chvit
from chvit.checkpoints.hub import hub_name
from chvit.inference import embed
from chvit.training.supervised import train
from tests.data.plates import make_plate

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 28, "patch_size": 7}


def write(folder, kind, **settings):
    if kind == "vit":
        config = transformers.ViTConfig(intermediate_size=40, num_labels=5, **SIZES | settings)
        source = transformers.ViTForImageClassification(config)
    elif kind == "registers":
        source = transformers.Dinov2WithRegistersModel(transformers.Dinov2WithRegistersConfig(**SIZES | settings))
    else:
        source = transformers.Dinov2Model(transformers.Dinov2Config(**SIZES | settings))
    with torch.no_grad():
        for parameter in source.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    source.save_pretrained(folder)
    return source.eval()


def grey(x):
    return x.expand(-1, 3, -1, -1)


@torch.no_grad()
def test_dinov2_small_matches_its_source():
    name = "facebook/dinov2-small"
    try:
        for file in "config.json", "model.safetensors":
            huggingface_hub.hf_hub_download(name, file)
    except Exception as error:
        pytest.skip(f"the Hugging Face Hub cannot be reached: {type(error).__name__}")
    source, model = transformers.Dinov2Model.from_pretrained(name), chvit.load(name, channel_names=["DNA", "ER"])
    for size in (224, 224), (70, 112):
        x = torch.randn(1, 1, *size)
        torch.testing.assert_close(model(x, channels=["ER"]), source(grey(x)).pooler_output, rtol=0, atol=1e-4)
    x = torch.randn(1, 3, 70, 112)
    torch.testing.assert_close(chvit.load(f"hf:{name}", model="vit")(x), source(x).pooler_output, rtol=0, atol=1e-4)


@pytest.mark.parametrize("size", [(28, 28), (14, 14), (28, 49), (14, 56)])
@pytest.mark.parametrize(
    ("kind", "settings"), [("vit", {}), ("vit", {"qkv_bias": False}), ("dinov2", {}), ("registers", {})]
)
def test_one_channel_gives_what_the_source_gives(tmp_path, kind, settings, size):
    source, x = write(tmp_path, kind, **settings), torch.randn(2, 1, *size)
    chvit.load(tmp_path, in_chans=5).save(tmp_path / "own.safetensors")
    model = chvit.load(tmp_path / "own.safetensors")
    expected = source.base_model(grey(x), interpolate_pos_encoding=True).last_hidden_state
    assert model.channels_are_alike
    torch.testing.assert_close(model.get_intermediate_layers(x, channels=[4])[0], expected, rtol=0, atol=1e-5)
    if kind == "vit":
        logits = source(grey(x), interpolate_pos_encoding=True).logits
        torch.testing.assert_close(model.head(model(x, channels=[0])), logits, rtol=0, atol=1e-5)


@pytest.mark.parametrize("size", [(28, 28), (14, 56)])
@pytest.mark.parametrize("kind", ["vit", "dinov2", "registers"])
def test_as_a_vit_it_equals_its_source_on_rgb(tmp_path, kind, size):
    source, x = write(tmp_path, kind), torch.randn(2, 3, *size)
    chvit.load(tmp_path, model="vit").save(tmp_path / "own.safetensors")
    expected = source.base_model(x, interpolate_pos_encoding=True).last_hidden_state
    (tokens,) = chvit.load(tmp_path / "own.safetensors").get_intermediate_layers(x)
    torch.testing.assert_close(tokens, expected, rtol=0, atol=1e-5)
    for source, keywords, message in [
        (tmp_path, {"model": "vit", "in_chans": 5}, "with_channels gives it others"),
        (tmp_path, {"model": "swin"}, "'channelvit' or 'vit'"),
        (tmp_path / "own.safetensors", {"model": "vit"}, "holds its own kind"),
    ]:
        with pytest.raises(chvit.InputError, match=message):
            chvit.load(source, **keywords)


def test_keywords(tmp_path):
    write(tmp_path, "vit")
    model = chvit.load(tmp_path, num_classes=2, hcs="balanced", untied=True)
    assert (model.in_chans, model.head.out_features, model.hcs) == (3, 2, "balanced")
    assert model.patch_embed.proj.weight.shape == (16, 3, 1, 7, 7)
    with pytest.raises(chvit.InputError, match="has patch_size=7"):
        chvit.load(tmp_path, patch_size=8)


def test_init_by_hub_name(tmp_path, monkeypatch, caplog):
    source, (_, manifest) = write(tmp_path / "me/vit", "dinov2"), make_plate(tmp_path, 10)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda name, file: str(tmp_path / name / file))
    options = {"init": "hf:me/vit", "epochs": 1, "workers": 0}
    train(manifest, tmp_path / "still", lr=0, min_lr=0, **options)
    model, x = chvit.load(tmp_path / "still"), torch.randn(2, 1, 14, 14)
    torch.testing.assert_close(model.features(x, channels=["ER"]), source(grey(x)).pooler_output, rtol=0, atol=1e-5)
    assert model.framing.img_size == 14 and "--init" not in caplog.text
    embeddings = train(manifest, tmp_path / "moved", lr=0.01, batch_size=2, **options).backbone.patch_embed.embeddings()
    assert torch.pdist(embeddings).min() > 1e-3


def test_only_hub_names_go_to_the_hub():
    names = ["google/vit-base-patch16-224", "facebook/dinov2-small", "hf:me/vit", "runs/first", "google/vit/run"]
    assert [hub_name(name) for name in names] == [*names[:2], "me/vit", None, None]


def test_an_unreachable_hub(monkeypatch):
    def offline(name, file):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    with pytest.raises(chvit.InputError, match=r"cannot be downloaded.*give a folder"):
        chvit.load("facebook/dinov2-small")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "swin"}, "type 'swin'"),
        ({"use_swiglu_ffn": True}, "plain GELU"),
        ({"image_size": [28, 56]}, "oblong"),
        ({"model_type": "vit"}, "has no encoder.layer.0.layernorm_before"),
    ],
)
def test_other_models_are_refused(tmp_path, change, message):
    write(tmp_path, "dinov2")
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(chvit.InputError, match=message):
        chvit.load(tmp_path)


def test_a_vit_embeds_a_manifest_of_any_channels(tmp_path):
    write(tmp_path / "vit", "vit")
    table, manifest = make_plate(tmp_path, rows=4)
    assert embed(tmp_path / "vit", manifest, tmp_path / "e.csv", channels="DNA,ER") == len(table)
