import json

import numpy as np
import pytest
import torch
from sklearn.neighbors import KNeighborsClassifier
from typer.testing import CliRunner

import chvit
from chvit.analysis import classifiers, probe, relevance
from chvit.analysis.config import ProbeConfig
from chvit.cli.app import app
from chvit.inference import evaluate
from chvit.models.baselines.vit import VisionTransformer
from chvit.models.channelvit.model import ChannelVisionTransformer
from chvit.models.hierarchical import ConvClassifier
from chvit.runs import report
from chvit.training import train
from tests.data.plates import CHANNELS, make_plate, read_table, write_table

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _no_curves(monkeypatch):
    """Drawing them takes longer than these runs."""
    monkeypatch.setattr(report, "plot_curves", lambda *_: None)


def small(kind=ChannelVisionTransformer):
    return kind(16, 8, 3, embed_dim=16, depth=5, num_heads=2, channel_names=CHANNELS)


def test_nearest_neighbours_agree_with_scikit_learn(monkeypatch):
    monkeypatch.setattr(classifiers, "_KEYS", 32)
    monkeypatch.setattr(classifiers, "_QUERIES", 16)
    known, labels, queries = torch.randn(100, 6), torch.randint(4, (100,)), torch.randn(50, 6)
    peer = KNeighborsClassifier(7, metric="cosine", weights=lambda distance: np.exp((1 - distance) / 0.07))
    expected = peer.fit(known, labels).predict(queries)
    assert classifiers.nearest_neighbours(known, labels, queries, 4, 7, CPU).tolist() == expected.tolist()


def test_the_linear_probe_finds_a_faint_feature_beside_loud_and_constant_ones():
    labels = torch.arange(200) % 2
    features = torch.stack([3 + 1e-3 * (labels + 0.1 * torch.randn(200)), 50 * torch.randn(200), torch.ones(200)], 1)
    config = ProbeConfig(epochs=20, probe_batch_size=16)
    weight, bias = classifiers.fit_linear(features, labels, 2, config, CPU, lambda *_: None)
    assert torch.equal((features @ weight.T + bias).argmax(1), labels)


def test_the_command_leaves_a_run_that_the_others_can_use(tmp_path):
    manifest, run = make_plate(tmp_path, 30)[1], tmp_path / "probe"
    (source := small().eval()).save(weights := tmp_path / "source.safetensors")
    result = CliRunner().invoke(app, ["probe", str(weights), str(manifest), "--out", str(run), "--json"])
    assert result.exit_code == 0, result.exception
    scores = json.loads(result.stdout)
    assert scores == json.loads((run / "probe.json").read_text())
    assert scores == {"val": {"images": 6, "linear": 1.0, "knn": 1.0, "majority": 0.5}}
    assert len(read_table(run / "metrics.csv")) == 100

    model, x, mask = chvit.load(run), torch.randn(2, 3, 16, 16), torch.tensor([[True, False, False], [True] * 3])
    torch.testing.assert_close(model.backbone.state_dict(), source.state_dict(), rtol=0, atol=0)
    layers = source.get_intermediate_layers(x, n=4, mask=mask)
    expected = torch.stack([torch.cat([layer[i][0] for layer in layers]) for i in range(2)])
    torch.testing.assert_close(model.block_features(x, mask), expected)
    assert relevance(model, x, "NA").shape == (2, 3, 2, 2)
    assert evaluate(model, manifest)["accuracy"] == 1.0
    train(manifest, tmp_path / "tuned", init=run, epochs=1)
    assert (tmp_path / "tuned/splits.csv").read_text() == (run / "splits.csv").read_text()


