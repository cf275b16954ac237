"""A run never loses a model or a user's file, says what is damaged, and warns of what looks wrong."""

import errno
import multiprocessing
import os
import shutil
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
import rasterio
import tifffile
import torch
from typer.testing import CliRunner

import chvit
from chvit.analysis import probe
from chvit.cli.app import app
from chvit.data import store
from chvit.data.cache import _PackWriter
from chvit.data.tables.manifest import Manifest
from chvit.errors import InputError
from chvit.files import atomic_write
from chvit.inference import embed, evaluate, predict
from chvit.inference.scores import choose_subsets
from chvit.training import train
from tests.data.plates import TINY, make_plate, read_table, write_table
from tests.data.test_declared import PLACE, write_raster


class At:
    def __init__(self, step, act):
        self.step, self.act = step, act

    def on_train_batch_end(self, objective, progress):
        if progress.step == self.step:
            self.act()


@pytest.fixture
def plate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CHVIT_CACHE_DIR", str(tmp_path / "cache"))
    return make_plate(tmp_path)[1]


def same(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


def cached_bytes():
    return sum(file.stat().st_size for file in Path("cache").rglob("*.pixels"))


def test_a_model_outlives_its_deleted_checkpoint(plate):
    finished = train(plate, "run", **TINY)
    os.remove("run/checkpoint.safetensors")
    same(train(plate, "run", resume=True, **TINY), finished)
    with pytest.raises(InputError, match=r"checkpoint\.safetensors is missing.*--init run"):
        train(plate, "run", resume=True, epochs=3)
    same(chvit.load("run"), finished)


@pytest.mark.parametrize(
    "name", ["splits.csv", "config.yaml", "metrics.csv", "model.safetensors", "run.json", "curves.png"]
)
@pytest.mark.parametrize("flag", ["overwrite", "resume"])
def test_a_user_s_file_is_never_replaced(plate, name, flag):
    Path(name).write_text("mine\n")
    with pytest.raises(InputError, match=f"{name} that chvit did not write"):
        train(plate, ".", **TINY, **{flag: True})
    assert Path(name).read_text() == "mine\n"


def test_eval_keeps_a_user_s_scores(plate):
    Path("eval.json").write_text("{}")
    with pytest.raises(InputError, match=r"eval\.json was not written by `chvit eval`"):
        evaluate(train(plate, "run", **TINY), plate, ".")


def test_a_config_or_a_table_is_not_lost_to_another_command(plate):
    train(plate, "run", **TINY)
    embed("run", plate, "e.csv")
    with pytest.raises(InputError, match="not written by `chvit predict`"):
        predict("run", plate, "e.csv")
    Path("run/config.yaml").write_text(Path("run/config.yaml").read_text().replace("seed: 0", "seed: 1"))
    with pytest.raises(InputError, match="edited or is damaged: its `seed` is 1"):
        train(plate, "run", resume=True)
    with pytest.raises(InputError, match="would replace --config"):
        train(plate, ".", config=shutil.copy("run/config.yaml", "."), resume=True)
    Path("run/eval.json").write_text('{"mine": 1}')
    train(plate, "run", overwrite=True, **TINY)
    assert Path("run/eval.json").exists()


def test_a_run_that_finished_while_this_one_read_its_images_is_not_restarted(plate, monkeypatch):
    digest = Manifest.digest

    def finish_another(manifest):
        monkeypatch.setattr(Manifest, "digest", digest)
        train(plate, "run", cache_dir="other", **TINY)
        return manifest.digest

    monkeypatch.setattr(Manifest, "digest", property(finish_another))
    with pytest.raises(InputError, match="another process has trained in run meanwhile"):
        train(plate, "run", resume=True, **TINY)


def test_a_run_resumes_from_its_folder_and_its_index_alone(plate, monkeypatch):
    train(plate, "base", **TINY)
    whole = train(plate, "whole", init="base", epochs=2, batch_size=4, accelerator="cpu")
    with pytest.raises(SystemExit) as stop:  # A cluster signals the workers too.
        everyone = At(
            2, lambda: [os.kill(p, signal.SIGTERM) for p in (os.getpid(), multiprocessing.active_children()[0].pid)]
        )
        train(plate, "cut", init="base", epochs=2, batch_size=4, accelerator="cpu", workers=1, callbacks=[everyone])
    assert stop.value.code == 143 and not Path("cut/metrics.csv").exists()
    shutil.rmtree("base")
    monkeypatch.setattr(Manifest, "__iter__", None)
    same(train(plate, "cut", resume=True, workers=0, callbacks=[At(2, pytest.fail)]), whole)


def test_a_changed_table_or_file_is_not_taken_from_the_index(plate):
    train(plate, "run", **TINY)
    tifffile.imwrite("images/r0_ER.tif", np.ones((16, 16), np.uint16))
    with pytest.raises(InputError, match="differ from those"):
        train(plate, "run", resume=True)
    plate.write_text(plate.read_text().replace("007", "008"))
    assert train(plate, "other", **TINY).class_names == ["008", "NA"]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_file_that_changes_under_a_run_without_a_cache(plate, workers):
    def change():
        for file in Path("images").iterdir():
            tifffile.imwrite(file, np.ones((16, 16), np.uint16))

    with pytest.raises(InputError, match=r"^\S+tif has changed since the run started"):
        train(plate, "run", cache=False, workers=workers, callbacks=[At(1, change)], **TINY | {"epochs": 9})


def test_a_dead_worker(plate):
    others = set(multiprocessing.active_children())  # Other tests keep a pool.
    kill = At(1, lambda: (set(multiprocessing.active_children()) - others).pop().kill())
    with pytest.raises(InputError, match=r"has died.*fewer --workers"):
        train(plate, "run", workers=1, callbacks=[kill], **TINY | {"epochs": 50})


def test_the_cache_holds_each_file_once_keeps_its_limit_and_can_be_cleared(plate, caplog, monkeypatch):
    expected, images = train(plate, "a", **TINY), 60 * 16 * 16 * 2
    train(plate, "b", nodata=0, literal=True, **TINY)
    assert cached_bytes() == images
    assert "cleared" in CliRunner().invoke(app, ["cache", "--clear"]).output and cached_bytes() == 0
    same(train(plate, "c", cache_limit=images / 2 / 1e9, **TINY), expected)
    assert cached_bytes() == images / 2 and "30 file(s) will be decoded" in caplog.text
    monkeypatch.setattr(shutil, "disk_usage", lambda _: (0, 0, 2100))
    same(train(plate, "d", cache_dir="cache/full", **TINY), expected)
    assert cached_bytes() == images / 2 + 1024


def test_clearing_the_cache_waits_for_a_run_that_fills_it(plate, monkeypatch):
    clearing, write = threading.Thread(target=CliRunner().invoke, args=(app, ["cache", "--clear"])), _PackWriter._write

    def write_and_clear(writer, pixels):
        place = write(writer, pixels)
        if clearing.ident is None:
            clearing.start()
            clearing.join(0.5)
        return place

    monkeypatch.setattr(_PackWriter, "_write", write_and_clear)
    model = train(plate, "run", **TINY)
    clearing.join()
    assert cached_bytes() == 0
    same(model, train(plate, "plain", cache=False, **TINY))


def test_a_resumed_run_has_the_switches_that_a_models_file_leaves_out(plate):
    switches = {"grad_checkpointing": True, "bfloat16_stream": True}
    train(plate, "run", **TINY | {"epochs": 1, "model_args": TINY["model_args"] | switches})
    resumed = train(plate, "run", resume=True, epochs=2).backbone
    assert resumed.grad_checkpointing and resumed.bfloat16_stream


def test_cached_packs_keep_no_file_open(plate, monkeypatch):
    monkeypatch.setattr("chvit.data.cache._PACK_BYTES", 1)
    before, during = len(os.listdir("/dev/fd")), []
    train(plate, "run", callbacks=[At(1, lambda: during.append(len(os.listdir("/dev/fd"))))], **TINY)
    assert during[0] < before + 10 and len(list(Path("cache").rglob("*.pixels"))) == 60


def test_damage_that_leaves_a_pack_s_dates_alone_is_found(plate, monkeypatch):
    monkeypatch.setattr(
        "chvit.data.cache.stamp", lambda *paths: "" if str(paths[0]).endswith("pixels") else store.stamp(*paths)
    )
    expected = train(plate, "a", **TINY)
    (pack,) = Path("cache").rglob("*.pixels")
    pack.write_bytes(bytes(pack.stat().st_size))
    same(train(plate, "b", **TINY), expected)


def test_drafts_of_dead_processes_go_and_a_full_disk_names_the_file(tmp_path):
    if not (child := os.fork()):
        with atomic_write(tmp_path / "e.csv") as draft:
            draft.touch()
            os._exit(0)
    os.waitpid(child, 0)
    with atomic_write(tmp_path / "e.csv") as live:
        live.touch()
        with pytest.raises(OSError, match=r"e\.csv cannot be written \(No space"), atomic_write(tmp_path / "e.csv"):
            raise OSError(errno.ENOSPC, "")
    assert os.listdir(tmp_path) == ["e.csv"]


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("model.safetensors", b"num_heads", b"num_heeds"),
        (
            "model.safetensors",
            b'depth\\": 2, \\"num_heads\\": 1, \\"mlp_ratio\\": 4.0',
            b'depth\\": 9999999999999999999999, \\"num_heads\\": 1',
        ),
        ("checkpoint.safetensors", b"history", b"hystory"),
        ("run.json", b'"status"', b'"stats"'),
        ("splits.csv", b"\r\n20,", b"\r\n20"),
    ],
)
def test_a_damaged_run_file_is_named(plate, file, old, new):
    train(plate, "run", **TINY)
    content = Path("run", file).read_bytes()
    assert old in content
    Path("run", file).write_bytes(content.replace(old, new[: len(old)] if file.startswith("model") else new))
    with pytest.raises(InputError, match=f"{file} is (damaged|not a whole)"):
        evaluate("run", plate), train(plate, "run", resume=True)


