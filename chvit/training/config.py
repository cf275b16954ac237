"""The options of a training run."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from chvit.data.augment import FLIPS, ROTATIONS
from chvit.data.config import SplitConfig
from chvit.data.targets import TASKS
from chvit.data.windows import FITS
from chvit.options import option

HCS_MODES = ("balanced", "sample", "batch", "none")
_INTENSITY = "Each channel gets a gain within 1 ± this, and an offset within ± this many standard deviations."
DINO_MODEL = "channelvit_small"  # the ChannelViT paper found channel sampling to make DINO unstable


@dataclass(frozen=True, kw_only=True)
class RunConfig(SplitConfig):
    """What every objective shares. None means: chosen from the data, and written to the run's config.yaml."""

    model: str | None = option(None, "Model", "A model's name. Default: hcs_channelvit_small.")
    model_args: dict[str, Any] | None = option(None, "Model", "More keywords for the model, as depth=6; repeatable.")
    init: str | None = option(None, "Model", "Start from these weights: a run folder or a file.", path="if it exists")
    img_size: int | None = option(
        None,
        "Model",
        "Side of the model's input. Default: the images' own up to 224; 96 for cells.",
        least=1,
        most=8192,
    )
    patch_size: int | None = option(None, "Model", "Default: 16 from 128 px up, 8 from 32 px, else 4.", least=1)
    hcs: str | None = option(
        None, "Model", "Channel sampling. Default: balanced for hcs_* models, else none.", choices=HCS_MODES
    )
    max_channels: int | None = option(None, "Model", "The most channels that a draw keeps, as for a cube.", least=1)
    keep_patches: float = option(
        1.0, "Model", "Each step encodes a random share of every channel's patches, as 0.5.", least=0.001, most=1
    )
    drop_path: float | None = option(None, "Model", "Stochastic depth. Default: 0.1; 0 on a CNN.", least=0, below=1)
    embedding_std: float | None = option(
        None, "Model", "The deviation of new position and channel embeddings. Default: by the run's length.", least=0
    )
    weight_std: float | None = option(None, "Model", "That of the blocks' new weights.", least=0)

    fit: str | None = option(
        None,
        "Data",
        "Resize all of an image, or its largest square, or crop it. Default: pad; crop for masks.",
        choices=FITS,
    )
    normalize: str | None = option(
        None, "Normalising", "image uses each plane's own mean and std. Default: dataset.", choices=("dataset", "image")
    )
    region: int | None = option(
        None, "Data", "Hold out squares of about this side of a lone scene; 0 for none. Default: by its size.", least=0
    )
    cache: bool = option(True, "Data", "Keep decoded pixels on disk.", free=True)
    cache_dir: str | None = option(
        None, "Data", "Default: under $CHVIT_CACHE_DIR, else ~/.cache/chvit.", path="always", free=True
    )
    cache_limit: float | None = option(
        None, "Data", "The most GB that this cache may hold. Default: half of the room on its disk.", least=0, free=True
    )

    flips: str = option("both", "Augmentation", "Random flips.", choices=FLIPS)
    rotations: str = option("quarter", "Augmentation", "Random rotations.", choices=ROTATIONS)
    min_area: float = option(1.0, "Augmentation", "The least share of a random crop; 1 for none.", least=0.01, most=1)
    intensity: float = option(0.0, "Augmentation", _INTENSITY, least=0, below=1)

    epochs: int = option(100, "Optimisation", "Passes over the training split.", least=1)
    batch_size: int | None = option(
        None, "Optimisation", "Images per step, over all devices. Default: 256, less for a small set.", least=1
    )
    repeats: int | None = option(
        None, "Optimisation", "Draws of each row per epoch. Default: 1, more for crops of large images.", least=1
    )
    lr: float | None = option(
        None, "Optimisation", "Peak learning rate. Default: by the model and the run's length.", least=0
    )
    min_lr: float = option(1e-6, "Optimisation", "Where the cosine ends.", least=0)
    warmup_epochs: float | None = option(None, "Optimisation", "Default: a tenth of the epochs, up to 10.", least=0)
    weight_decay: float = option(0.04, "Optimisation", "At the start; none on biases and norms.", least=0)
    final_weight_decay: float = option(0.4, "Optimisation", "At the end of its cosine.", least=0)
    clip_grad: float | None = option(None, "Optimisation", "Clip the gradient to this norm.", least=1e-12)

    reconstruct: float | None = option(
        None, "Masked training", "Hide this share of the patches, and learn to fill them in.", least=0, below=1
    )
    decoder_depth: int = option(1, "Masked training", "The decoder's blocks.", least=1, most=64)
    decoder_width: int | None = option(None, "Masked training", "Default: half of the model's.", least=1, most=8192)

    devices: int | None = option(
        None, "Hardware", "GPUs (or CPU processes) per node. Default: 1, or the launcher's.", least=1, free=True
    )
    nodes: int | None = option(None, "Hardware", "Machines. Default: 1, or the launcher's.", least=1, free=True)
    accumulate: int = option(1, "Hardware", "Run each batch in this many parts, to save memory.", least=1, free=True)
    compile: bool | None = option(None, "Hardware", "Compile the step. Default: on a GPU.", free=True)
    cuda_graph: bool | None = option(
        None, "Hardware", "Replay the step as a CUDA graph. Default: on a GPU, with balanced or no sampling.", free=True
    )
    checkpoint_seconds: float = option(600, "Hardware", "Also save within an epoch, this often.", least=0, free=True)
    logger: str | None = option(
        None, "Hardware", "tensorboard, wandb, mlflow, comet, csv, or a Lightning logger's import path.", free=True
    )
    logger_args: dict[str, Any] | None = option(None, "Hardware", "Its keywords, as project=cells.", free=True)


