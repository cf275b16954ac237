"""Writes the archive of a release's format, with that release's code. An archive is never written again.

    python tests/stored/record.py tests/stored/format_3.tar.xz

`format_1.tar.xz` holds the files of e791c2b, and `format_2.tar.xz` those of 8453528.
"""

import contextlib
import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import rasterio
import safetensors.torch
import tifffile
import torch
from outputs import embedded, outputs

import chvit
from chvit.analysis import probe
from chvit.models.hierarchical import ConvClassifier, HybridViT, UNet
from chvit.training import pretrain, train

NAMES = ["DNA", "ER", "Mito"]
VIT = {"img_size": 32, "patch_size": 8, "in_chans": 3, "embed_dim": 16, "depth": 2, "num_heads": 2, "mlp_ratio": 1.0}
CNN = {"img_size": 64, "num_classes": 2, "backbone_options": {"channels": (4, 4, 4, 4), "layers": (1, 1, 1, 1)}}
ATTENTION = {"embed_dim": 8, "depth": 1, "num_heads": 1, "mlp_ratio": 1.0}
COMMON = {"model": "channelvit_tiny", "model_args": ATTENTION, "patch_size": 8, "epochs": 3, "batch_size": 4}
COMMON |= {"accelerator": "cpu", "cache": False, "workers": 0, "lr": 0.01}
DINO = {"prototypes": 8, "head_width": 8, "bottleneck": 4, "local_crops": 1}
# Each run's command, manifest and options. All are stopped after their first epoch.
RUNS = {
    "classifier": (train, "plate.csv", {}),
    "axial": (train, "plate.csv", {"model_args": ATTENTION | {"attention": "axial"}, "min_area": 0.7}),
    "masked": (train, "plate.csv", {"reconstruct": 0.5, "decoder_width": 8}),
    "segmenter": (train, "masks.csv", {"img_size": 16}),
    "regression": (train, "scaled.csv", {"task": "regress", "model": "vit_tiny"}),
    "dino": (pretrain, "plate.csv", DINO),
    "mae": (pretrain, "plate.csv", {"method": "mae", "decoder_width": 8}),
}


def models():
    def channelvit(**keywords):
        return chvit.hcs_channelvit_tiny(**VIT, channel_names=NAMES, **keywords)

    statistics = {"pixel_mean": [1, 0, 2], "pixel_std": [2, 1, 3]}
    return {
        "channelvit": chvit.channelvit_tiny(**VIT, num_classes=2),
        "hcs_channelvit": channelvit(hcs="balanced", drop_path_rate=0.1, **statistics),
        "axial": channelvit(attention="axial", resample_native=False, layer_scale=0.5),
        "memory": channelvit(memory_tokens=2, gated_pool=True, input_size=16),
        "ablated": channelvit(untied=True, mean_embedding=True, input_drop=0.1),
        **{
            f"converted_{way}": chvit.ChannelVisionTransformer(**VIT, resampling=way)
            for way in ("size", "antialias", "offset")
        },
        "vit": chvit.hcs_vit_tiny(**VIT, **statistics),
        "multivit": chvit.multivit_tiny(**VIT | {"depth": 1}, pooling="max"),
        "fan": chvit.fan_small_12_p16_224(**VIT | {"depth": 1}),
        "hierarchical": chvit.HierarchicalTransformer(**CNN, **ATTENTION),
        "hybrid_vit": HybridViT(**CNN, **ATTENTION),
        "resnet": ConvClassifier(**CNN, channel_names=NAMES),
        "unet": UNet(img_size=64, width=1),
        "hierarchical_unet": chvit.HierarchicalUNet(**CNN, **ATTENTION, width=1, backbone="resnet18"),
    }


def write_models():
    Path("models").mkdir()
    for name, model in models().items():
        with torch.no_grad():  # Three values a tensor, so that the archive is small; none is left at its start.
            for weight in model.parameters():
                scale = 0.25 if weight.dim() == 1 else max(1, weight[0].numel()) ** -0.5
                weight.copy_((weight.dim() == 1) * weight.round() + scale * torch.randint(-1, 2, weight.shape))
            model.train()(torch.randn(4, 3, 64, 64))  # for the statistics of batch norm
        model.eval().save(f"models/{name}.safetensors")


def write_files():
    """The plate of format 1; its images as floats, with masks; and as rasters with a scale."""
    with tarfile.open(Path(__file__).with_name("format_1.tar.xz")) as archive:
        wanted = [entry for entry in archive if entry.name.endswith((".tif", "plate.csv")) or "/train" in entry.name]
        archive.extractall(".", wanted, filter="data")
    Path("train").rename("from_format_1")
    masks, scaled, names = ["path,channels,mask"], ["path,channels,label"], "|".join(NAMES)
    for row in range(10):
        pixels = tifffile.imread(f"{row}.tif")
        tifffile.imwrite(f"float{row}.tif", pixels.astype(np.float32), imagej=True, metadata={"axes": "CYX"})
        tifffile.imwrite(f"mask{row}.tif", (pixels[0] > 100).astype(np.uint8))
        with rasterio.open(f"scaled{row}.tif", "w", "GTiff", 16, 16, 3, dtype="uint16") as raster:
            raster.write(pixels)
            raster.scales = [0.01] * 3
        masks.append(f"float{row}.tif,{names},mask{row}.tif")
        scaled.append(f"scaled{row}.tif,{names},{row / 4}")
    Path("masks.csv").write_text("\n".join(masks) + "\n")
    Path("scaled.csv").write_text("\n".join(scaled) + "\n")


class Stop(Exception):
    def on_train_epoch_end(self, objective, metrics):
        raise self


def write_runs(scratch):
    """Returns what each run's model gives for its files, and at the end of the run."""
    expected = {}
    for name, (command, manifest, options) in (RUNS | {"from_format_1": (train, "plate.csv", None)}).items():
        with contextlib.suppress(Stop):
            command(manifest, name, callbacks=[Stop()], **{"resume": True} if options is None else COMMON | options)
        expected[f"{name}/embedded"] = embedded(name, manifest, scratch / f"{name}.parquet")
        finished = command(manifest, shutil.copytree(name, scratch / name), resume=True)
        expected |= {f"{name} finished/{form}": value for form, value in outputs(finished.eval()).items()}
        record = json.loads(Path(name, "run.json").read_text()) | {"manifest": manifest}
        Path(name, "run.json").write_text(json.dumps(record, indent=2) + "\n")
        for needless in [Path(name, ".lock"), *Path(name).glob("*.png")]:
            needless.unlink(missing_ok=True)
    probe("dino", "plate.csv", out=scratch / "probe", accelerator="cpu", epochs=2)
    shutil.copy(scratch / "probe" / "model.safetensors", "models/probed.safetensors")
    return expected


def anonymous(entry):
    entry.mtime, entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, 0, "", ""
    return entry


if __name__ == "__main__":
    torch.manual_seed(0)
    with (
        tarfile.open(sys.argv[1], "x:xz") as archive,
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(folder),
    ):
        write_models()
        write_files()
        expected = write_runs(Path(scratch))
        for path in [*Path("models").iterdir(), *map(Path, [*RUNS, "from_format_1"])]:
            key = path.stem if path.is_dir() else f"model {path.stem}"
            expected |= {f"{key}/{form}": value for form, value in outputs(chvit.load(path)).items()}
        safetensors.torch.save_file({k: v.contiguous() for k, v in expected.items()}, "expected.safetensors")
        archive.add(".", filter=anonymous)
