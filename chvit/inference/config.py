"""The options of `eval`, `predict` and `embed`. A reading option that is left out is the one of training."""

from dataclasses import dataclass

from chvit.data.config import ReadConfig
from chvit.options import option


@dataclass(frozen=True, kw_only=True)
class InferenceConfig(ReadConfig):
    img_size: int | None = option(None, "Reading", "Side of the model's input. Default: its own.", least=1, most=8192)
    batch_size: int = option(64, "Hardware", "Images per pass of the model.", least=1)


@dataclass(frozen=True, kw_only=True)
class CompiledConfig(InferenceConfig):
    compile: bool | None = option(None, "Hardware", "Compile the model. Default: on a GPU.")


@dataclass(frozen=True, kw_only=True)
class EmbedConfig(CompiledConfig):
    prefix: str = option("Cells_", "Output", "Starts each feature's name. pycytominer finds Cells_ and Nuclei_.")


@dataclass(frozen=True, kw_only=True)
class PredictConfig(EmbedConfig):
    overlap: float = option(0.25, "Output", "The share by which segmentation tiles overlap.", least=0, most=0.9)


@dataclass(frozen=True, kw_only=True)
class EvalConfig(CompiledConfig):
    label: str | None = option(None, "Scoring", "The column of true labels. Default: the one of training.")
    split: str | None = option(
        None,
        "Scoring",
        "The rows to score. Default: test, else val, else all.",
        choices=("train", "val", "test", "all"),
    )
    subsets: bool = option(False, "Scoring", "Also score every combination of channels.")
    max_subsets: int = option(256, "Scoring", "Past this many combinations, score a sample of them.", least=1)
    overlap: float = option(0.25, "Scoring", "The share by which segmentation tiles overlap.", least=0, most=0.9)
