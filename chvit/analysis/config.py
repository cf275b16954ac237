"""The options of `probe` and `explain`. A reading option that is left out is the one of training."""

from dataclasses import dataclass

from chvit.data.config import SplitConfig
from chvit.inference.config import ReadoutConfig, RowsConfig
from chvit.options import option


@dataclass(frozen=True, kw_only=True)
class ProbeConfig(ReadoutConfig, SplitConfig):
    label: str = option("label", "Data", "The column to predict.")
    task: str | None = option(None, "Data", "Take the labels as classes, however they look.", choices=("classify",))
    random_weights: bool = option(False, "Probe", "Probe the same architecture, untrained: the score to beat.")
    blocks: int | None = option(None, "Probe", "Read CLS after this many of the last blocks. Default: 4.", least=1)
    standardize: bool = option(True, "Probe", "Bring each feature to mean 0 and std 1 for the linear probe.")
    epochs: int = option(100, "Probe", "Passes over the training features.", least=1)
    lr: float = option(0.005, "Probe", "Where SGD's cosine starts.", least=1e-12)
    probe_batch_size: int | None = option(None, "Probe", "Rows per step. Default: 256, less for a small set.", least=1)
    neighbours: int = option(20, "Probe", "The k of k-NN.", least=1)


@dataclass(frozen=True, kw_only=True)
class ExplainConfig(RowsConfig):
    images: int = option(8, "Explaining", "Draw this many, of each label in turn.", least=0)
    rows: list[str] | None = option(None, "Explaining", "Draw these rows instead, numbered from 1: 3,17.")
    target: str | None = option(None, "Explaining", "The class whose relevance is drawn. Default: the predicted one.")
    plain_gradient: bool = option(False, "Explaining", "Differentiate the last norm's spread too, in relevance.")
    per_label: int = option(100, "Explaining", "Images of each label in the table and the correlations.", least=1)
