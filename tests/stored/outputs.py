"""What a stored model has to go on giving. The archives hold these numbers, so nothing here may change."""

import torch


def images(count, height, width):
    steps = torch.arange(count * 3 * height * width, dtype=torch.float64)
    return (steps.square() % 1009 / 300 - 1.5).float().view(count, 3, height, width)


@torch.no_grad()
def outputs(model):
    """The model's output for each call form that it takes."""
    kind, x = type(model).__name__, images(2, 32, 32)
    found = {"square": model(x), "oblong": model(images(1, 32, 64))}
    if kind in ("TrainedModel", "ProbedModel"):
        found["normalised"] = model(model.normalize(x))
    if not kind.startswith(("Hierarchical", "Hybrid", "UNet")):
        found["one_channel"] = model(x[:, :1], channels=[2])
        found["masked"] = model(x, mask=torch.tensor([[True, False, True], [False, True, False]]))
    return {form: value[..., ::4, ::4] if value.dim() == 4 else value for form, value in found.items()}


def embedded(run, manifest, out):
    """The features that `embed` writes, which also show how the run's model reads its files."""
    import pyarrow.parquet

    from chvit.inference import embed

    embed(run, manifest, out, accelerator="cpu")
    columns = pyarrow.parquet.read_table(out).to_pydict()
    return torch.tensor([values for name, values in columns.items() if "Embedding" in name])
