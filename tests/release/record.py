"""Writes `interface.json` and `stored.tar.xz`. They pin release 0.1.0: never write them with later code.

git worktree add ../release e791c2b && PYTHONPATH=../release python tests/release/record.py
"""

# ruff: noqa: I001  (it imports the modules of the release, some of which have moved since)

import contextlib
import dataclasses
import importlib
import json
import pkgutil
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import safetensors.torch
import tifffile
import torch
from open_stored import outputs
from surface import REQUIRED, commands, option_classes, parameters, plain

import chvit
from chvit.models.factories import MODELS
from chvit.models.hierarchical_baselines import ConvClassifier, HybridViT
from chvit.models.pretrained import ConvertedChannelViT
from chvit.models.probed import ProbedModel
from chvit.models.trained import TrainedModel
from chvit.models.unet import UNet
from chvit.training import pretrain, train

HERE = Path(__file__).parent
PACKAGES = [
    *("chvit", "chvit.analysis", "chvit.inference", "chvit.segmentation", "chvit.training", "chvit_kernels"),
    *(f"chvit_kernels.{op}" for op in ("attention", "layer_norm", "patch_embed", "scale_attention")),
]
DOCUMENTED = """
    chvit:__version__ chvit.cli.app:main chvit.data.writers:write_csv chvit.files:atomic_write
    chvit.errors:InputError chvit.errors:MissingExtraError chvit.errors:require
    chvit.models.ablations:with_mean_embedding chvit.models.classifiers:make_classifier
    chvit.models.hierarchical:HierarchicalTransformer chvit.models.hierarchical_unet:HierarchicalUNet
    chvit.models.hierarchical_baselines:ConvClassifier chvit.models.hierarchical_baselines:HybridViT
    chvit.models.scale_block:ScaleBlock chvit.models.scale_tokens:ScaleTokenizer chvit.models.unet:UNet
""".split()  # noqa: SIM905
CALLS = """
    chvit:GraphedStep.__call__ chvit.models.scale_block:ScaleBlock.forward
    chvit.models.scale_tokens:ScaleTokenizer.forward chvit.models.scale_tokens:ScaleTokenizer.to_maps
""".split()  # noqa: SIM905
MEMBERS = """
    forward forward_features prepare_tokens get_intermediate_layers get_last_selfattention plan save features normalize
    classify backbone blocks norm head patch_embed pos_embed pos_drop cls_token vits mlp embed_dim num_features out_dim
    in_chans hcs channel_names class_names grad_checkpointing config
""".split()  # noqa: SIM905

NAMES = ["DNA", "ER", "Mito"]
VIT = {"img_size": 32, "patch_size": 8, "in_chans": 3, "embed_dim": 16, "depth": 2, "num_heads": 2, "mlp_ratio": 1.0}
CNN = {"img_size": 64, "num_classes": 2, "backbone_options": {"channels": (4, 4, 4, 4), "layers": (1, 1, 1, 1)}}
ATTENTION = {"embed_dim": 16, "depth": 1, "num_heads": 1, "mlp_ratio": 1.0}
# A value for each keyword that a factory hands on. The release is asked which of them each one takes.
KEYWORDS = {
    **VIT, "depth": 1, "num_classes": 2, "qkv_bias": False, "qk_scale": 0.5, "drop_rate": 0.1, "attn_drop_rate": 0.1,
    "drop_path_rate": 0.1, "norm_layer": "LayerNorm", "enable_sample": True, "hcs": "sample", "channel_names": NAMES,
    "pixel_mean": [1, 2, 3], "pixel_std": [1, 2, 3], "grad_checkpointing": True, "layout": "hcs", "layer_scale": 0.1,
    "resample_native": False, "untied": True, "mean_embedding": True, "input_drop": 0.1, "pooling": "max",
    "stem": "linear",
}  # fmt: skip


