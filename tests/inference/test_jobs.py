"""Shards, processes, kills and bad rows all give the table of one plain run."""

import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import tifffile

from chvit.data.tables.manifest import Manifest
from chvit.errors import InputError
from chvit.inference import embed, pieces, reader
from chvit.inference.processes import Team
from chvit.trained.inputs import Framing
from tests.data.plates import read_table, write_table
from tests.inference.screens import bare, files_up_to, make_screen, read
from tests.training.test_processes import ENVIRONMENT, finish, python

FIELDS = 7
FIXED = {"pixel_mean": [500.0] * 2, "pixel_std": [200.0] * 2}


@pytest.fixture
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return make_screen(tmp_path, FIELDS)[0]


def run(out, model=None, **options):
    return embed(model or bare(), "fields.csv", out, accelerator="cpu", **options)


def counting(**keywords):
    """A model, and the list of its batches' sizes."""
    model, sizes = bare(**keywords), []
    forward = model.forward_features
    model.forward_features = lambda *x, **given: sizes.append(len(found := forward(*x, **given))) or found
    return model, sizes


def assert_same(*parts, expected="plain.parquet"):
    (texts, features), (own_texts, own) = read(expected), zip(*map(read, parts), strict=True)
    pd.testing.assert_frame_equal(pd.concat(own_texts, ignore_index=True), texts)
    np.testing.assert_allclose(np.concatenate(own), features, atol=1e-5)


def assert_tidy():
    assert not [*Path().glob("*.unfinished"), *Path().glob(".*partial*")]


@pytest.mark.parametrize("count", [2, 3, FIELDS + 2])
def test_the_shards_in_order_are_the_whole_table(rows, count):
    assert run("plain.parquet") == 3 * FIELDS
    for index in range(count):
        run(f"{index}.parquet", shard=f"{index}/{count}", batch_size=1 + index)
    assert_same(*(f"{index}.parquet" for index in range(count)))
    assert_tidy()


@pytest.mark.parametrize("shard", ["2/2", "-1/2", "1", "0/0", "a/b"])
def test_a_bad_shard_is_refused(rows, shard):
    with pytest.raises(InputError, match="I from 0 to N - 1"):
        run("out.parquet", shard=shard)


def test_two_processes_of_torchrun_give_one_table(rows):
    bare().save("model.safetensors")
    run("plain.parquet")
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    finish(python(*launch, "-m", "chvit", "embed", "model.safetensors", "fields.csv", "--out", "two.parquet"))
    assert_same("two.parquet")
    assert_tidy()


def test_a_command_that_has_read_hdf5_exits_cleanly(rows):
    bare().save("model.safetensors")
    with h5py.File("a.h5", "w") as file:
        file["images"] = np.ones((2, 1, 16, 16))
    write_table("a.csv", [{"path": "a.h5", "index": 1, "channels": bare().channel_names[0]}])
    finish(python("-m", "chvit", "embed", "model.safetensors", "a.csv", "--out", "a.parquet"))
    assert len(pd.read_parquet("a.parquet")) == 1


def test_a_second_process_of_devices_does_its_share(rows, monkeypatch):
    run("plain.parquet")
    real, started = pieces.PieceWriter.save, []

    def save_then_wait(self, stop=None):
        real(self, stop)
        started[0].wait(300)

    popen = subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: started.append(popen(*a, **k)) or started[-1])
    monkeypatch.setattr(pieces.PieceWriter, "save", save_then_wait)
    monkeypatch.setattr(
        pieces.PieceWriter,
        "add",
        lambda self, own, add=pieces.PieceWriter.add: mine.extend(own.numbers) or add(self, own),
    )
    mine = []
    assert run("two.parquet", devices=2) == 3 * FIELDS
    assert set(mine) == {1, 2, 3} and started[0].returncode == 0
    assert_same("two.parquet")
    assert_tidy()


def test_a_task_of_srun_finishes_the_job_if_the_others_never_come(rows, monkeypatch):
    run("plain.parquet")
    for name, value in {"SLURM_NTASKS": "3", "SLURM_PROCID": "1", "SLURM_STEP_ID": "0"}.items():
        monkeypatch.setenv(name, value)
    assert Team.find(None) == Team(1, 3, 0, True)
    run("one.parquet")
    assert_same("one.parquet")
    monkeypatch.delenv("SLURM_STEP_ID")
    assert Team.find(4) == Team(size=4)  # a batch script that starts one process


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_job_killed_at_random_moments_gives_the_plain_table(rows, tmp_path):
    command = [sys.executable, "-m", "tests.inference.kill_at_random", tmp_path]
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert sum(map(int, done.stdout.split())) >= 6
    for again in range(3):
        assert_same(f"killed{again}.parquet")


