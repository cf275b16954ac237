"""Using a trained model on a manifest. Everything here streams, in memory that does not grow with the rows."""

from chvit.inference.evaluation import evaluate
from chvit.inference.normalising import measure
from chvit.inference.outputs import embed, predict

__all__ = ["embed", "evaluate", "measure", "predict"]
