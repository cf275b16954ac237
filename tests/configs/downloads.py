"""Small made-up folders in the layout of each public download."""

import h5py
import numpy as np
import scipy.io
import tifffile
from PIL import Image

from tests.data.plates import write_table


def noise(*shape):
    return np.random.default_rng(sum(shape)).integers(0, 256, shape, dtype=np.uint8)


def made(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def jump_cp(folder):
    wells = {"A01": "BRD-1", "A02": "", "B01": "BRD-2"}
    platemap = made(folder / "platemap_and_metadata/platemap/JUMP-Target-1_compound_platemap.txt")
    write_table(platemap, [{"well_position": w, "broad_sample": s} for w, s in wells.items()], delimiter="\t")
    compounds = [{"broad_sample": "BRD-1", "target": "KRAS"}, {"broad_sample": "BRD-2", "target": "KCNH7"}]
    metadata = made(folder / "platemap_and_metadata/metadata/JUMP-Target-1_compound_metadata.tsv")
    write_table(metadata, compounds, delimiter="\t")
    for well, cells in zip(wells, (4, 3, 3), strict=True):
        for cell in range(cells):
            np.save(made(folder / f"BR00116991/BR00116991_{well}_1_{cell}.npy"), noise(8, 224, 224) // (1 + cell))


def cell_cycle(folder):
    phases = ["G1", "S", "G2", "Prophase", "Anaphase"] * 4
    channels = ["brightfield", "DNA", "darkfield"]
    np.savez(made(folder / "cells.npz"), images=noise(20, 3, 40, 40), channels=channels, phases=phases)


def so2sat(folder):
    rng = np.random.default_rng(0)
    for name in ("training", "validation", "testing"):
        with h5py.File(made(folder / f"{name}.h5"), "w") as file:
            file["sen1"], file["sen2"] = rng.normal(size=(4, 32, 32, 8)), rng.random((4, 32, 32, 10))
            file["label"] = np.eye(17)[[0, 16, 0, 16]]


def camelyon17(folder):
    rows = []
    for i, (centre, split) in enumerate([(0, 0), (3, 0), (4, 0), (0, 0), (3, 1), (1, 0), (2, 0), (2, 1)]):
        patient = f"{20 * centre:03d}"
        place = {"patient": patient, "node": 1, "x_coord": 96 * i, "y_coord": 32}
        rows.append({"": i, **place, "tumor": i % 2, "slide": centre, "center": centre, "split": split})
        name = f"patches/patient_{patient}_node_1/patch_patient_{patient}_node_1_x_{96 * i}_y_32.png"
        Image.fromarray(noise(96, 96, 3)).convert("RGBA").save(made(folder / name))
    write_table(folder / "metadata.csv", rows)


def imagenet(folder):
    """A few of the real images are grey, or CMYK."""
    images = folder / "ILSVRC/Data/CLS-LOC"
    for i, mode in enumerate(["RGB", "L", "CMYK", "RGB"]):
        name = f"train/n0{i % 2}/n0{i % 2}_{i}.JPEG"
        Image.fromarray(noise(200 + 50 * i, 300, 3)).convert(mode).save(made(images / name))
    for i in (1, 2):
        Image.fromarray(noise(250, 230 + i, 3)).save(made(images / f"val/ILSVRC2012_val_{i}.JPEG"))
    boxes = {2: "n00 1 2 30 40 ", 1: "n01 1 2 30 40 n01 5 6 70 80 "}
    answers = [{"ImageId": f"ILSVRC2012_val_{i}", "PredictionString": text} for i, text in boxes.items()]
    write_table(folder / "LOC_val_solution.csv", answers)


def svhn(folder):
    for part, digits in (("train", [10, 7, 10, 7, 10]), ("test", [7, 10])):
        content = {"X": noise(32, 32, 3, len(digits)), "y": np.array(digits, np.uint8)[:, None]}
        scipy.io.savemat(made(folder / f"{part}_32x32.mat"), content)


def monuseg(folder):
    """Each image has one nucleus, from x = 10 to 60 and y = 20 to 40, and a stray outline of two points."""
    corners = [f'<Vertex X="{x}" Y="{y}" Z="0"/>' for x, y in [(10.0, 20.0), (60, 20), (60, 40), (10, 40)]]
    regions = "".join(f"<Region><Vertices>{''.join(own)}</Vertices></Region>" for own in (corners, corners[:2]))
    places = [("train/Training Data/Tissue Images", "train/Training Data/Annotations")] * 5 + [("test/TestData",) * 2]
    for i, (images, annotations) in enumerate(places):
        tifffile.imwrite(made(folder / images / f"TCGA-{i}.tif"), noise(224, 230, 3))
        text = f"<Annotations><Annotation><Regions>{regions}</Regions></Annotation></Annotations>"
        made(folder / annotations / f"TCGA-{i}.xml").write_text(text)
    made(folder / "train/__MACOSX/._TCGA-0.tif").write_bytes(b"\0")