def test_a_bad_row_stops_the_job_and_what_is_done_is_kept(rows, caplog):
    run("plain.parquet", bare(**FIXED))
    whole = Path("5_ER.tif").read_bytes()
    Path("5_ER.tif").write_bytes(whole[:300])
    with pytest.raises(InputError, match=r"row 6.*5_ER\.tif"):
        run("out.parquet", bare(**FIXED))
    assert "is kept in out.parquet.unfinished" in caplog.text and not Path("out.parquet").exists()
    Path("5_ER.tif").write_bytes(whole)
    with pytest.raises(InputError, match="another model, other options"):
        run("out.parquet", bare(**FIXED), resume=True, readout="mean")
    model, sizes = counting(**FIXED)
    run("out.parquet", model, resume=True)
    assert sum(sizes) == 3 * 3  # The last row before the bad one may have had more cells.
    assert_same("out.parquet")
    assert run("out.parquet", model, resume=True) == 3 * FIELDS and sum(sizes) == 3 * 3
    assert_tidy()


def test_a_row_that_was_edited_is_done_again(rows):
    os.truncate("6_ER.tif", 300)
    with pytest.raises(InputError):
        run("out.parquet", bare(**FIXED))
    write_table("fields.csv", [rows[1], *rows[1:6]])
    run("out.parquet", bare(**FIXED), resume=True)
    run("plain.parquet", bare(**FIXED))
    assert_same("out.parquet")


def test_forgetting_resume_loses_no_finished_row(rows):
    whole = Path("5_ER.tif").read_bytes()
    os.truncate("5_ER.tif", 300)
    for options in {}, {"readout": "mean"}:  # The second is another job, and must leave the first one's rows.
        with pytest.raises(InputError):
            run("out.parquet", bare(**FIXED), **options)
    Path("5_ER.tif").write_bytes(whole)
    model, sizes = counting(**FIXED)
    run("out.parquet", model)
    run("plain.parquet", bare(**FIXED))
    assert sum(sizes) == 3 * 3
    assert_same("out.parquet")


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize("file", ["1_ER.tif", "objects.tif"])
def test_a_row_whose_file_has_changed_is_done_again(rows, file, finished):
    whole = Path("5_ER.tif").read_bytes()
    if not finished:
        os.truncate("5_ER.tif", 300)
    with nullcontext() if finished else pytest.raises(InputError):
        run("out.parquet", bare(**FIXED), resume=True)
    if not finished:
        Path("5_ER.tif").write_bytes(whole)
    tifffile.imwrite(file, tifffile.imread(file)[::-1])
    run("out.parquet", bare(**FIXED), resume=True)
    run("plain.parquet", bare(**FIXED))
    assert_same("out.parquet")


def test_a_row_whose_sidecar_has_appeared_is_done_again(rows):
    whole = Path("5_ER.tif").read_bytes()
    os.truncate("5_ER.tif", 300)
    with pytest.raises(InputError):
        run("out.parquet", bare(**FIXED))
    Path("5_ER.tif").write_bytes(whole)
    band = '<PAMRasterBand band="1"><Scale>0.5</Scale></PAMRasterBand>'
    Path("0_ER.tif.aux.xml").write_text(f"<PAMDataset>{band}</PAMDataset>")
    run("out.parquet", bare(**FIXED))
    run("plain.parquet", bare(**FIXED))
    assert_same("out.parquet")


def test_a_finished_table_is_done_again_when_a_sidecar_appears_changes_or_goes(rows):
    run("out.parquet", bare(**FIXED), resume=True)
    for scale in 0.5, 0.25, None:
        before, band = read("out.parquet")[1], f'<PAMRasterBand band="1"><Scale>{scale}</Scale></PAMRasterBand>'
        Path("0_ER.tif.aux.xml").write_text(f"<PAMDataset>{band}</PAMDataset>")
        if scale is None:
            os.remove("0_ER.tif.aux.xml")
        run("out.parquet", bare(**FIXED), resume=True)
        run("plain.parquet", bare(**FIXED))
        assert_same("out.parquet")
        assert np.abs(read("out.parquet")[1] - before).max() > 1e-3