def test_what_looks_wrong_is_said_at_every_start(plate, caplog):
    for row in (rows := read_table(plate)):
        np.save(f"{row['FileName_DNA']}.npy", np.zeros((2, 16, 16), np.uint16))
    write_table(plate, [{"path": f"{row['FileName_DNA']}.npy", "label": row["label"]} for row in rows])
    for run in "ab":
        train(plate, run, nodata=0, **TINY)
    for warning in "have no axis metadata", "is no-data in: 0, 1":
        assert caplog.text.count(warning) == 2, warning


def test_img_size_and_max_subsets_take_effect(plate):
    model, sides = train(plate, "run", **TINY), []
    model.backbone.register_forward_pre_hook(lambda _, x: sides.append(x[0].shape[-1]))
    for command in embed, predict:
        command(model, plate, f"{command.__name__}.csv", img_size=24)
    evaluate(model, plate, img_size=24)
    assert set(sides) == {24}
    assert [len(choose_subsets(range(40), limit)) for limit in (1, 8, 100)] == [1, 8, 100]


def test_many_classes_are_scored_without_a_matrix(plate):
    model = chvit.channelvit_tiny(8, 3, img_size=16, depth=1, num_classes=2000, channel_names=["DNA", "ER", "Mito"])
    scores = evaluate(model, write_table(plate, [row | {"label": 1999} for row in read_table(plate)]))
    assert scores["confusion"] is None and sum(count for _, _, count in scores["confused"]) == 20


