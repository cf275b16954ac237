"""The public interface as JSON, and the ways in which a later one breaks it."""

import inspect
from pathlib import PurePath

import torch
import typer

REQUIRED = "<required>"
_POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def plain(value):
    """A default as JSON."""
    if value is inspect.Parameter.empty:
        return REQUIRED
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    if isinstance(value, torch.dtype | PurePath):
        return str(value)
    return value.__name__ if isinstance(value, type) else value


def parameters(function):
    """[name, kind, default] of each parameter."""
    found = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, plain(p.default)] for p in found if p.name != "self"]


def signature_faults(old, new):
    """Why a call that fitted the parameters `old` may not fit `new`, or may mean something else.

    A keyword that now goes to `**keywords` passes here: `test_interface.py` calls the factories with each.
    """
    by_name, kinds = {name: (kind, default) for name, kind, default in new}, {kind for _, kind, _ in new}
    positions = [name for name, kind, _ in new if kind in _POSITIONAL]
    faults = []
    for index, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR_"):
            continue
        if name not in by_name:
            forwarded = "VAR_KEYWORD" in kinds and (kind == "KEYWORD_ONLY" or "VAR_POSITIONAL" in kinds)
            faults += [] if forwarded else [f"{name} is gone"]
        elif kind in _POSITIONAL and positions[index : index + 1] != [name]:
            faults.append(f"{name} is no longer argument {index + 1}")
        elif by_name[name][0] == "POSITIONAL_ONLY" != kind:
            faults.append(f"{name} is no longer a keyword")
        elif default not in (REQUIRED, by_name[name][1]):
            faults.append(f"{name} defaults to {by_name[name][1]!r}, not {default!r}")
    known = {name for name, _, _ in old}
    added = [name for name, kind, default in new if name not in known and default == REQUIRED and "VAR_" not in kind]
    return faults + [f"{name} is new and required" for name in added]


def commands():
    """For each command, its arguments in order and what each flag takes."""
    from chvit.cli.app import app

    found = {}
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [[p.name, p.required] for p in command.params if p.param_type_name == "argument"]
        flags = {
            flag: {"switch": p.is_flag, "repeats": p.multiple, "default": REQUIRED if p.required else plain(p.default)}
            for p in command.params
            if p.param_type_name == "option"
            for flag in (*p.opts, *p.secondary_opts)
        }
        found[name] = {"arguments": arguments, "flags": flags}
    return found


def option_classes():
    """The class that holds the keywords of each command's Python function."""
    from chvit.analysis.config import ExplainConfig, ProbeConfig
    from chvit.inference.config import EmbedConfig, EvalConfig, PredictConfig
    from chvit.training.config import TrainConfig
    from chvit.training.pretraining import PretrainConfig

    return {
        "train": TrainConfig,
        "pretrain": PretrainConfig,
        "probe": ProbeConfig,
        "eval": EvalConfig,
        "predict": PredictConfig,
        "embed": EmbedConfig,
        "explain": ExplainConfig,
    }
