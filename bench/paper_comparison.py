"""The ChannelViT paper's comparison at small scale, on the demo's data: accuracy by channel count, over three seeds.

Each finished run is kept under --out, so the command carries on where it stopped.
"""

import hashlib
import inspect
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import harness
import torch
from torch import Tensor, nn

from chvit.cli.demo import experiment, scene
from chvit.errors import require
from chvit.files import atomic_write
from chvit.models.baselines.multivit import MultiViT
from chvit.models.baselines.vit import VisionTransformer
from chvit.models.channelvit import ChannelVisionTransformer
from chvit.training.step import Part, Step

NAME = "paper_comparison"
ALL, HALF = str(scene.CHANNELS), str(scene.CHANNELS // 2)
SHARED = scene.CHANNELS * 5 // 8  # In the paper's mixed data, half of the images have only the first 5 of 8 channels.
FIRST = f"first {SHARED}"
Scores = dict[str, float]


class Variant(NamedTuple):
    kind: Any
    keywords: dict[str, Any]
    mixed: bool = False


HCS = {"hcs": "balanced"}
VARIANTS = {
    "ViT": Variant(VisionTransformer, {}),
    "ViT, dropout": Variant(VisionTransformer, {"input_drop": 0.2}),
    "ViT, HCS": Variant(VisionTransformer, HCS),
    "ViT, HCS, mixed": Variant(VisionTransformer, HCS, mixed=True),
    "ChannelViT": Variant(ChannelVisionTransformer, {}),
    "ChannelViT, HCS": Variant(ChannelVisionTransformer, HCS),
    "ChannelViT, HCS, untied": Variant(ChannelVisionTransformer, HCS | {"untied": True}),
    "ChannelViT, HCS, mixed": Variant(ChannelVisionTransformer, HCS, mixed=True),
    "MultiViT": Variant(MultiViT, {}),
}

# What the paper finds on JUMP-CP with S/16 models: the better, the worse, the channels kept, the lead, and its source.
# Half of our channels stand for 4 of its 8.
FINDINGS = [
    ("ViT, HCS", "ViT", HALF, 29.84 - 2.38, "Table 2"),
    ("ViT, HCS", "ViT", ALL, 56.87 - 52.06, "Table 2"),
    ("ChannelViT, HCS", "ChannelViT", HALF, 37.37 - 8.56, "Table 2"),
    ("ChannelViT, HCS", "ChannelViT", ALL, 68.09 - 66.22, "Table 2"),
    ("ChannelViT", "ViT", HALF, 8.56 - 2.38, "Table 2"),
    ("ChannelViT", "ViT", ALL, 66.22 - 52.06, "Table 2"),
    ("ChannelViT, HCS", "ViT, HCS", "1", 20.84 - 19.92, "Table 2"),
    ("ChannelViT, HCS", "ViT, HCS", HALF, 37.37 - 29.84, "Table 2"),
    ("ChannelViT, HCS", "ViT, HCS", ALL, 68.09 - 56.87, "Table 2"),
    ("ViT, HCS", "ViT, dropout", "1", None, "Figure 3"),
    ("ViT, HCS", "ViT, dropout", HALF, None, "Figure 3"),
    ("ViT, HCS", "ViT, dropout", ALL, None, "Figure 3"),
    ("MultiViT", "ViT", HALF, 12.98 - 2.38, "Table 5"),
    ("ViT", "MultiViT", ALL, 52.06 - 49.06, "Table 5"),
    ("ChannelViT", "MultiViT", ALL, 66.22 - 49.06, "Table 5"),
    ("ChannelViT, HCS", "ChannelViT, HCS, untied", "1", 21.43 - 21.07, "Table 9"),
    ("ChannelViT, HCS", "ChannelViT, HCS, untied", ALL, 56.78 - 54.78, "Table 9"),
    ("ChannelViT, HCS, mixed", "ViT, HCS, mixed", FIRST, 58.19 - 51.65, "Table 3"),
    ("ChannelViT, HCS, mixed", "ViT, HCS, mixed", ALL, 61.88 - 52.47, "Table 3"),
]


class Subject(nn.Module):
    """Any of the models, as the demo's recipe wants one. A plane of NaN is a channel that its crop lacks."""

    def __init__(self, variant: Variant) -> None:
        super().__init__()
        demo, self.mixed = experiment.build(None), variant.mixed
        sizes = {key: value for key, value in demo.config.items() if key not in ("layout", "resample_native")}
        self.model = variant.kind.from_config(sizes | variant.keywords)
        if isinstance(self.model, ChannelVisionTransformer):
            self.model.load_state_dict(demo.state_dict())  # The demo's wider channel embeddings are part of its recipe.
        self.head = self.model.head

    @property
    def pos_embed(self) -> Tensor:
        """The recipe reads the device from this."""
        return self.head.weight

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.model(x, mask=~x[:, :, 0, 0].isnan() if self.mixed and mask is None else mask)


class PlainStep(Step):
    """The trainer's step for any model, which draws its own channels as it runs, and so is not compiled."""

    def __init__(self, model: nn.Module, loss: Callable[..., Tensor], optimizer: Any, **settings: Any) -> None:
        objective = nn.ModuleList([model])
        objective.forward = lambda batch: {"loss": loss(model(batch[0]), batch[1])}  # type: ignore[method-assign]
        super().__init__(objective, optimizer, compile=False, cuda_graph=False, **settings)

    def __call__(self, *batch: Tensor) -> None:
        self.run([Part(1.0, [tensor.to(self._device) for tensor in batch])])


def run(variant: Variant, seed: int, steps: int, train: scene.Crops, test: scene.Crops) -> Scores:
    """Train one model. Its accuracy on random subsets of each size, and on the channels that all mixed crops have."""
    torch.manual_seed(seed)
    model: Any = Subject(variant).to(harness.DEVICE)
    if variant.mixed:
        train = train._replace(images=train.images.clone())
        lacking = torch.randperm(len(train.labels), generator=torch.Generator().manual_seed(seed))[::2]
        train.images[lacking, SHARED:] = torch.nan
    experiment.train(model, train, steps, seed, kind=PlainStep)
    scores = experiment.accuracy_by_channels(model, test)
    with torch.no_grad():
        mask = (torch.arange(scene.CHANNELS) < SHARED).expand(len(test.labels), -1)
        predicted = model.eval().head(model(test.images.to(harness.DEVICE), mask)).argmax(1).cpu()
    return scores | {FIRST: (predicted == test.labels).double().mean().item()}


def run_file(out: Path, name: str, seed: int, steps: int, test: scene.Crops) -> Path:
    """Named after the data, the recipe and the variant, so that a run of another experiment is never taken for it."""
    recipe = [inspect.getsource(part) for part in (scene, experiment, Subject, run)]
    digest = hashlib.sha256(repr((recipe, VARIANTS[name], SHARED, steps, len(test.labels))).encode()).hexdigest()
    return out / f"{NAME}_runs" / f"{name.lower().replace(', ', '_')}-seed{seed}-{digest[:12]}.json"


def mean_and_spread(values: list[float], sign: str = "") -> str:
    return f"{statistics.mean(values):{sign}.1f} ± {statistics.stdev(values):.1f}"


def verdict(leads: list[float]) -> str:
    """Of the paper's better model over its worse one, seed by seed."""
    return "agrees" if min(leads) > 0 else "disagrees" if max(leads) < 0 else "seeds differ"


def tables(results: dict[str, list[Scores]]) -> str:
    def percent(name: str, kept: str) -> list[float]:
        return [100 * scores[kept] for scores in results[name]]

    counts = list(results["ViT"][0])
    accuracy = [
        {"channels": kept} | {name: mean_and_spread(percent(name, kept)) for name in results} for kept in counts
    ]
    ordering = []
    for better, worse, kept, lead, source in FINDINGS:
        leads = [a - b for a, b in zip(percent(better, kept), percent(worse, kept), strict=True)]
        row = {"the paper puts": better, "above": worse, "channels": kept}
        row["its lead"] = source if lead is None else f"{lead:+.1f}, {source}"
        ordering.append(row | {"lead here": mean_and_spread(leads, "+"), "verdict": verdict(leads)})
    return f"{harness.markdown(accuracy)}\n\n{harness.markdown(ordering)}\n"


def plot(results: dict[str, list[Scores]], majority: float, path: Path) -> None:
    figure = require("matplotlib.figure", "demo").Figure(figsize=(11, 4.4), layout="constrained")
    counts, panels = range(1, scene.CHANNELS + 1), figure.subplots(1, 2, sharey=True)
    for colour, (name, runs) in enumerate(results.items()):
        axes = panels[int("HCS" in name)]
        table = 100 * torch.tensor([[scores[str(kept)] for kept in counts] for scores in runs]).numpy()
        axes.plot(counts, table.mean(0), "o-" if "Channel" in name else "s--", color=f"C{colour}", label=name, ms=4)
        axes.fill_between(counts, table.min(0), table.max(0), color=f"C{colour}", alpha=0.15, linewidth=0)
    for axes, title in zip(panels, ("without HCS", "with HCS"), strict=True):
        axes.axhline(100 * majority, color="grey", linestyle=":", label="commonest class")
        axes.set(xlabel="channels kept at test time", xticks=counts, title=title, ylim=(0, 100))
        axes.legend(fontsize="small", loc="upper left")
    panels[0].set_ylabel("accuracy on Indian Pines, % (mean and range of the seeds)")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--steps", type=int, default=800, help="of every run, with or without HCS")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--minutes", type=float, default=float("inf"), help="start no new run after this long")
    options = parser.parse_args()
    if options.steps < 1 or options.seeds < 2:
        parser.error("--steps needs to be 1 or more, and --seeds 2 or more")
    require("matplotlib", "demo")  # Now, not after the training.
    (train, test), steps, seeds = scene.load(), options.steps, options.seeds
    if options.toy:
        test, steps, seeds = scene.Crops(*(part[::500] for part in test)), 1, 2

    results: dict[str, list[Scores]] = {name: [] for name in VARIANTS}
    report, deadline = harness.Report(NAME, options.out), time.perf_counter() + 60 * options.minutes
    for seed in range(seeds):
        for name, variant in VARIANTS.items():
            if not (path := run_file(options.out, name, seed, steps, test)).exists():
                if time.perf_counter() > deadline:
                    print(f"Stopped after {len(report.rows)} of {seeds * len(VARIANTS)} runs; run it again to go on.")
                    return
                started = time.process_time()
                scores = run(variant, seed, steps, train, test)
                with atomic_write(path) as draft:
                    draft.write_text(json.dumps({"scores": scores, "cpu_seconds": time.process_time() - started}))
                print(f"{name}, seed {seed}: {scores[ALL]:.1%} with all channels", flush=True)
            kept = json.loads(path.read_text())
            results[name].append(kept["scores"])
            report.rows.append({"model": name, "seed": seed, "cpu_seconds": kept["cpu_seconds"], **kept["scores"]})

    majority = test.labels.bincount().max().item() / len(test.labels)
    report.note = (
        f"{scene.CREDIT}. {len(train.labels):,} training and {len(test.labels):,} test crops; the commonest class is "
        f"{majority:.1%}. {steps} steps. Accuracy in %: mean and standard deviation of {seeds} seeds."
    )
    report.save()
    (options.out / f"{NAME}.md").write_text(text := tables(results), encoding="utf-8")
    plot(results, majority, options.out / f"{NAME}.png")
    print(f"{NAME} on {harness.machine()['device']}. {report.note}\n\n{text}")
    print(f"saved in {options.out / NAME}.json, .md and .png")


if __name__ == "__main__":
    main()
