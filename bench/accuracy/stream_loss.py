"""The loss curve of `chvit train` with a bfloat16 residual stream, beside the float32 one.

Both runs compute in bfloat16 from the same seed. A third has the float32 stream and another seed, to show how far apart
two curves lie for no reason at all.
"""

import csv
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from lib import harness

from chvit.training import train

RUNS = {"float32 stream": (False, 0), "bfloat16 stream": (True, 0), "float32 stream, next seed": (False, 1)}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--img-size", type=int, default=40)
    options = parser.parse_args()
    model = {"embed_dim": 64, "depth": 4, "num_heads": 2}
    settings = {"img_size": options.img_size, "patch_size": 8, "batch_size": 64, "lr": 2e-3, "warmup_epochs": 1}
    settings |= {"hcs": "balanced", "precision": "bf16", "workers": 0}
    settings |= {"embedding_std": 0.02, "weight_std": 0.02}
    report = harness.Report("stream_loss", options.out, f"Training loss by epoch, for {model} and {settings}.")
    for name, (narrow, seed) in RUNS.items():
        with tempfile.TemporaryDirectory() as folder:
            run, arguments = Path(folder) / "run", model | {"bfloat16_stream": narrow}
            train(options.manifest, run, model_args=arguments, epochs=options.epochs, seed=seed, **settings)
            with (run / "metrics.csv").open() as file:
                for row in csv.DictReader(file):
                    report.add({"run": name, "epoch": int(row["epoch"]), "loss": float(row["train_loss"])})
    report.finish()


if __name__ == "__main__":
    main()
