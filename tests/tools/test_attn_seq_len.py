"""`bench/attn_seq_len.py` as a tool for a user's own shapes."""

import csv
import json
import sys

import attn_seq_len
import pytest
from lib import attention_peers, harness

pytestmark = pytest.mark.skipif(harness.ON_GPU, reason="the peers differ on a GPU")


@pytest.fixture
def study(tmp_path, monkeypatch):
    def run(*words):
        monkeypatch.setattr(sys, "argv", ["attn_seq_len.py", "--seconds", "0", "--out", str(tmp_path), *words])
        attn_seq_len.main()
        with (tmp_path / "attn_seq_len.csv").open() as file:
            return list(csv.DictReader(file)), json.loads((tmp_path / "attn_seq_len.json").read_text())

    return run


def test_the_users_shapes_and_peers(study, tmp_path):
    shapes = "--lengths", "33,5", "--heads", "2", "--head-size", "8", "--tokens", "70"
    rows, saved = study(*shapes, "--peers", "SDPA,materialised,flex")
    assert [(row["length"], row["tokens"], row["pass"], row["peer"]) for row in rows] == [
        (length, tokens, kind, peer)
        for length, tokens in [("5", "70"), ("33", "66")]
        for kind in ("forward", "both")
        for peer in ("chvit", "sdpa", "materialised")
    ]
    for row in rows:
        seconds, pairs = float(row["ms"]) / 1e3, int(row["tokens"]) * int(row["length"])
        assert float(row["tokens/s"]) == pytest.approx(int(row["tokens"]) / seconds)
        assert float(row["TFLOP/s"]) * 1e12 * seconds == pytest.approx((224 if row["pass"] == "both" else 64) * pairs)
        assert float(row["peak MB"]) > 0 and row["device"] == saved["device"] and int(row["rounds"]) == 5
    assert "no backward pass" in saved["skipped"]["flex"] and (tmp_path / "attn_seq_len.png").stat().st_size


def test_ragged_batches_and_the_axial_pattern(study):
    peers = "sdpa,sdpa-packed,sdpa-padded,chvit-axial,sdpa-axial"
    rows, saved = study("--lengths", "13", "--channels", "3", "--hcs", "--tokens", "54", "--peers", peers)
    assert {(row["sequences"], row["tokens"]) for row in rows} == {("6", "54")} and len(rows) == 12
    assert not saved["skipped"]


def test_a_peer_with_a_wrong_result_is_not_timed(study, monkeypatch):
    monkeypatch.setitem(attention_peers.PEERS, "sdpa", lambda _: attention_peers.Peer(lambda qkv: [qkv[:, 2]]))
    rows, saved = study("--toy", "--peers", "sdpa")
    assert {row["peer"] for row in rows} == {"chvit"} and "wrong result" in saved["skipped"]["sdpa"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--lengths 197,0", "'0' is not a whole number"),
        ("--peers sdpa,xformers", "no peer 'xformers'; choose from"),
        ("--hcs", "need --channels"),
        ("--channels 8 --lengths 100", "100 is not 1 + 8 * N"),
    ],
)
def test_bad_input(study, capsys, words, message):
    with pytest.raises(SystemExit):
        study(*words.split())
    assert message in capsys.readouterr().err
