"""Adding, dropping, reordering and renaming the channels of a backbone, a classifier or a run's model."""

import logging
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from chvit.errors import InputError
from chvit.models import classifiers
from chvit.models.base import Backbone, check_names
from chvit.models.saving import other_settings, shapes_only
from chvit.trained.model import TrainedModel

log = logging.getLogger("chvit")

Model = TypeVar("Model", bound=nn.Module)
Sources = Sequence[int | None]  # for each new channel, the old one that it starts from, or None for their mean
Pixels = Mapping[str, tuple[float, float]]


def with_channels(
    model: Model,
    names: Sequence[str],
    start_from: Mapping[str, str | int | None] | None = None,
    *,
    pixels: Pixels | None = None,
) -> Model:
    """A copy of `model` that has the channels `names`, in that order.

    A name that the model has keeps its weights. `start_from` maps a name to the old channel (a name or an id) that it
    is a copy of, which also renames one. Any other starts from the mean of the old channels. Where the model normalises
    raw pixels, `pixels` maps a name to its mean and standard deviation.
    """
    if not isinstance(model, Backbone | TrainedModel):
        raise InputError(f"model is a {type(model).__name__}; it needs to be one of chvit's own, as chvit.load gives")
    if isinstance(names, str) or not len(names):
        raise InputError(f"names is {names!r}; it needs a list of one or more channel names")
    check_names(names, len(names))
    backbone: Any = model.backbone if isinstance(model, TrainedModel) else model
    sources = channel_sources(model.channel_names, backbone.in_chans, names, start_from)
    given = {_find(name, names, len(names), "pixels"): value for name, value in (pixels or {}).items()}
    if any(not isinstance(value, Sequence) or len(value) != 2 or not value[1] > 0 for value in given.values()):
        raise InputError(f"pixels is {pixels}; each name needs a mean and a positive standard deviation")
    normalises = backbone is not model or model.config.get("pixel_mean") is not None
    if given and not normalises:
        raise InputError("pixels was given, and this model does not normalise its input; leave it out")
    guessed = [name for i, name in enumerate(names) if sources[i] is None and i not in given]
    if guessed and normalises:
        log.warning(
            f"{', '.join(guessed)} will be normalised by the mean of the old channels' statistics; "
            f"give the true ones as pixels={{{guessed[0]!r}: (mean, std)}}."
        )
    edited: Any = (
        _remap_trained(model, names, sources, given)
        if isinstance(model, TrainedModel)
        else remap(backbone, names, sources, given)
    )
    return edited.train(model.training)


def _remap_trained(model: Any, names: Sequence[str], sources: Sources, given: Mapping[int, Any]) -> Any:
    config, old = dict(model.config), model.channel_names
    pixels = config["pixels"] = dict(config["pixels"])
    for column, key in enumerate(("mean", "std")):
        pixels[key] = _pick_numbers(pixels[key], sources, {i: pair[column] for i, pair in given.items()})
    widest = torch.finfo(torch.float32).max
    for key, bound in ("low", -widest), ("high", widest):  # A channel with new statistics is not clipped.
        if pixels.get(key):
            pixels[key] = [bound if at is None or i in given else pixels[key][at] for i, at in enumerate(sources)]
    reading = config["reading"] = dict(config["reading"])
    if not set(names) <= set(old) or given:
        reading.pop("plates", None)
    if (levels := reading.pop("levels", None)) and None not in sources and not given:
        reading["levels"] = [levels[source] for source in sources]
    new_names = {old[at].casefold(): name for name, at in zip(names, sources, strict=True) if at is not None}
    new_names |= {name.casefold(): name for name in names}
    if "channel_names" in reading:  # The planes of the training files, under their new names.
        reading["channel_names"] = [new_names.get(name.casefold(), name) for name in reading["channel_names"]]
    if "rename" in reading:
        reading["rename"] = {key: new_names.get(name.casefold(), name) for key, name in reading["rename"].items()}
    if set(range(len(old))) - set(sources):
        reading["selected"] = True  # Files may still hold the dropped channels.
    with torch.random.fork_rng([]):
        edited = type(model)(**config | {"backbone": remap(model.backbone, names, sources), "channel_names": names})
    for name, part in model.named_children():  # A probe's classifier has more parts than `head`.
        if name != "backbone":
            edited.get_submodule(name).load_state_dict(remap_head(part, sources), assign=True)
    return edited


def channel_sources(own: Sequence[str] | None, count: int, names: Sequence[str], start_from: Any) -> list[int | None]:
    """For each of `names`, the one among the `count` channels `own` that it starts from."""
    if start_from is not None and not isinstance(start_from, Mapping):
        raise InputError(f"start_from is {start_from!r}; it needs to map new channels to old ones, as {{ER: DNA}}")
    places = {name.casefold(): place for place, name in enumerate(own or ())}
    sources = [places.get(name.casefold()) for name in names]
    for new, old in (start_from or {}).items():
        sources[_find(str(new), names, 0, "start_from")] = None if old is None else _find(old, own, count, "start_from")
    return sources


