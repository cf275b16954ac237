"""The score to beat on the cells: gradient boosting on seven statistics of each channel, fitted for each subset."""

import sys
from pathlib import Path

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from lib import harness, small_sets

from chvit.data.config import ReadConfig
from chvit.data.tables.manifest import Manifest
from chvit.inference.reader import Reader
from chvit.trained.inputs import Framing


def accuracy(manifest: Path, channels: list[str] | None) -> float:
    """On the test rows, after fitting the training rows."""
    reader = Reader(Manifest(manifest, ReadConfig(channels=channels)))
    items = list(reader.items(reader.manifest, Framing(small_sets.CELLS["crop_size"])))
    pixels = np.array(
        [[window.inside(plane).ravel() for _, plane, _ in window.planes] for _, window, _ in items], float
    )
    features = np.hstack([pixels.mean(2), pixels.std(2), *np.percentile(pixels, [0, 10, 50, 90, 100], 2)])
    labels, splits = (
        np.array([row.cells[reader.manifest.column(name, name)] for row, _, _ in items]) for name in ("label", "split")
    )
    model = HistGradientBoostingClassifier(random_state=0).fit(features[splits == "train"], labels[splits == "train"])
    return model.score(features[splits == "test"], labels[splits == "test"])


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("manifest", type=Path, help=small_sets.HELP)
    options = parser.parse_args()
    report = harness.Report("boosting", options.out)
    for name, channels in ("all channels", None), ("without DNA", small_sets.WITHOUT_DNA):
        report.add({"channels": name, "accuracy": accuracy(options.manifest, channels)})
    report.finish()