def test_a_finished_table_is_done_again_when_a_header_beside_its_pixels_changes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.random.default_rng(0).integers(100, 900, (2, 16, 16), np.uint16).tofile("a.img")
    write_table("fields.csv", [{"path": "a.img"}])
    header = "ENVI\nsamples = 16\nlines = 16\nbands = 2\ndata type = 12\ninterleave = bsq\nband names = {%s}\n"
    found = []
    for names in "DNA, ER", "ER,  DNA":
        Path("a.hdr").write_text(header % names)
        run("out.parquet", bare(**FIXED), resume=True)
        found.append(read("out.parquet")[1])
    assert np.abs(found[0] - found[1]).max() > 1e-3
    model, sizes = counting(**FIXED)
    assert run("out.parquet", model, resume=True) == 1 and not sizes


@pytest.mark.parametrize("out", ["out.parquet", "out.csv", "out.h5ad"])
@pytest.mark.parametrize("share", [0.7, 0.95])
def test_a_full_disk_keeps_the_earlier_table(rows, out, share):
    run(out, bare(**FIXED))
    earlier = Path(out).read_bytes()
    with files_up_to(share * len(earlier)), pytest.raises(OSError, match="cannot be written"):
        run(out, bare(**FIXED))
    assert Path(out).read_bytes() == earlier and run(out, bare(**FIXED)) == 3 * FIELDS
    assert_tidy()


def test_bad_rows_are_listed_and_passed_over(rows):
    write_table("fields.csv", [rows[i] for i in (1, 3, 4, 5)])
    run("plain.parquet", bare(**FIXED))
    rows[6]["objects"] = "=gone.tif"
    write_table("fields.csv", rows)
    os.remove("0_DNA.tif")
    os.truncate("2_ER.tif", 300)
    assert run("out.parquet", bare(**FIXED), skip_bad=True) == 3 * 4
    assert_same("out.parquet")
    listed = read_table("out.parquet.skipped.csv")
    assert [row["row"] for row in listed] == ["1", "3", "7"] and "truncated" in listed[1]["reason"]
    assert listed[2]["objects"] == "'=gone.tif"
    assert run("bare.parquet", skip_bad=True) == 3 * 4  # Measuring the statistics passes over them too.


def test_a_job_with_no_good_row_is_an_error(rows):
    os.truncate("objects.tif", 100)
    with pytest.raises(InputError, match=r"objects\.tif"):
        run("out.parquet", bare(**FIXED), skip_bad=True)
    assert not Path("out.parquet").exists()


def test_a_folder_of_the_users_is_left_alone(rows):
    Path("out.parquet.unfinished").mkdir()
    Path("out.parquet.unfinished/notes.txt").write_text("mine")
    with pytest.raises(InputError, match="did not make"):
        run("out.parquet")
    assert Path("out.parquet.unfinished/notes.txt").read_text() == "mine"


def test_resuming_neither_replaces_another_shard_nor_forgets_skipped_rows(rows):
    run("out.parquet", shard="0/2", resume=True)
    with pytest.raises(InputError, match="finished table of another shard"):
        run("out.parquet", shard="1/2", resume=True)
    os.rename("1_ER.tif", "away")
    assert run("all.parquet", bare(**FIXED), skip_bad=True, resume=True) == 3 * FIELDS - 3
    os.rename("away", "1_ER.tif")
    assert run("all.parquet", bare(**FIXED), skip_bad=True, resume=True) == 3 * FIELDS
    assert not Path("all.parquet.skipped.csv").exists()


def test_consecutive_rows_of_one_image_decode_it_once(tmp_path, monkeypatch):
    decoded, decode = [], reader.read_image
    monkeypatch.setattr(reader, "read_image", lambda source, options: decoded.append(source) or decode(source, options))
    np.save(tmp_path / "a.npy", np.ones((8, 8), np.float32))
    table = write_table(tmp_path / "m.csv", [{"FileName_DNA": "a.npy", "dose": dose} for dose in range(5)])
    rows = reader.Reader(Manifest(table), ["DNA"])
    assert len(list(rows.items(rows.manifest, Framing(8)))) == 5 and len(decoded) == 1
