"""Every public name, parameter and flag of release 0.1.0. Later code may add to them, and change nothing else."""

import importlib
import json
import pkgutil
import tarfile
from dataclasses import fields
from pathlib import Path

import pytest
import torch

import chvit
from tests.release.surface import REQUIRED, commands, option_classes, parameters, plain, signature_faults

HERE = Path(__file__).parent
RELEASE = json.loads((HERE / "interface.json").read_text())
# None gives the numbers of True on a CPU, and the official ones on a GPU.
NEW_DEFAULTS = {"resample_native": None}
# Random scaling and gain erase a cell's size and its DNA content. A stored run holds the values that it was given.
NEW_RECIPE = {"train": {"min_area": 1.0, "intensity": 0.0}}


def faults_of(old, function):
    new = parameters(function)
    changed = {name: default for name, _, default in new if (name, default) in NEW_DEFAULTS.items()}
    return signature_faults([[name, kind, changed.get(name, default)] for name, kind, default in old], new)


def test_exported_names():
    for package, names in RELEASE["exported"].items():
        assert set(names) <= set(importlib.import_module(package).__all__), package


def test_names_and_their_parameters():
    found = {name: pkgutil.resolve_name(name) for name in RELEASE["names"]}
    faults = {name: faults_of(old, found[name]) for name, old in RELEASE["names"].items() if old is not None}
    assert not {name: own for name, own in faults.items() if own}


def test_methods_and_attributes_of_models(tmp_path):
    with tarfile.open(HERE / "stored.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    faults = {}
    for name, members in RELEASE["members"].items():
        model = chvit.load(tmp_path / "models" / f"{name}.safetensors")
        for member, old in members.items():
            if not hasattr(model, member):
                faults[f"{name}.{member}"] = ["is gone"]
            elif old is not None and (own := faults_of(old, getattr(model, member))):
                faults[f"{name}.{member}"] = own
    assert not faults


@pytest.mark.filterwarnings("ignore:.*attn_drop_rate")
@pytest.mark.parametrize("name", RELEASE["factories"])
def test_factories_take_their_keywords_and_build_the_same_sizes(name):
    factory, old = getattr(chvit, name), RELEASE["factories"][name]
    with torch.device("meta"):
        default, given = factory(), factory(**old["keywords"] | {"norm_layer": torch.nn.LayerNorm})
    assert (default.hcs, sum(p.numel() for p in default.parameters())) == (old["hcs"], old["parameters"])
    kept = {key: value for key, value in old["keywords"].items() if key not in ("norm_layer", "enable_sample")}
    assert given.grad_checkpointing == kept.pop("grad_checkpointing")
    assert {key: plain(given.config[key]) for key in kept} == kept


def test_commands_and_their_flags():
    found = commands()
    for name, old in RELEASE["commands"].items():
        arguments, flags = found[name]["arguments"], found[name]["flags"]
        assert arguments[: len(old["arguments"])] == old["arguments"], name
        assert not any(required for _, required in arguments[len(old["arguments"]) :]), name
        assert {flag: flags.get(flag) for flag in old["flags"]} == old["flags"], name
        assert {flag for flag in flags if flags[flag]["default"] == REQUIRED} <= set(old["flags"]), name


@pytest.mark.parametrize("command", RELEASE["options"])
def test_option_keywords_their_defaults_and_their_choices(command):
    kind, old = option_classes()[command], RELEASE["options"][command]
    assert set(old) <= {spec.name for spec in fields(kind)}
    defaults = kind.build({})
    expected = {name: own["default"] for name, own in old.items()} | NEW_RECIPE.get(command, {})
    assert {name: getattr(defaults, name) for name in old} == expected
    for name, own in old.items():
        assert [getattr(kind.build({name: choice}), name) for choice in own["choices"]] == own["choices"]


@pytest.mark.parametrize(
    ("later", "fault"),
    [
        (lambda x, n=1, more=0, *, scale=None, other=None: None, None),
        (lambda x, n=1, scale=None: None, None),
        (lambda x, n=1: None, "scale is gone"),
        (lambda images=None, n=1, *, scale=None: None, "x is gone"),
        (lambda x, more=0, n=1, *, scale=None: None, "n is no longer argument 2"),
        (lambda x, *, n=1, scale=None: None, "n is no longer argument 2"),
        (lambda x, /, n=1, *, scale=None: None, "x is no longer a keyword"),
        (lambda x, n=2, *, scale=None: None, "n defaults to 2, not 1"),
        (lambda x, n, *, scale=None: None, "n defaults to '<required>', not 1"),
        (lambda x, n=1, *, scale=None, other: None, "other is new and required"),
    ],
)
def test_the_comparison_finds_each_kind_of_break(later, fault):
    assert faults_of(parameters(lambda x, n=1, *, scale=None: None), later) == ([fault] if fault else [])
