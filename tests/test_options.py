"""Options are converted to their types, wherever they came from."""

import json
import math
import re
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import yaml

from chvit.errors import InputError
from chvit.options import read_config
from chvit.training.config import TrainConfig


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("epochs", " 3 ", 3), ("epochs", "1e3", 1000), ("epochs", "010", 10), ("epochs", 2.0, 2),
        ("epochs", np.int64(3), 3), ("lr", 1, 1.0), ("lr", "1e-3", 1e-3), ("lr", np.float32(0.5), 0.5),
        ("cache", "No", False), ("hcs", "Balanced", "balanced"), ("label", Path("dose"), "dose"),
        ("channels", "007, NO", ["007", "NO"]), ("model_args", "a=1e-1,b=[1,2]", {"a": 0.1, "b": [1, 2]}),
    ],
)  # fmt: skip
def test_a_value_takes_the_type_of_its_option(name, given, expected):
    found = getattr(TrainConfig.build({name: given}), name)
    assert (found, type(found)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("name", "given", "message"),
    [
        ("epochs", True, "--epochs is True; it must be a whole number"),
        ("epochs", "2.5", "--epochs is '2.5'; it must be a whole number"),
        ("epochs", None, "--epochs is None; it must be a whole number"),
        ("lr", "1,5", "--lr is '1,5'; it must be a number"),
        ("lr", math.inf, "--lr is inf; it must be at least 0"),
        ("min_area", 2, "--min-area is 2.0; it must be at most 1"),
        ("val_fraction", 1, "--val-fraction is 1.0; it must be below 1"),
        ("cache", "maybe", "--cache is 'maybe'; it must be true or false"),
        ("label", 3, "--label is 3; it must be text"),
        ("channels", 3, "--channels is 3; it must be a list"),
        ("model_args", "depth", "--model-args is 'depth'; it must be KEY=VALUE pairs"),
    ],
)
def test_a_bad_value_is_named_with_what_it_must_be(name, given, message):
    with pytest.raises(InputError, match=f"^{re.escape(message)}$"):
        TrainConfig.build({name: given})


def test_values_as_flags_give_them():
    config = TrainConfig.build({"epochs": 3, "lr": 0.1, "cache": False, "channels": "A,B", "model_args": ["depth=2"]})
    assert (config.epochs, config.channels, config.model_args) == (3, ["A", "B"], {"depth": 2})


def test_the_config_of_a_run_is_read_as_it_was_written(tmp_path):
    config = TrainConfig(nodata=math.nan, channels=["007"], model_args={"depth": 2}, label="1", rgb=True)
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(asdict(config)))
    assert repr(TrainConfig.build(read_config(tmp_path / "c.yaml", TrainConfig))) == repr(config)


def test_a_number_in_a_config_is_decimal(tmp_path):
    (tmp_path / "c.yaml").write_text("seed: 010\n")
    assert TrainConfig.build(read_config(tmp_path / "c.yaml", TrainConfig)).seed == 10


def test_a_json_config_is_read_as_json(tmp_path):
    (tmp_path / "c.json").write_text(json.dumps({"label": "𠮷田", "rename": {"Hoechst": 405}, "lr": 1e-7}, indent="\t"))
    config = TrainConfig.build(read_config(tmp_path / "c.json", TrainConfig))
    assert (config.label, config.rename, config.lr) == ("𠮷田", {"Hoechst": "405"}, 1e-7)


@pytest.mark.parametrize("name", ["c.json", "c.toml", "c.yaml"])
def test_an_empty_config_does_not_pass_for_the_defaults(tmp_path, name):
    (tmp_path / name).touch()
    with pytest.raises(InputError, match=f"the config .*{name}"):
        read_config(tmp_path / name, TrainConfig)
