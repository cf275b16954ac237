"""The commands that read a manifest. Each hands its flags to the Python function of the same name."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from chvit.analysis import explain, probe
from chvit.analysis.config import ExplainConfig, ProbeConfig
from chvit.cli.options import AsJson, given, options_of
from chvit.inference import embed, evaluate, measure, predict
from chvit.inference.config import EmbedConfig, EvalConfig, MeasureConfig, PredictConfig
from chvit.inference.outputs import MAP_SUFFIXES
from chvit.inference.processes import Team
from chvit.options import Options
from chvit.training import pretrain, train
from chvit.training.config import PretrainConfig, TrainConfig

Manifest = Annotated[
    Path, typer.Argument(metavar="MANIFEST", help="A CSV, TSV or Parquet table of images, or a folder of classes.")
]
Model = Annotated[str, typer.Argument(metavar="MODEL", help="A run folder, or anything that chvit.load takes.")]
RunOut = Annotated[Path | None, typer.Option("--out", metavar="RUN", help="The folder of the run.")]
TableOut = Annotated[
    Path,
    typer.Option("--out", metavar="FILE", help="A .parquet, .csv, .tsv or .h5ad file; for a map of `predict`, a .tif."),
]
ConfigFile = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", help="Options in YAML, JSON or TOML. Flags override them.")
]
Resume = Annotated[
    bool | None, typer.Option("--resume", help="Continue the run in --out, or start it if there is none.")
]
Overwrite = Annotated[bool | None, typer.Option("--overwrite", help="Replace the run in --out.")]


def _run_command(function: Callable[..., Any], kind: type[Options], description: str) -> Callable[..., None]:
    def command(
        manifest: Manifest,
        out: RunOut = None,
        config: ConfigFile = None,
        resume: Resume = None,
        overwrite: Overwrite = None,
        **options: Any,
    ) -> None:
        function(manifest, out, config=config, **given(resume=resume, overwrite=overwrite, **options))

    command.__doc__ = description
    return options_of(kind)(command)


def _table_command(function: Callable[..., int], kind: type[Options], description: str) -> Callable[..., None]:
    def command(model: Model, manifest: Manifest, out: TableOut, **options: Any) -> None:
        rows = function(model, manifest, out, **given(**options))
        if rows or not Team.find(options["devices"]).is_launched:  # One of a launcher's processes writes the file.
            print(f"Wrote the map {out}." if out.suffix.lower() in MAP_SUFFIXES else f"Wrote {rows:,} row(s) to {out}.")

    command.__doc__ = description
    return options_of(kind)(command)


train_command = _run_command(train, TrainConfig, "Train a model on the labels or the masks of a manifest.")
pretrain_command = _run_command(pretrain, PretrainConfig, "Train a model without labels, by DINO or by masking.")
embed_command = _table_command(
    embed, EmbedConfig, "Write the features of each row of a manifest, as pycytominer reads them."
)
predict_command = _table_command(
    predict, PredictConfig, "Write the prediction for each row of a manifest, or the map of a scene."
)


@options_of(MeasureConfig)
def measure_command(
    manifest: Manifest,
    out: Annotated[Path, typer.Option("--out", metavar="FILE", help="A .json file, for --statistics.")],
    **options: Any,
) -> None:
    """Measure the pixel statistics of each channel once, so that features stay comparable."""
    groups = measure(manifest, out, **given(**options))
    whose = "all rows" if list(groups) == [""] else f"{len(groups):,} group(s)"
    print(f"Wrote the statistics of {whose} to {out}.")


@options_of(ProbeConfig)
def probe_command(
    model: Model,
    manifest: Manifest,
    out: Annotated[Path, typer.Option("--out", metavar="RUN", help="The folder of the probe's own run.")],
    config: ConfigFile = None,
    overwrite: Overwrite = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Score a frozen model's features by a linear probe and by nearest neighbours."""
    scores = probe(model, manifest, out, config=config, **given(overwrite=overwrite, **options))
    lines = (
        f"{own['images']:,} image(s) of split {split}: linear probe {own['linear']:.4f}  k-NN {own['knn']:.4f}  "
        f"majority class {own['majority']:.4f}"
        for split, own in scores.items()
    )
    print(json.dumps(scores, indent=2) if as_json else "\n".join(lines))


@options_of(ExplainConfig)
def explain_command(
    model: Model,
    manifest: Manifest,
    out: Annotated[Path, typer.Option("--out", metavar="DIR", help="The folder for the pictures, tables and arrays.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier explanation in --out.")] = False,
    **options: Any,
) -> None:
    """Draw where a model looks in each channel, and which channels speak for each label."""
    arrays = explain(model, manifest, out, overwrite=overwrite, **given(**options))
    print(f"Wrote the maps of {len(arrays.get('rows', ())):,} image(s), the tables and arrays.npz in {out}.")


@options_of(EvalConfig)
def eval_command(
    model: Model,
    manifest: Manifest,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where eval.json and confusion.png go. Default: the run folder.")
    ] = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Score a model: overall, by class and by combination of channels."""
    result = evaluate(model, manifest, out, **given(**options))
    print(json.dumps(result, indent=2) if as_json else _report(result))


def _report(result: dict[str, Any]) -> str:
    scores = [name for name, value in result.items() if isinstance(value, float)]
    classes = [{"class": name, **row} for name, row in result["classes"].items()]
    parts = [
        f"{result['images']:,} image(s) of split {result['split']}, with {', '.join(result['channels'])}",
        "  ".join(f"{name.replace('_', ' ')} {_cell(result[name])}" for name in scores),
        *(["", _table(classes)] if classes else []),
    ]
    if subsets := result.get("subsets"):
        which = "a sample of the combinations" if subsets["sampled"] else "every combination"
        parts += ["", f"{subsets['metric']} by channel count, over {which}", _table(subsets["by_count"])]
    return "\n".join(parts)


def _cell(value: Any) -> str:
    return "-" if value is None else f"{value:.4f}" if isinstance(value, float) else str(value)


def _table(rows: list[dict[str, Any]]) -> str:
    lines = [list(rows[0]), *([_cell(value) for value in row.values()] for row in rows)] if rows else []
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.rjust, line, widths)) for line in lines)