def _find(channel: Any, names: Sequence[str] | None, count: int, argument: str) -> int:
    folded = [name.casefold() for name in names or ()]
    if isinstance(channel, int) and 0 <= channel < count:
        return channel
    if str(channel).casefold() in folded:
        return folded.index(str(channel).casefold())
    known = ", ".join(names) if names else f"the ids 0 to {count - 1}, as the model names no channels"
    raise InputError(f"{argument} has the channel {channel!r}; it needs one of {known}")


def remap(model: Backbone, names: Sequence[str], sources: Sources, pixels: Mapping[int, Any] | None = None) -> Any:
    """A copy of a backbone with these channels. Those that it keeps give, on their own, what they gave before."""
    config, count = dict(model.config), model.config["in_chans"]
    state = {key: value.clone() for key, value in model.state_dict().items()}
    if model.reads == "branches":
        state = _remap_vits(state, names, sources)
    elif list(sources) != list(range(count)):
        # A filter over all channels reads them scaled by C / m, so it shrinks as C grows.
        scale = 1 if model.reads == "tokens" else count / len(names)
        for key, axis in _channel_axes(model).items():
            state[key] = _pick(state[key], axis, sources) * scale
    config["in_chans"] = len(names)
    if "channel_names" in config:
        config["channel_names"] = list(names)
    if config.get("pixel_mean") is not None:
        for column, key in enumerate(("pixel_mean", "pixel_std")):
            config[key] = _pick_numbers(config[key], sources, {i: pair[column] for i, pair in (pixels or {}).items()})
    with torch.random.fork_rng([]):
        edited = type(model).from_config(config)
    if fault := other_settings(model, edited):
        raise InputError(
            f"the model cannot be built again with other channels ({fault}); edit its state_dict() instead"
        )
    edited.load_state_dict(state, assign=True)
    for name, parameter in edited.named_parameters():
        if model.reads != "branches":
            parameter.requires_grad_(model.get_parameter(name).requires_grad)
    if model.gives == "features":
        edited.grad_checkpointing, edited.bfloat16_stream = model.grad_checkpointing, model.bfloat16_stream
    return edited.to(next(model.parameters()).device)


def remap_head(head: nn.Module, sources: Sources) -> dict[str, Tensor]:
    """The state of a classifier for these channels. Only one that knows of channels changes."""
    state = {key: value.clone() for key, value in head.state_dict().items()}
    if isinstance(head, classifiers.CodedClassifier):
        key = "embed.weight" if "embed.weight" in state else "code.weight"
        state[key] = _pick(state[key], 1, sources)
    elif isinstance(head, classifiers.ChannelsClassifier):
        state |= {"weight": _pick(state["weight"], 1, sources), "usual": _pick(state["usual"], 0, sources)}
    elif isinstance(head, classifiers.SeparateClassifiers):
        # A combination takes the classifier of the old channels in it; with none of them, that of all channels.
        numbers, old = torch.arange(1, 2 ** len(sources)), torch.zeros(2 ** len(sources) - 1, head.channels).bool()
        for bit, source in enumerate(sources):
            if source is not None:
                old[:, source] |= (numbers >> bit & 1).bool()
        rows = classifiers.combination_rows(old | ~old.any(1, keepdim=True))
        state = {"weight": state["weight"][rows], "bias": state["bias"].view(-1, head.out_features)[rows].flatten()}
    return state


def _remap_vits(state: dict[str, Tensor], names: Sequence[str], sources: Sources) -> dict[str, Tensor]:
    edited = {key: value for key, value in state.items() if not key.startswith("vits.")}
    for new, (name, old) in enumerate(zip(names, sources, strict=True)):
        if old is None:
            raise InputError(
                f"a MultiViT's ViTs are trained apart, and the mean of their weights is no model; say which one {name} "
                "starts from, with start_from"
            )
        own = {key.split(".", 2)[2]: value for key, value in state.items() if key.startswith(f"vits.{old}.")}
        edited |= {f"vits.{new}.{key}": value.clone() for key, value in own.items()}
    return edited


def _channel_axes(model: Any) -> dict[str, int]:
    """The tensors with an entry per channel, and its axis: those that grow when the model is built with one more."""
    count = model.config["in_chans"]
    unset = {key: None for key in ("channel_names", "pixel_mean", "pixel_std") if key in model.config}
    axes = {}
    if not any(isinstance(value, nn.Module) for value in model.config.values()):
        with shapes_only():
            wider = type(model).from_config(model.config | unset | {"in_chans": count + 1}).state_dict()
        for key, value in model.state_dict().items():
            sizes = list(zip(value.shape, wider[key].shape, strict=True))
            if (count, count + 1) in sizes:
                axes[key] = sizes.index((count, count + 1))
    if not axes:
        raise InputError("the model has a backbone module of your own; change the channels of its first layer yourself")
    return axes


def _pick(weights: Tensor, axis: int, sources: Sources) -> Tensor:
    return torch.stack([weights.mean(axis) if at is None else weights.select(axis, at) for at in sources], axis)


def _pick_numbers(values: Sequence[float], sources: Sources, given: Mapping[int, float]) -> list[float]:
    return [float(given.get(i, statistics.fmean(values) if at is None else values[at])) for i, at in enumerate(sources)]
