"""The module paths of earlier releases, which programs import and whole-model pickles name."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# An old path, and the modules that hold its names now.
_MOVED = {
    "data.formats": "data.images.formats",
    "data.listings": "data.tables.listings",
    "data.manifest": "data.tables.manifest",
    "data.paths": "data.tables.paths",
    "data.writers": "data.tables.writers",
    "doctor": "cli.doctor",
    "fast": "training.graphed training.step",
    "models.ablations": "models.channelvit.model",
    "models.dense": "models.layers.intake",
    "models.factories": "models.catalog",
    "models.encoder": "models.layers.encoder models.layers.block models.layers.attention",
    "models.fan": "models.baselines.fan",
    "models.hierarchical_backbone": "models.hierarchical.stages",
    "models.hierarchical_baselines": "models.hierarchical.baselines",
    "models.hierarchical_patches": "models.hierarchical.patches",
    "models.hierarchical_unet": "models.hierarchical.attended_unet",
    "models.loading": "runs.loading",
    "models.multivit": "models.baselines.multivit",
    "models.official": "checkpoints.official",
    "models.plan": "models.layers.plan",
    "models.pretrained": "checkpoints.hub",
    "models.probed": "runs.probed",
    "models.released": "checkpoints.released",
    "models.scale_block": "models.hierarchical.scale_block",
    "models.scale_tokens": "models.hierarchical.scale_tokens",
    "models.sequences": "models.layers.sequences",
    "models.tokenizer": "models.channelvit.patch_embed",
    "models.trained": "runs.trained",
    "models.unet": "models.hierarchical.unet",
    "models.vit": "models.baselines.vit",
    "training.dino": "training.objectives.dino",
    "training.multicrop": "training.objectives.multicrop",
    "training.objective": "training.objectives.base",
    "training.report": "runs.report",
    "training.schedules": "runs.schedules",
    "training.run_folder": "runs.folder training.resuming",
}
# Classes that pickles name, and that were renamed or merged into another.
_RENAMED = {
    "models.ablations": {"AblatedChannelViT": "ChannelVisionTransformer", "AblatedPatchEmbed": "PatchEmbedPerChannel"},
    "models.hierarchical_backbone": {"Backbone": "Stages"},
}


class _OldPaths:
    """Finds and loads an old path, as a module with the public names of its successors."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_old = name.startswith("chvit.") and name.removeprefix("chvit.") in _MOVED
        return ModuleSpec(name, self) if is_old else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None: ...

    def exec_module(self, module: ModuleType) -> None:
        old = module.__name__.removeprefix("chvit.")
        for successor in _MOVED[old].split():
            names = vars(importlib.import_module(f"chvit.{successor}"))
            vars(module).update({name: value for name, value in names.items() if not name.startswith("_")})
        vars(module).update({was: getattr(module, now) for was, now in _RENAMED.get(old, {}).items()})


def install() -> None:
    """Make the old paths importable. Those of the models are attributes too, as in `chvit.models.unet.UNet`."""
    sys.meta_path.append(_OldPaths())
    for old in _MOVED:
        if old.startswith("models."):
            importlib.import_module(f"chvit.{old}")
