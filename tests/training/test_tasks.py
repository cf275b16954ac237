"""Several classes, numbers and class weights, scored as scikit-learn scores them."""

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics

from chvit.errors import InputError
from chvit.inference import evaluate, predict
from chvit.trained.tasks import Task
from chvit.training import train
from chvit.training.objectives.supervised import Criterion, class_weights
from tests.data.plates import TINY, read_table, write_table

LEVELS = np.random.default_rng(0).random((60, 2))
OPTIONS = TINY | {"epochs": 10, "hcs": "none", "channel_axis": "first", "drop_path": 0.0, "batch_size": 16}


@pytest.fixture
def manifest(tmp_path, monkeypatch):
    """A table of these labels, whose two channels have the brightness in LEVELS."""
    monkeypatch.chdir(tmp_path)
    for row, levels in enumerate(LEVELS):
        np.save(f"{row}.npy", np.random.default_rng(row).normal(levels[:, None, None], 0.1, (2, 8, 8)))

    def write(labels):
        rows = [
            {"path": f"{i}.npy", "label": own, "split": "train" if i % 3 else "val"} for i, own in enumerate(labels)
        ]
        return write_table("m.csv", rows)

    return write


def held_out():
    predict("run", "m.csv", "p.parquet")
    return pd.read_parquet("p.parquet")[::3], evaluate("run", "m.csv"), read_table("run/metrics.csv")[-1]


def test_several_classes(manifest):
    truth = LEVELS > 0.5
    train(manifest(" | ".join(np.array(["crop", "water"])[own]) for own in truth), "run", task="multilabel", **OPTIONS)
    table, scores, last = held_out()
    chances = table[["Cells_Probability_crop", "Cells_Probability_water"]].to_numpy()
    assert scores["f1"] == pytest.approx(metrics.f1_score(truth[::3], chances >= 0.5, average="macro"))
    assert scores["micro_f1"] == pytest.approx(metrics.f1_score(truth[::3], chances >= 0.5, average="micro"))
    assert scores["mean_average_precision"] == pytest.approx(metrics.average_precision_score(truth[::3], chances))
    assert float(last["val_f1"]) == pytest.approx(scores["f1"], abs=1e-4) and scores["f1"] > 0.7
    assert set(table["Metadata_Prediction"]) == {"", "crop", "water", "crop|water"}


def test_a_number_in_its_own_units_with_decimal_commas(manifest):
    truth = (5000 + 300 * LEVELS[:, 0]).round(2)
    train(
        manifest(f"{own:.2f}".replace(".", ",") for own in truth), "run", task="regress", **OPTIONS | {"batch_size": 4}
    )
    table, scores, last = held_out()
    found = table["Cells_Predicted_label"].astype(float)
    assert scores["r2"] == pytest.approx(metrics.r2_score(truth[::3], found), abs=1e-4) and scores["r2"] > 0.8
    assert scores["rmse"] == pytest.approx(metrics.root_mean_squared_error(truth[::3], found), rel=1e-3)
    assert scores["mae"] == pytest.approx(metrics.mean_absolute_error(truth[::3], found), rel=1e-3)
    assert float(last["val_r2"]) == pytest.approx(scores["r2"], abs=1e-3)


@pytest.mark.parametrize(("cell", "message"), [("high", "row 5"), ("", "row 5"), ("nan", "row 5"), ("1", "in every")])
def test_a_label_that_is_no_number_is_named(manifest, cell, message):
    with pytest.raises(InputError, match=message):
        train(manifest([1] * 4 + [cell] + [1] * 55), "run", task="regress", **OPTIONS)


def test_a_weight_moves_the_answers_towards_its_class(manifest):
    labels, shares = np.random.default_rng(1).choice(["a", "b"], 60), []
    for run, weights in enumerate(["a=20", {"b": 20}]):
        model = train(manifest(labels), f"{run}", class_weights=weights, **OPTIONS | {"epochs": 4})
        shares.append(np.sum(evaluate(model, "m.csv")["confusion"], 0).tolist())
    assert shares == [[20, 0], [0, 20]]


def test_balanced_weights_give_the_usual_loss_on_the_whole_set():
    logits, targets = torch.randn(10, 3), torch.tensor([0] * 6 + [1] * 3 + [2])
    weights = class_weights("balanced", "abc", np.array([6, 3, 1]), None)
    expected = F.cross_entropy(logits, targets, weight=1 / torch.tensor([6.0, 3, 1]))
    torch.testing.assert_close(Criterion(Task(), torch.zeros(3), weights)(logits, targets)["loss"], expected)
    assert class_weights("balanced", "ab", np.array([2, 5]), 10).tolist() == [4, 1]


@pytest.mark.parametrize(
    ("text", "message"), [("c=2", "unknown class 'c'"), ("2,1", "pairs such as"), ("a=-1", "below 0")]
)
def test_bad_weights_are_refused(text, message):
    with pytest.raises(InputError, match=message):
        class_weights(text, ["a", "b"], np.array([1, 1]), None)