def trained(backbone, kind=TrainedModel, size=32, classes=("a", "b"), **keywords):
    pixels = {"mean": [0.5, 0.0, -1.0], "std": [2.0, 1.0, 0.5]}
    return kind(backbone, NAMES, pixels, {"img_size": size, "fit": "resize"}, classes, **keywords)


def models():
    def channelvit(**keywords):
        return chvit.hcs_channelvit_tiny(**VIT, channel_names=NAMES, **keywords)

    return {
        "channelvit": chvit.channelvit_tiny(**VIT, num_classes=2),
        "hcs_channelvit": channelvit(hcs="balanced", drop_path_rate=0.1, pixel_mean=[1, 0, 2], pixel_std=[2, 1, 3]),
        "checkpointed": channelvit(layer_scale=0.5, resample_native=False, grad_checkpointing=True, drop_rate=0.1),
        "ablated": channelvit(untied=True, mean_embedding=True, input_drop=0.1),
        "converted": ConvertedChannelViT(**VIT, layer_scale=1.0),
        "vit": chvit.hcs_vit_tiny(**VIT, pixel_mean=[1, 0, 2], pixel_std=[2, 1, 3], drop_path_rate=0.1),
        "multivit": chvit.multivit_tiny(**VIT | {"depth": 1}, pooling="max"),
        "fan": chvit.fan_small_12_p16_224(**VIT | {"depth": 1}),
        "hierarchical": chvit.HierarchicalTransformer(**CNN, **ATTENTION),
        "hierarchical_bare": chvit.HierarchicalTransformer(**CNN, **ATTENTION, patch_layers="bare", scales=2),
        "hybrid_vit": HybridViT(**CNN, **ATTENTION),
        "resnet": ConvClassifier(**CNN, channel_names=NAMES),
        "unet": UNet(img_size=64, width=1),
        "hierarchical_unet": chvit.HierarchicalUNet(**CNN, **ATTENTION, width=1, backbone="resnet18"),
        "trained": trained(channelvit(), reading={"label": "dose"}),
        "trained_separate": trained(channelvit(), classifier="separate"),
        "trained_embedding": trained(channelvit(), classifier="embedding"),
        "trained_features": trained(chvit.vit_tiny(**VIT), classes=()),
        "trained_resnet": trained(ConvClassifier(**CNN), size=64),
        "trained_unet": trained(UNet(img_size=64, width=1), size=64, masks={"binary": True}),
        "probed": trained(channelvit(), ProbedModel, blocks=2),
        "probed_hybrid": trained(HybridViT(**CNN, **ATTENTION), ProbedModel, size=64),
    }


def accepted(factory):
    """Those of `KEYWORDS` that the factory takes."""
    found = {}
    for name, value in KEYWORDS.items():
        keywords = {name: KEYWORDS[name] for name in (*VIT, "pixel_mean", "pixel_std")}
        with contextlib.suppress(TypeError), torch.device("meta"):
            factory(**keywords | {name: torch.nn.LayerNorm if name == "norm_layer" else value})
            found[name] = value
    return found


def sizes(factory):
    with torch.device("meta"):
        model = factory()
    return {"hcs": model.hcs, "parameters": sum(p.numel() for p in model.parameters())}


def interface(built):
    exported = {package: importlib.import_module(package).__all__ for package in PACKAGES}
    names = {}
    for name in [*(f"{package}:{name}" for package in PACKAGES for name in exported[package]), *DOCUMENTED, *CALLS]:
        value = pkgutil.resolve_name(name)
        is_error = isinstance(value, type) and issubclass(value, Exception)
        names[name] = parameters(value) if callable(value) and not is_error else None
    members = {}
    for name, model in built.items():
        own = {member: getattr(model, member) for member in MEMBERS if hasattr(model, member)}
        members[name] = {member: parameters(v) if hasattr(v, "__self__") else None for member, v in own.items()}
    options = {
        command: {
            spec.name: {"default": plain(spec.default), "choices": plain(spec.metadata.get("choices", ()))}
            for spec in dataclasses.fields(kind)
        }
        for command, kind in option_classes().items()
    }
    factories = {name: {"keywords": accepted(factory), **sizes(factory)} for name, factory in MODELS.items()}
    assert REQUIRED not in json.dumps(options)
    return {
        "exported": exported, "names": names, "members": members, "factories": factories, "commands": commands(),
        "options": options,
    }  # fmt: skip


