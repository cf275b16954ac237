"""The options of `probe` and `explain`. A reading option that is left out is the one of training."""

# ruff: noqa: RUF009  (`option` returns a dataclass field)

from dataclasses import dataclass, fields

from chvit.inference.config import EvalConfig, InferenceConfig
from chvit.options import option


@dataclass(frozen=True, kw_only=True)
class ProbeConfig(InferenceConfig):
    label: str = option("label", "Data", "The column to predict.")
    group: list[str] | None = option(None, "Data", "Without a `split` column, hold out whole groups: plate,well.")
    val_fraction: float = option(0.2, "Data", "The share held out, without a `split` column.", least=0, below=1)
    random_weights: bool = option(False, "Probe", "Probe the same architecture, untrained: the score to beat.")
    blocks: int | None = option(None, "Probe", "Read CLS after this many of the last blocks. Default: 4.", least=1)
    standardize: bool = option(True, "Probe", "Bring each feature to mean 0 and std 1 for the linear probe.")
    epochs: int = option(100, "Probe", "Passes over the training features.", least=1)
    lr: float = option(0.005, "Probe", "Where SGD's cosine starts.", least=1e-12)
    probe_batch_size: int | None = option(None, "Probe", "Rows per step. Default: 256, less for a small set.", least=1)
    neighbours: int = option(20, "Probe", "The k of k-NN.", least=1)
    seed: int = option(0, "Probe", "Fixes the split and the order of the rows.", least=0, below=2**32)


@dataclass(frozen=True, kw_only=True)
class ExplainConfig(InferenceConfig):
    label: str | None = option(None, "Explaining", "The column of true labels. Default: the one of training.")
    split: str | None = option(
        None,
        "Explaining",
        "The rows to choose from. Default: test, else val, else all.",
        choices=("train", "val", "test", "all"),
    )
    images: int = option(8, "Explaining", "Draw this many, of each label in turn.", least=0)
    rows: list[str] | None = option(None, "Explaining", "Draw these rows instead, numbered from 1: 3,17.")
    target: str | None = option(None, "Explaining", "The class whose relevance is drawn. Default: the predicted one.")
    plain_gradient: bool = option(False, "Explaining", "Differentiate the last norm's spread too, in relevance.")
    per_label: int = option(100, "Explaining", "Images of each label in the table and the correlations.", least=1)


def reading_splits(config: InferenceConfig, split: str | None = None) -> EvalConfig:
    """The same reading and hardware options, for a Runner whose manifest knows its `split` column."""
    return EvalConfig(**{spec.name: getattr(config, spec.name) for spec in fields(InferenceConfig)}, split=split)