def test_no_data_gets_no_class_and_a_mask_keeps_its_georeference(plate):
    pixels = np.random.default_rng(0).integers(1, 999, (1, 32, 64)).astype(np.uint16)
    pixels[..., :20] = 0
    write_raster("a.tif", pixels, nodata=0)
    tifffile.imwrite("truth.tif", np.where(pixels > 0, pixels > 500, -1).astype(np.int16))
    manifest, options = write_table(plate, [{"path": "a.tif", "mask": "truth.tif"}]), {"model_args": {"width": 2}}
    options |= {"model": "unet", "img_size": 32, "epochs": 1, "accelerator": "cpu"}
    with pytest.raises(InputError, match="pass --ignore-value -1"):
        train(manifest, "run", **options)
    assert train(manifest, "run", ignore_value=-1, **options).class_names == ["0", "1"]
    predict("run", manifest, "p.csv")
    Path("p_masks/notes.txt").touch()
    predict("run", manifest, "p.csv")
    assert Path("p_masks/notes.txt").exists()
    with rasterio.open(next(Path("p_masks").glob("*.tif"))) as file:
        mask = file.read(1, masked=True)
        assert (file.crs, file.transform) == (PLACE["crs"], PLACE["transform"])
    np.testing.assert_array_equal(mask.mask, pixels[0] == 0)
    assert float(read_table("p.csv")[0]["Cells_AreaFraction_1"]) == pytest.approx(mask.mean())


