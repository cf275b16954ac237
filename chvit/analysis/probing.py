"""`probe`: how well a frozen model's features tell labels apart."""

import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from chvit.analysis.classifiers import fit_linear, nearest_neighbours
from chvit.analysis.config import ProbeConfig
from chvit.data.holding_out import choose_splits
from chvit.data.splits import SPLITS, TRAIN, UNUSED, VAL
from chvit.data.tables.manifest import Manifest
from chvit.data.targets import LabelledRows
from chvit.errors import InputError, require
from chvit.inference.runner import ModelLike, Runner
from chvit.models.official_methods import OfficialMethods
from chvit.options import read_config, refuse_unused
from chvit.runs import report
from chvit.runs.earlier import check_split_column, labels_learnt_by
from chvit.runs.folder import RunFolder
from chvit.runs.schedules import default_batch_size
from chvit.trained.channels import with_channels
from chvit.trained.probed import PER_CHANNEL, ProbedModel

_BLOCKS = 4


def probe(
    model: ModelLike,
    manifest: str | Path,
    out: str | Path,
    *,
    config: str | Path | None = None,
    overwrite: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Score a frozen model's features by a linear probe and by k-NN, on each held-out split. Returns `probe.json`.

    `out` becomes a run folder, whose model is the backbone with the probe as its classifier. `options` are the flags
    of `chvit probe`, and override the file `config`.
    """
    for module in ("yaml", "matplotlib"):
        require(module, "train")
    settings = ProbeConfig.build(({} if config is None else read_config(config, ProbeConfig)) | options)
    run = _open_folder(model, Path(out), overwrite)
    runner = Runner(model, manifest, settings)
    settings = replace(settings, readout=runner.readout(settings.readout))
    refuse_unused(
        settings, settings.readout != "cls" and settings.blocks != 1, f"--readout is {settings.readout}", "blocks"
    )
    rows = _labelled_rows(model, runner.manifest, settings, runner.framing.crop)
    assert rows.labels is not None
    classes, splits, training = rows.classes, rows.splits, len(rows.rows_of(TRAIN))
    batch_size = min(settings.probe_batch_size or default_batch_size(training), training)
    settings = replace(settings, blocks=_blocks(runner.model.backbone, settings), probe_batch_size=batch_size)
    runner.model = probed = _probed_model(runner, settings, classes)
    features = _features(runner, probed, splits)
    usual = features[TRAIN].nanmean(0).nan_to_num()  # stands in for a channel that a row lacks
    for own in features.values():
        torch.where(own.isnan(), usual, own, out=own)
    truth = {split: torch.from_numpy(rows.labels[splits == split]).long() for split in features}
    history: list[dict[str, float]] = []

    def on_epoch(row: dict[str, float], weight: Tensor, bias: Tensor) -> None:
        if not math.isfinite(row["train_loss"]):
            raise InputError(f"the probe's loss turned NaN or infinite; pass an --lr below {settings.lr:g}")
        if VAL in features:
            logits = F.linear(features[VAL], weight, bias)
            row["val_loss"] = F.cross_entropy(logits, truth[VAL]).item()
            row["val_accuracy"] = _accuracy(logits.argmax(1), truth[VAL])
        history.append(row)

    weight, bias = fit_linear(features[TRAIN], truth[TRAIN], len(classes), settings, runner.device, on_epoch)
    probed.set_classifier(weight, bias, usual)
    last = {split: own[:, -own.shape[1] // probed.blocks :] for split, own in features.items()}
    scores = {}
    for split in sorted(features.keys() - {TRAIN, UNUSED}):
        votes = nearest_neighbours(
            last[TRAIN], truth[TRAIN], last[split], len(classes), settings.neighbours, runner.device
        )
        scores[SPLITS[split]] = {
            "images": len(truth[split]),
            "linear": _accuracy(F.linear(features[split], weight, bias).argmax(1), truth[split]),
            "knn": _accuracy(votes, truth[split]),
            "majority": _accuracy(truth[TRAIN].bincount().argmax(), truth[split]),
        }
    with run.writing(settings, rows, runner.manifest, table=runner.manifest.digest):
        # The classifier knows only the channels that it was fitted on.
        wanted = settings.channels and runner.reader.wanted
        (with_channels(probed, wanted) if wanted else probed).save(run.model)
        report.write_metrics(run.metrics, history)
        report.plot_curves(run.curves, history)
        run.receipt("probe").write_json(scores)
        run.update_record(status="finished")
    return scores


def _accuracy(predicted: Tensor, truth: Tensor) -> float:
    return (predicted == truth).double().mean().item()


def _open_folder(model: ModelLike, out: Path, overwrite: bool) -> RunFolder:
    run = RunFolder(out, overwrite=overwrite)
    replaced = [path.resolve() for path in (out, run.model, run.best)]
    if not isinstance(model, nn.Module) and Path(model).expanduser().resolve() in replaced:
        raise InputError(f"--out {out} holds the model that is to be probed, which would be replaced; name another")
    if run.record.exists() and not overwrite:
        raise InputError(f"{out} already holds a run; pass --overwrite to replace it, or name another --out")
    run.check_free()
    run.receipt("probe").check(out / "probe.json")
    return run


def _blocks(backbone: Any, config: ProbeConfig) -> int:
    asked = config.blocks
    most = len(backbone.blocks) if isinstance(backbone, OfficialMethods) and config.readout == "cls" else 1
    if asked is not None and asked > most:
        raise InputError(f"--blocks is {asked}, and this model has features after {most}; lower it or leave it out")
    return asked or min(_BLOCKS, most)


def _labelled_rows(model: ModelLike, manifest: Manifest, config: ProbeConfig, side: int) -> LabelledRows:
    """Without a `split` column, they are split as `train` would split them."""
    rows, reason = LabelledRows(manifest, config.label, group=config.group), "the manifest has a `split` column"
    refuse_unused(config, manifest.has_splits, reason, "group", "split_by_row", "val_fraction")
    rows.check_labels(manifest, config.task)
    if manifest.has_splits:
        check_split_column(model, manifest, rows)
    else:
        scene = manifest.grid[2:] if manifest.has_centres and not rows.fields.any() and manifest.grid else None
        earlier = labels_learnt_by(model, manifest, rows, config, side)
        choose_splits(rows, config, side, scene, earlier)
    rows.check_training_rows(manifest, config.label, "classify")
    if (rows.splits == TRAIN).all():
        remedy = "mark some as val or test" if manifest.has_splits else "raise --val-fraction, or add rows"
        raise InputError(f"no row of {manifest.path} is held out, so there is nothing to score; {remedy}")
    return rows


def _probed_model(runner: Runner, config: ProbeConfig, classes: list[str]) -> ProbedModel:
    source, manifest = runner.model, runner.manifest
    assert config.blocks and config.readout
    by = runner.normalisation.by or source.reading.normalize_by
    reading = replace(manifest.reading, flat_fields=manifest.files.flat_fields, cells=manifest.has_centres or None)
    reading = replace(reading, normalize_by=by, plates=runner.normalisation.plates)
    # What the source recorded of its input holds only as far as the probe's was treated alike.
    if not (config.check_input and runner.normalisation.keeps_range):
        reading = replace(reading, levels=None)
    if config.crop_size or config.fit or not config.check_input:
        reading = replace(reading, pixel_size=None, extent=None)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(config.seed)
        backbone = source.backbone
        if config.random_weights:
            backbone = type(backbone).from_config(backbone.config)
        settings = asdict(runner.normalisation.of_first_row()), asdict(runner.framing), classes, reading.stored()
        return ProbedModel(backbone, source.channel_names, *settings, blocks=config.blocks, readout=config.readout)


def _features(runner: Runner, model: ProbedModel, splits: np.ndarray) -> dict[int, Tensor]:
    """Each split's features, on the host and in the manifest's order."""
    per_channel = model.readout in PER_CHANNEL
    width = (len(model.channel_names) if per_channel else model.blocks) * model.backbone.num_features
    features = {int(split): torch.empty(int((splits == split).sum()), width) for split in np.unique(splits)}
    filled = dict.fromkeys(features, 0)
    with runner.running():
        for rows, images, keep in runner.batches(runner.track(runner.manifest, "Embedding", len(splits))):
            is_cls = model.readout == "cls"
            found = model.block_features(images, keep) if is_cls else runner.outputs(images, keep, model.readout)
            for row, own, has in zip(rows, found.float().cpu(), keep, strict=True):
                if not (own[has] if per_channel else own).isfinite().all():
                    raise InputError(
                        f"the features of row {row.number} are NaN or infinite; check the model's weights, and that "
                        f"{row.files[0].source} has the range of its training images"
                    )
                split = int(splits[row.place])
                features[split][filled[split]] = own.flatten()
                filled[split] += 1
    return features