Config = TypeVar("Config", bound=RunConfig)


@dataclass(frozen=True, kw_only=True)
class TrainConfig(RunConfig):
    """Supervised training, on labels or on masks."""

    label: str = option("label", "Data", "The column to predict.")
    task: str | None = option(
        None,
        "Data",
        "Learn a class, classes joined by |, a number, or masks. Default: a class, or masks if there is no label.",
        choices=(*TASKS, "segment"),
    )
    class_weights: str | None = option(
        None, "Optimisation", "balanced, or the weights of some classes: rare=5,other=2."
    )
    label_weight: float = option(0.01, "Masked training", "Of the labels' loss, beside that of the pixels.", least=1e-9)
    label_smoothing: float = option(0.0, "Optimisation", "Of the cross-entropy on labels.", least=0, below=1)
    binary_masks: bool | None = option(None, "Data", "Every mask value but 0 is one class.")
    ignore_value: int | None = option(None, "Data", "The mask value of pixels that do not count, as 255 or -1.")

    def __post_init__(self) -> None:
        if isinstance(weights := self.class_weights, Mapping):
            object.__setattr__(self, "class_weights", ",".join(f"{name}={value}" for name, value in weights.items()))
        super().__post_init__()


@dataclass(frozen=True, kw_only=True)
class PretrainConfig(RunConfig):
    """The first few fields are those of every run, with other defaults."""

    model: str | None = option(None, "Model", f"A model's name. Default: {DINO_MODEL}; with hcs_ for mae.")
    val_fraction: float = option(0.0, "Data", "The share held out, without a `split` column.", least=0, below=1)
    min_area: float = option(
        0.4, "Augmentation", "The smallest global crop, and the largest local one.", least=0.01, most=1
    )
    intensity: float = option(0.1, "Augmentation", _INTENSITY, least=0, below=1)
    clip_grad: float | None = option(3.0, "Optimisation", "Clip the gradient to this norm.", least=1e-12)

    method: str = option("dino", "Model", "Self-distillation, or filling in hidden patches.", choices=("dino", "mae"))
    local_crops: int = option(8, "Augmentation", "Small views of each image, beside the two global ones.", least=0)
    local_size: int | None = option(
        None, "Augmentation", "Their side. Default: 96/224 of --img-size, in whole patches.", least=1
    )
    local_min_area: float = option(0.05, "Augmentation", "The smallest local crop.", least=0.001, most=1)
    brightness: float = option(0.4, "Augmentation", "Random gain and offset of all channels alike.", least=0, below=1)
    blur: float | None = option(
        None, "Augmentation", "The largest sigma of a random blur; 0 for none. Default: 2 at 224 px.", least=0, most=64
    )

    prototypes: int = option(65536, "DINO", "Outputs of the head.", least=2)
    head_width: int = option(2048, "DINO", "Its hidden layers.", least=1)
    bottleneck: int = option(256, "DINO", "The length of a prototype.", least=2)
    freeze_epochs: float = option(1.0, "DINO", "The prototypes do not learn for this long.", least=0)
    start_teacher_temperature: float = option(0.04, "DINO", "At the first step.", least=1e-3)
    teacher_temperature: float = option(0.07, "DINO", "After its warm-up. The student's is 0.1.", least=1e-3)
    teacher_warmup_epochs: float | None = option(None, "DINO", "Default: 0.3 of the epochs, up to 30.", least=0)
    teacher_momentum: float | None = option(
        None, "DINO", "Where its cosine to 1 starts. Default: 0.996, less below 5,000 steps.", least=0, below=1
    )