class Stop(Exception):
    def on_train_epoch_end(self, objective, metrics):
        raise self


def write_runs(folder):
    """Two runs stopped after their first epoch. Returns what the models give then, and at the end of `train`."""
    rng, rows = np.random.default_rng(0), ["path,channels,label"]
    for row in range(10):
        pixels = (rng.integers(0, 4, (3, 16, 16)) * 40 + 60 * (row % 2)).astype(np.uint8)
        tifffile.imwrite(folder / f"{row}.tif", pixels, imagej=True, metadata={"axes": "CYX"})
        rows.append(f"{row}.tif,{'|'.join(NAMES)},{'ab'[row % 2]}")
    (manifest := folder / "plate.csv").write_text("\n".join(rows) + "\n")
    common = {"model": "channelvit_tiny", "model_args": ATTENTION, "patch_size": 8, "epochs": 3, "batch_size": 8}
    common |= {"accelerator": "cpu", "cache": False, "workers": 0, "lr": 0.01}
    # One batch of all rows and no random draw: where this run ends depends on its checkpoint alone.
    still = {"flips": "none", "rotations": "none", "min_area": 1, "intensity": 0, "drop_path": 0}
    dino = {"prototypes": 8, "head_width": 8, "bottleneck": 4, "local_crops": 1}
    expected = {}
    for command, options in (train, still), (pretrain, dino):
        run = folder / command.__name__
        with contextlib.suppress(Stop):
            command(manifest, run, callbacks=[Stop()], **common, **options)
        record = json.loads((run / "run.json").read_text()) | {"manifest": "plate.csv"}
        (run / "run.json").write_text(json.dumps(record, indent=2) + "\n")
        (run / ".lock").unlink(missing_ok=True)
        expected |= {f"{run.name}/{form}": value for form, value in outputs(chvit.load(run)).items()}
    with tempfile.TemporaryDirectory() as other:
        finished = train(manifest, other, **common, **still)
    return expected | {f"finished/{form}": value for form, value in outputs(finished).items()}


def write_models(folder, built):
    expected = {}
    for name, model in built.items():
        with torch.no_grad():  # Three values a tensor, so that the archive is small; none is left at its start.
            for weight in model.parameters():
                scale = 0.25 if weight.dim() == 1 else max(1, weight[0].numel()) ** -0.5
                weight.copy_((weight.dim() == 1) * weight.round() + scale * torch.randint(-1, 2, weight.shape))
            model.train()(torch.randn(4, 3, 64, 64))  # for the statistics of batch norm
        expected |= {f"{name}/{form}": value for form, value in outputs(model.eval()).items()}
        model.save(folder / f"{name}.safetensors")
        torch.save(model, folder / f"{name}.pt")
    return expected


def anonymous(entry):
    entry.mtime, entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, 0, "", ""
    return entry


def as_lines(sections):
    """JSON with one entry a line."""
    texts = [
        f'"{title}": {{\n' + ",\n".join(f' "{name}": {json.dumps(entry)}' for name, entry in entries.items()) + "\n}"
        for title, entries in sections.items()
    ]
    return "{\n" + ",\n".join(texts) + "\n}\n"


if __name__ == "__main__":
    torch.manual_seed(0)
    built = models()
    (HERE / "interface.json").write_text(as_lines(interface(built)))
    with tempfile.TemporaryDirectory() as temporary, tarfile.open(HERE / "stored.tar.xz", "w:xz") as archive:
        folder = Path(temporary)
        (folder / "models").mkdir()
        expected = write_models(folder / "models", built) | write_runs(folder)
        safetensors.torch.save_file({k: v.contiguous() for k, v in expected.items()}, folder / "expected.safetensors")
        archive.add(folder, ".", filter=anonymous)
