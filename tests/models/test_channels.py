"""Adding, dropping, reordering and renaming channels."""

import pytest
import torch

import chvit
from chvit.inference.evaluation import evaluate
from chvit.training.supervised import train
from tests.data.plates import TINY, make_plate, write_table
from tests.models.baselines.small import FACTORIES, NARROW, close, differ, images, small


@pytest.mark.parametrize("name", [name for name in FACTORIES if name != "mean_embedding"])
def test_kept_channels_give_what_they_gave(tmp_path, name):
    model, x = small(name), images(2, 3)
    before, state = model(x, channels=["AGP", "DNA", "ER"]), torch.get_rng_state()
    names = ["agp", "Golgi", "Hoechst", "ER", "RNA"]
    start_from = {"Hoechst": "DNA", "Golgi": 3} | ({"RNA": "ER"} if "multivit" in name else {})
    edited = chvit.with_channels(model, names, start_from)
    assert edited.channel_names == names and not edited.training and torch.get_rng_state().equal(state)
    edited.save(tmp_path / "edited.safetensors")
    edited = chvit.load(tmp_path / "edited.safetensors")
    close(edited(x, channels=["AGP", "Hoechst", "ER"]), before)
    close(edited(x, channels=["Golgi", "Hoechst", "ER"]), before)
    close(chvit.with_channels(model, ["AGP", "DNA", "ER"])(x), before)
    assert not {p.data_ptr() for p in chvit.with_channels(model, model.channel_names).parameters()} & {
        p.data_ptr() for p in model.parameters()
    }


@pytest.mark.parametrize("layout", ["channelvit", "hcs"])
def test_a_new_channel_starts_from_the_mean(layout):
    model = small("channelvit", layout=layout)
    old, new = model.patch_embed.embeddings(), chvit.with_channels(model, ["RNA", "ER"]).patch_embed.embeddings()
    close(new, torch.stack([old.mean(0), old[1]]))


def test_a_new_channel_of_a_vit_reads_as_grey():
    model, x = small("vit"), images(2, 1)
    close(chvit.with_channels(model, ["RNA", "ER"])(x, channels=["RNA"]), model(x.expand(-1, 4, -1, -1)))


def test_the_hierarchical_models():
    options = {"in_chans": 3, "img_size": 64, "embed_dim": 8, "depth": 1, "num_heads": 1, "backbone_options": NARROW}
    for kind in chvit.HierarchicalTransformer, chvit.HierarchicalUNet:
        model, x = kind(backbone="resnet18", **options).double().eval(), images(1, 3, 64, 64)
        close(chvit.with_channels(model, ["c", "a", "b"], {"a": 0, "b": 1, "c": 2})(x[:, [2, 0, 1]]), model(x))


def test_pixel_statistics_follow(caplog):
    model = small("channelvit", pixel_mean=[1, 2, 3, 6], pixel_std=[2, 2, 4, 8])
    config = chvit.with_channels(model, ["AGP", "a", "b", "c"], {"a": "DNA"}, pixels={"b": (10, 20)}).config
    assert (config["pixel_mean"], config["pixel_std"]) == ([6, 1, 10, 3], [8, 2, 20, 4])
    assert caplog.messages[0].startswith("c will be normalised by the mean")


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("vit", {"names": "DNA"}, "needs a list"),
        ("vit", {"names": []}, "one or more"),
        ("vit", {"names": ["DNA", "dna"]}, "differ in more than letter case"),
        ("vit", {"names": ["a"], "start_from": {"a": "Golgi"}}, "'Golgi'; it needs one of DNA, ER"),
        ("vit", {"names": ["a"], "start_from": {"b": "ER"}}, "'b'; it needs one of a"),
        ("vit", {"names": ["a"], "start_from": "ER"}, "needs to map"),
        ("vit", {"names": ["a"], "pixels": {"a": (0, 1)}}, "does not normalise"),
        ("vit", {"names": ["a"], "pixels": {"a": (0, 0)}}, "positive standard deviation"),
        ("multivit", {"names": ["a"]}, "say which one a starts from"),
    ],
)
def test_bad_edits(name, arguments, message):
    with pytest.raises(chvit.InputError, match=message):
        chvit.with_channels(small(name), **arguments)


@pytest.mark.parametrize("classifier", ["linear", "separate", "embedding", "one_hot"])
def test_a_runs_model_keeps_its_classes_and_pixels(tmp_path, classifier):
    table, manifest = make_plate(tmp_path, 10)
    options = {"model_args": TINY["model_args"] | {"classifier": classifier}, "lr": 0.01, "clip": 1, "workers": 0}
    model = train(manifest, tmp_path / "run", **TINY | options)
    edited = chvit.with_channels(model, ["Mito", "RNA", "Golgi"], {"Golgi": "ER"}, pixels={"RNA": (5, 2)})
    edited.save(tmp_path / "edited.safetensors")
    edited, raw = chvit.load(tmp_path / "edited.safetensors"), 20000 + 900 * torch.randn(2, 2, 16, 16)
    new, old = ["Golgi", "Mito"], ["ER", "Mito"]
    expected = model(model.normalize(raw, old), channels=old)
    torch.testing.assert_close(edited(edited.normalize(raw, new), channels=new), expected)
    assert edited.normalize(torch.full((1, 1, 1), 1e6 + 5), ["RNA"]).item() == 5e5
    renamed = [{key.replace("_ER", "_Golgi"): value for key, value in row.items()} for row in table]
    scores = evaluate(edited, write_table(tmp_path / "renamed.csv", renamed), workers=0)
    assert scores["accuracy"] == evaluate(model, manifest, channels="ER,Mito", workers=0)["accuracy"]

    again = train(manifest, tmp_path / "again", init=tmp_path / "run", channels="ER,Mito", epochs=1, lr=0, workers=0)
    torch.testing.assert_close(again(model.normalize(raw, old)), expected)


def test_init_adds_channels(tmp_path, caplog):
    _, manifest = make_plate(tmp_path, 10)
    source = small("channelvit", channel_names=["red", "green", "blue", "dna"]).float()
    source.save(tmp_path / "source.safetensors")
    options = {"init": tmp_path / "source.safetensors", "epochs": 1, "lr": 0, "min_lr": 0, "workers": 0}
    model = train(manifest, tmp_path / "run", model_args=["start_from={ER: green}", "untied=true"], **options).backbone
    old = source.patch_embed.embeddings()
    torch.testing.assert_close(model.patch_embed.embeddings(), torch.stack([old[3], old[1], old.mean(0)]))
    assert model.patch_embed.proj.weight.equal(source.patch_embed.proj.weight.expand(-1, 3, -1, -1, -1))
    assert "so Mito will start from their mean" in caplog.text
    differ(old[1], old.mean(0))
