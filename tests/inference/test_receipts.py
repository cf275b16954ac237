"""A command replaces a file only while it is as that command left it, in this release or an earlier one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from chvit.errors import InputError
from chvit.files import stamp
from chvit.inference import embed
from chvit.runs.receipt import Receipt
from tests.inference.screens import bare, make_screen


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(out, **options):
    return embed(bare(), "fields.csv", out, accelerator="cpu", **options)


def test_a_copied_output_is_replaced_and_an_edited_one_is_not(tmp_path):
    make_screen(tmp_path, 2)
    run("first/e.csv")
    shutil.copytree("first", "second")
    assert run("second/e.csv") == 6
    edited = Path("first/e.csv").read_text().rsplit("\n", 2)[0]
    Path("first/e.csv").write_text(edited)
    with pytest.raises(InputError, match="changed since"):
        run("first/e.csv")
    assert Path("first/e.csv").read_text() == edited


def test_a_write_that_stops_after_its_receipt_leaves_the_old_file_known(monkeypatch):
    receipt = Receipt(Path("s.json"), "test")
    receipt.write_json(1)
    monkeypatch.setattr("os.replace", lambda old, new: 1 / 0 if new == receipt.output else Path(old).rename(new))
    with pytest.raises(ZeroDivisionError):
        receipt.write_json(2)
    assert len(json.loads(Path(".s.json.done").read_text())) == 2 and receipt.note_on(receipt.output) is not None


@pytest.mark.parametrize("content", ["", '["key", [0, 1], "rows", "stamp", 6]'])
def test_a_table_whose_receipt_cannot_be_read_is_kept(tmp_path, content):
    make_screen(tmp_path, 2)
    run("e.csv", resume=True)
    before = stamp("e.csv")
    Path(".e.csv.done").write_text(content)
    with pytest.raises(InputError, match="was not written by"):
        run("e.csv", resume=True)
    assert stamp("e.csv") == before


@pytest.mark.parametrize(
    ("command", "content"),
    [("eval", {"split": "val"}), ("probe", {"test": {"images": 3}}), ("measure", {"chvit_statistics": 1})],
)
def test_scores_and_statistics_of_format_2_need_no_receipt(command, content):
    receipt = Receipt(Path("out.json"), command)
    receipt.output.write_text(json.dumps(content, indent=2))
    receipt.check(receipt.output)
    receipt.output.write_text(json.dumps({"mine": content}, indent=2))
    with pytest.raises(InputError, match="was not written by"):
        receipt.check(receipt.output)


def test_an_explanation_of_format_2_needs_no_receipt():
    receipt, picture = Receipt(Path("arrays.npz"), "explain"), Path("filters.png")
    picture.write_text("drawn")
    np.savez_compressed(receipt.output, channels=["DNA"])
    receipt.check(receipt.output, picture)
    np.savez_compressed(receipt.output, mine=[1])
    with pytest.raises(InputError, match="was not written by"):
        receipt.check(picture)
