"""Adding, dropping, reordering and renaming the channels of a trained model."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from chvit.errors import InputError
from chvit.models.base import Backbone, check_names
from chvit.models.channels import Sources, channel_sources, find_channel, pick_numbers, remap, remap_head
from chvit.trained.model import TrainedModel

log = logging.getLogger("chvit")

Model = TypeVar("Model", bound=nn.Module)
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
    given = {find_channel(name, names, len(names), "pixels"): value for name, value in (pixels or {}).items()}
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
        pixels[key] = pick_numbers(pixels[key], sources, {i: pair[column] for i, pair in given.items()})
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
