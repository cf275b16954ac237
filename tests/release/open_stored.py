"""Run as a script on the unpacked `stored.tar.xz`: opens every file, and writes each check's fault to `faults.json`.

It needs a process of its own. Under pytest every module of chvit is imported already, which would hide a class that
`chvit.load` or a pickle no longer finds.
"""

import csv
import json
import sys
import traceback
from functools import partial
from pathlib import Path

import safetensors.torch
import torch


def images(count, height, width):
    steps = torch.arange(count * 3 * height * width, dtype=torch.float64)
    return (steps.square() % 1009 / 300 - 1.5).float().view(count, 3, height, width)


@torch.no_grad()
def outputs(model):
    """What a model gives for each call form that it had in the release."""
    kind, x = type(model).__name__, images(2, 32, 32)
    found = {"square": model(x), "oblong": model(images(1, 32, 64))}
    if kind in ("TrainedModel", "ProbedModel"):
        found["normalised"] = model(model.normalize(x))
    if not kind.startswith(("Hierarchical", "Hybrid", "UNet")):
        found["one_channel"] = model(x[:, :1], channels=[2])
        found["masked"] = model(x, mask=torch.tensor([[True, False, True], [False, True, False]]))
    return {form: value[..., ::4, ::4] if value.dim() == 4 else value for form, value in found.items()}


def compare(model, name):
    expected = {key.split("/")[1]: value for key, value in EXPECTED.items() if key.startswith(f"{name}/")}
    torch.testing.assert_close(outputs(model), expected, rtol=1e-4, atol=1e-4)


def unpickle(path):
    MODELS[path.stem] = torch.load(path, weights_only=False)
    compare(MODELS[path.stem], path.stem)


def load(path):
    import chvit

    compare(chvit.load(path), path.stem)


def train_on(name):
    """An unpickled model trains a step, and is the same after `save` and after another pickle."""
    import chvit

    model = MODELS[name]
    before = outputs(model)
    model.train()(images(4, 64, 64)).sin().mean().backward()
    with torch.no_grad():
        trained = [weight.sub_(0.01 * weight.grad.sign()) for weight in model.parameters() if weight.grad is not None]
    assert len(trained) > len(list(model.parameters())) / 2
    after = outputs(model.eval())
    assert after["square"].isfinite().all() and not torch.equal(after["square"], before["square"])
    model.save("again.safetensors")
    torch.testing.assert_close(outputs(chvit.load("again.safetensors")), after)
    torch.save(model, "again.pt")
    torch.testing.assert_close(outputs(torch.load("again.pt", weights_only=False)), after)


def resume(command):
    import chvit.training

    def losses():
        with open(f"{command}/metrics.csv", newline="") as file:
            return [float(row["train_loss"]) for row in csv.DictReader(file)]

    class Epochs(list):
        def on_train_epoch_end(self, objective, metrics):
            self.append(metrics["epoch"])

    first, epochs = losses(), Epochs()
    getattr(chvit.training, command)("plate.csv", command, resume=True, callbacks=[epochs])
    assert epochs == [2, 3] and losses()[:1] == first and len(losses()) == 3
    assert json.loads(Path(command, "run.json").read_text())["status"] == "finished"
    if command == "train":
        compare(chvit.load(command), "finished")


def fault_of(check):
    try:
        check()
    except Exception:
        return traceback.format_exc()


def forget_chvit():
    for name in [name for name in sys.modules if name.split(".")[0] == "chvit"]:
        del sys.modules[name]


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    EXPECTED, MODELS = safetensors.torch.load_file("expected.safetensors"), {}
    pickles, files = (sorted(Path("models").glob(pattern)) for pattern in ("*.pt", "*.safetensors"))
    faults = {f"unpickles {path.stem}": fault_of(partial(unpickle, path)) for path in pickles}
    faults |= {f"trains {path.stem}": fault_of(partial(train_on, path.stem)) for path in pickles}
    forget_chvit()  # The pickles imported their classes; `chvit.load` has to find them by itself.
    faults |= {f"loads {path.stem}": fault_of(partial(load, path)) for path in files}
    for command in "train", "pretrain":
        faults[f"opens {command}"] = fault_of(partial(load, Path(command)))
        faults[f"resumes {command}"] = fault_of(partial(resume, command))
    Path("faults.json").write_text(json.dumps(faults))