@pytest.mark.parametrize(
    "build",
    [
        small,
        lambda: small(VisionTransformer),
        lambda: ConvClassifier("resnet18", 5, backbone_options={"channels": [8] * 4}, img_size=32),
    ],
    ids=["channelvit", "vit", "resnet"],
)
def test_the_saved_model_is_the_probe_that_was_scored(tmp_path, build):
    """With labels that mean nothing, so that no other classifier would give the same loss."""
    rows = make_plate(tmp_path, 24)[0]
    rows = [row | {"kind": i // 2 % 3, "split": "train" if i < 14 else "val"} for i, row in enumerate(rows)]
    manifest = write_table(tmp_path / "kinds.csv", rows)
    scores = probe(build(), manifest, run := tmp_path / "probe", label="kind", epochs=5)
    chvit.inference.predict(run, manifest, tmp_path / "predicted.csv")
    held_out = read_table(tmp_path / "predicted.csv")[14:]
    loss = -np.mean([np.log(float(row[f"Cells_Probability_{row['Metadata_kind']}"])) for row in held_out])
    assert loss == pytest.approx(float(read_table(run / "metrics.csv")[-1]["val_loss"]), abs=1e-3)
    assert scores["val"]["linear"] == np.mean([row["Metadata_Prediction"] == row["Metadata_kind"] for row in held_out])
    assert train(manifest, tmp_path / "tuned", init=run, label="kind", epochs=1).class_names == ["0", "1", "2"]


def test_random_weights_and_groups(tmp_path):
    (rows, manifest), source = make_plate(tmp_path, 20), small()
    before = source.cls_token.clone()
    probe(source, manifest, run := tmp_path / "probe", random_weights=True, group="well", seed=1, epochs=1)
    assert torch.equal(source.cls_token, before) and not torch.equal(chvit.load(run).backbone.cls_token, before)
    pairs = {
        (row["Metadata_Well"], own["split"]) for row, own in zip(rows, read_table(run / "splits.csv"), strict=True)
    }
    assert len(pairs) == 10 and {split for _, split in pairs} == {"train", "val"}


def test_nothing_is_overwritten_unasked_and_the_probed_model_never(tmp_path):
    manifest, run = make_plate(tmp_path, 6)[1], tmp_path / "probe"
    probe(small(), manifest, run, epochs=1)
    saved = (run / "model.safetensors").read_bytes()
    for model, options, message in [
        (small(), {}, "pass --overwrite"),
        (run, {"overwrite": True}, "would be replaced"),
        (small(), {"overwrite": True, "blocks": 6}, "features after 5"),
        (small(), {"overwrite": True, "val_fraction": 0}, "nothing to score"),
        (small(), {"overwrite": True, "label": "gene"}, "no column `gene`"),
        (small(), {"overwrite": True, "lr": 1e38}, "an --lr below"),
    ]:
        with pytest.raises(chvit.InputError, match=message):
            probe(model, manifest, run, **options)
    assert (run / "model.safetensors").read_bytes() == saved
    probe(small(), manifest, run, epochs=2, overwrite=True)
    assert len(read_table(run / "metrics.csv")) == 2


def test_a_probe_keeps_its_classifier_its_channels_and_its_size(tmp_path):
    manifest, x = make_plate(tmp_path, 20)[1], torch.randn(2, 2, 24, 24)
    scores = probe(small(), manifest, tmp_path / "probe", channels="ER,DNA", img_size=24, epochs=3)
    model = chvit.load(tmp_path / "probe")
    assert (sorted(model.channel_names), model.framing.img_size) == (["DNA", "ER"], 24)
    assert evaluate(tmp_path / "probe", manifest)["accuracy"] == pytest.approx(scores["val"]["linear"])
    assert model.earlier_head.weight.abs().sum() > 0
    torch.testing.assert_close(chvit.with_channels(model, model.channel_names[::-1])(x.flip(1)), model(x))
    assert torch.equal(relevance(model, x, "1"), relevance(model, x, 1))

    options = {"init": str(tmp_path / "probe"), "epochs": 1, "lr": 0, "min_lr": 0}
    with pytest.raises(chvit.InputError, match="--model has no effect"):
        train(manifest, tmp_path / "tuned", model="vit_small", **options)
    for _ in range(2):
        tuned = train(manifest, tmp_path / "tuned", resume=True, **options)
    assert not torch.allclose(tuned.head.weight, model.head.weight)
    assert "model: null" in (tmp_path / "tuned/config.yaml").read_text()