def test_a_model_of_the_first_release_gets_its_pixels_as_it_did(plate):
    """Its flat field is a channel, and a declared scale is not applied."""
    pixels = np.random.default_rng(0).integers(1, 999, (2, 1, 16, 16)).astype(np.uint16)
    write_raster("a.tif", pixels[0], scales=[1e-4]), write_raster("flat.tif", pixels[1])
    manifest = write_table(plate, [{"FileName_DNA": "a.tif", "FileName_IllumDNA": "flat.tif"}])
    model = chvit.load(Path(__file__).parent / "format_1")
    model = chvit.with_channels(model, ["DNA", "IllumDNA"], {"IllumDNA": "DNA"})
    embed(model, manifest, "e.csv", accelerator="cpu", img_size=16)
    got = [float(value) for name, value in read_table("e.csv")[0].items() if "Embedding" in name]
    expected = model.features(model.normalize(torch.from_numpy(pixels).transpose(0, 1)))[0]
    torch.testing.assert_close(torch.tensor(got), expected, atol=1e-5, rtol=0)


def test_as_stored_is_remembered_by_a_model_its_probe_and_a_run_that_starts_from_it(plate):
    pixels = np.random.default_rng(0).integers(1, 999, (10, 1, 16, 16)).astype(np.uint16)
    for row, image in enumerate(pixels):
        write_raster(f"{row}.tif", image, scales=[1e-4])
    manifest = write_table(plate, [{"FileName_DNA": f"{row}.tif", "label": "ab"[row % 2]} for row in range(10)])
    options = TINY | {"epochs": 1}
    stored, scaled = train(manifest, "stored", as_stored=True, **options), train(manifest, "scaled", **options)
    assert stored.statistics.mean[0] == pytest.approx(1e4 * (scaled.statistics.mean[0] + 0.1), rel=1e-3)
    embed("stored", manifest, "e.csv", accelerator="cpu")
    got = [[float(value) for name, value in row.items() if "Embedding" in name] for row in read_table("e.csv")]
    expected = stored.eval().features(stored.normalize(torch.from_numpy(pixels)))
    torch.testing.assert_close(torch.tensor(got), expected, atol=1e-5, rtol=0)
    probe("scaled", manifest, "probed", as_stored=True, check_input=False, accelerator="cpu", epochs=1)
    later = train(manifest, "later", init="stored", epochs=1, accelerator="cpu")
    assert chvit.load("probed").reading.as_stored and later.statistics.mean == stored.statistics.mean
    stored.save("copy.safetensors")
    assert train(manifest, "of_copy", init="copy.safetensors", epochs=1, accelerator="cpu").reading.as_stored
