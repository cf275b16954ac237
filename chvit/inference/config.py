"""The options of `eval`, `predict` and `embed`. A reading option that is left out is the one of training."""

from dataclasses import dataclass

from chvit.data.config import ReadConfig
from chvit.data.windows import FITS
from chvit.options import option

READOUTS = ("cls", "mean", "channels", "isolated")


@dataclass(frozen=True, kw_only=True)
class MeasureConfig(ReadConfig):
    reads_splits = False


@dataclass(frozen=True, kw_only=True)
class InferenceConfig(ReadConfig):
    img_size: int | None = option(None, "Reading", "Side of the model's input. Default: its own.", least=1, most=8192)
    statistics: str | None = option(
        None, "Normalising", "Take the pixel statistics from this file of `chvit measure`.", path="always"
    )
    normalize: str | None = option(
        None, "Normalising", "image standardises each plane by its own mean and std.", choices=("dataset", "image")
    )
    check_input: bool = option(True, "Reading", "Hold the images to the range and pixel size of the model's training.")
    batch_size: int = option(64, "Hardware", "Images per pass of the model.", least=1, free=True)
    fit: str | None = option(
        None,
        "Reading",
        "Resize all of an image or its middle square, or crop its middle. Default: as trained.",
        choices=FITS,
    )


@dataclass(frozen=True, kw_only=True)
class CompiledConfig(InferenceConfig):
    fit: str | None = option(
        None,
        "Reading",
        "Resize all of an image or its middle square, crop its middle, or average over its tiles. Default: as trained.",
        choices=(*FITS, "tiles"),
    )
    compile: bool | None = option(None, "Hardware", "Compile the model. Default: on a GPU.", free=True)


@dataclass(frozen=True, kw_only=True)
class TableConfig(CompiledConfig):
    """What `embed` and `predict` share."""

    reads_splits, takes_lone_image = False, True

    prefix: str = option("Cells_", "Output", "Starts each feature's name. pycytominer finds Cells_ and Nuclei_.")
    shard: str | None = option(None, "Large jobs", "I/N does part I of N of the rows, counted from 0.", free=True)
    devices: int | None = option(
        None,
        "Large jobs",
        "GPUs (or CPU processes) that share the rows. Default: 1, or the launcher's.",
        least=1,
        free=True,
    )
    resume: bool = option(
        False, "Large jobs", "Leave a finished --out alone, and refuse the work of another model.", free=True
    )
    skip_bad: bool = option(False, "Large jobs", "List unreadable rows in FILE.skipped.csv, and go on.", free=True)


@dataclass(frozen=True, kw_only=True)
class ReadoutConfig(InferenceConfig):
    """What `embed` and `probe` share."""

    readout: str | None = option(
        None,
        "Output",
        "CLS; the mean of the patch tokens; that mean per channel; each channel's CLS from a pass of its own. "
        "Default: cls; isolated for an ordinary ViT.",
        choices=READOUTS,
    )


@dataclass(frozen=True, kw_only=True)
class EmbedConfig(TableConfig, ReadoutConfig):
    pass


@dataclass(frozen=True, kw_only=True)
class PredictConfig(TableConfig):
    overlap: float = option(0.25, "Output", "The share by which segmentation tiles overlap.", least=0, most=0.9)
    stride: int | None = option(
        None,
        "Output",
        "Map each image with a classifier, whose windows lie this many pixels apart.",
        least=1,
        most=8192,
    )


@dataclass(frozen=True, kw_only=True)
class RowsConfig(InferenceConfig):
    """What `eval` and `explain` share."""

    label: str | None = option(None, "Rows", "The column of true labels. Default: the one of training.")
    split: str | None = option(
        None,
        "Rows",
        "The rows to take. Default: test, else val, else all.",
        choices=("train", "val", "test", "all"),
    )


@dataclass(frozen=True, kw_only=True)
class EvalConfig(CompiledConfig, RowsConfig):
    subsets: bool = option(False, "Scoring", "Also score every combination of channels.")
    max_subsets: int = option(256, "Scoring", "Past this many combinations, score a sample of them.", least=1)
    overlap: float = option(0.25, "Scoring", "The share by which segmentation tiles overlap.", least=0, most=0.9)
