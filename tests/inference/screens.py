"""Made-up fields of numbered cells, and a model without training to embed them."""

import io
import resource
from contextlib import contextmanager, redirect_stderr

import numpy as np
import pandas as pd
import tifffile
import torch

import chvit
from tests.data.plates import write_table

STAINS = ["DNA", "ER"]
CENTRES = {7: (20, 11), 3: (9, 30), 40: (33, 24)}  # x and y of each number


def bare(names=STAINS, **keywords):
    torch.manual_seed(0)
    sizes = {"img_size": 16, "patch_size": 8, "embed_dim": 8, "depth": 1, "num_heads": 1}
    model = chvit.ChannelVisionTransformer(in_chans=len(names), channel_names=names, **sizes | keywords)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model.eval()


def make_screen(folder, fields=4, size=(40, 48)):
    """Every second field is on a plate that is three times as bright. Returns the table's rows and its path."""
    labels, rows = np.zeros(size, np.uint16), []
    for number, (x, y) in CENTRES.items():
        labels[y - 2 : y + 3, x - 3 : x + 4] = number
    tifffile.imwrite(folder / "objects.tif", labels)
    for field in range(fields):
        rows.append({"plate": f"0{field % 2}", "objects": "objects.tif"})
        for stain, plane in zip(STAINS, np.random.default_rng(field).integers(100, 900, (2, *size)), strict=True):
            tifffile.imwrite(folder / f"{field}_{stain}.tif", (plane * (1 + 2 * (field % 2))).astype(np.uint16))
            rows[-1][f"FileName_{stain}"] = f"{field}_{stain}.tif"
    return rows, write_table(folder / "fields.csv", rows)


def without(rows, *columns):
    return [{name: cell for name, cell in row.items() if name not in columns} for row in rows]


def pixels(folder, field):
    return torch.from_numpy(np.stack([tifffile.imread(folder / f"{field}_{s}.tif") for s in STAINS]).astype("float32"))


def read(path):
    """A result's text and its features."""
    table = pd.read_parquet(path)
    return table.filter(like="Metadata_"), table.filter(like="Cells_").to_numpy()


@contextmanager
def files_up_to(size):
    """A limit on the size of files stands for a full disk."""
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(size), hard))
    try:
        with redirect_stderr(io.StringIO()):  # pytest keeps it in a file.
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
