import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chvit.data.config import ReadConfig
from chvit.data.splits import TRAIN, VAL, group_split, stratified_split
from chvit.data.tables.manifest import Manifest
from chvit.errors import InputError
from tests.data.plates import REAL, needs_real_files, write_table

CLEAN = "path,label,x,y\nimg/a b.tif,007,1.5,2\nimg/é.tif,NA,3,4\nimg/c.tif,1E5,5,6\n"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "img").mkdir()
    for name in ("a b.tif", "é.tif", "c.tif"):
        (tmp_path / "img" / name).touch()
    return tmp_path


def read(folder, content, **options):
    (folder / "m.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    manifest = Manifest(folder / "m.csv", ReadConfig(**options))
    label = manifest.column("label", "--label")
    return [(row.files[0].source.path, manifest.text(row, label), row.centre) for row in manifest]


SAVED_AS = {
    "clean": lambda t, _: t,
    "semicolons": lambda t, _: t.replace(",", ";"),
    "decimal commas": lambda t, _: t.replace(",", ";").replace("1.5", "1,500"),
    "sep line": lambda t, _: "sep=;\n" + t.replace(",", ";"),
    "tabs": lambda t, _: t.replace(",", "\t"),
    "BOM": lambda t, _: t.encode("utf-8-sig"),
    "UTF-16": lambda t, _: t.replace(",", "\t").encode("utf-16"),
    "UTF-16 with no mark": lambda t, _: t.encode("utf-16-be"),
    "UTF-16 with no mark, under a title": lambda t, _: ("日本\n" + t).encode("utf-16-le"),
    "Windows-1252": lambda t, _: t.encode("cp1252"),
    "CRLF": lambda t, _: t.replace("\n", "\r\n"),
    "CR": lambda t, _: t.replace("\n", "\r"),
    "blank rows": lambda t, _: "\n" + t.replace("\n", "\n\n,,,\n  \n"),
    "title": lambda t, _: 'Plate 3; "final, by path,,,\n\n' + t,
    "repeated header": lambda t, _: t + t.splitlines()[0],
    "letter case": lambda t, _: t.replace("path,label,x,y", "PATH,Label,X,Y").replace("img/c.tif", "IMG/C.TIF"),
    "spaces": lambda t, _: t.replace(",", " ,\u00a0").replace("\n", " \n "),
    "quotes": lambda t, _: "".join('"' + line.replace(",", '", "') + '"\n' for line in t.splitlines()),
    "empty columns": lambda t, _: "".join(f",{line},,\n" for line in t.splitlines()),
    "Windows paths": lambda t, _: t.replace("img/", ".\\img\\"),
    "file URLs": lambda t, f: t.replace("img/", f.as_uri() + "/img/").replace("a b", "a%20b"),
    "CellProfiler's file URLs": lambda t, f: t.replace("img/", f"file:{f}/img/"),
    "decomposed accents": lambda t, _: t.replace("é", "e\u0301"),
}


@pytest.mark.parametrize("how", SAVED_AS)
def test_tables_as_people_save_them(folder, how):
    assert read(folder, SAVED_AS[how](CLEAN, folder)) == [
        (str(folder / "img/a b.tif"), "007", (1.5, 2)),
        (str(folder / "img/é.tif"), "NA", (3, 4)),
        (str(folder / "img/c.tif"), "1E5", (5, 6)),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("c.tif", "gone.tif"), r"row 3 \(line 4\): img/gone.tif is missing"),
        (CLEAN.replace("NA", ""), r"`label` is empty for .*é.tif"),
        (CLEAN.replace("img/c.tif", ""), r"row 3 .*`path` is empty"),
        (CLEAN.replace("NA", "N,A"), "line 3: it has 5 cells and the header has 4"),
        (CLEAN.replace("007", '"007'), "line 2: a quote opens here"),
        (CLEAN.replace("1.5", '"1,500"'), "could be 1500 or 1.500"),
        ("path;label;x;y\nimg/c.tif;a;1.500;2,5\n", "could be 1500 or 1.500"),
        (CLEAN.replace("1.5", "nan"), "`x` is 'nan'"),
        (CLEAN.replace(",y", ",why"), "only one of the columns"),
        (CLEAN.replace("label", "lable"), "no column `label` .is it `lable`"),
        (CLEAN.replace(",x,y", ",Label,z"), "2 columns named `label`"),
        (CLEAN.replace("path", "file"), "names no images.*Its columns are file, label"),
        (CLEAN.replace("img/c", "https://example.org/c"), "nothing is fetched.*--image-root"),
        ("path,label,split\nimg/c.tif,a,holdout\n", "`split` is 'holdout'"),
        ("label,FileName_A,FileName_B\na,img/c.tif\n", "it has 2 cells and the header has 3"),
        ("path,label\n", "lists no images"),
        ("", "is empty"),
        (b"PK\x03\x04...", "save its sheet as CSV"),
        (bytes(range(256)), "not a text table"),
        (b"PAR1 cut short", "not a whole Parquet file"),
    ],
)
def test_bad_tables_name_the_cause(folder, content, message):
    with pytest.raises(InputError, match=message):
        read(folder, content)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le"])
@pytest.mark.parametrize("before", [0, 32_767, 32_768, 300_000])
def test_one_accent_anywhere_in_a_long_table(folder, encoding, before):
    start = "path,label\n" + "img/c.tif,a\n" * (before // 12 - 2) + "img/c.tif,"
    label = "a" * (before - len(start)) + "µM"
    assert read(folder, f"{start}{label}\n".encode(encoding))[-1][1] == label


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@given(labels=st.lists(st.text("aZ1éÅßñµ±°½€", min_size=1, max_size=6), min_size=1, max_size=5))
def test_labels_that_read_as_no_language_keep_their_characters(folder, encoding, labels):
    text = '"label","path"\n' + "".join(f"{label},img/c.tif\n" for label in labels)
    assert [label for _, label, _ in read(folder, text.encode(encoding))] == labels


@pytest.mark.parametrize("number", ["1203.5", "1,203.5", "1.203,5", "1\u00a0203,5", "1'203.5", "1.2035E+03"])
def test_numbers_and_labels_that_only_look_different(folder, number):
    rows = read(folder, f"path\tMetadata Label\tx\ty\nimg/c.tif\tlow\u00a0dose\0\t{number}\t9.125\n")
    assert rows[0][1:] == ("low dose", (1203.5, 9.125))


def test_a_column_per_channel(folder):
    row = {
        "Image_FileName_DNA": "c.tif",
        "image_pathname_dna": "img\\",
        "URL_ER": (folder / "img/a b.tif").as_uri(),
        "FileName_Mito": "",
        "Count_Nuclei": "3",
    }
    manifest = Manifest(write_table(folder / "m.csv", [row]))
    assert manifest.channels == ["DNA", "ER", "Mito"]
    found = [(file.channel, file.source.path) for file in next(iter(manifest)).files]
    assert found == [("DNA", str(folder / "img/c.tif")), ("ER", str(folder / "img/a b.tif"))]


def test_parquet_cells_are_text(folder):
    table = pa.table({"path": ["img/c.tif"] * 2, "label": [7.0, None], "channels": [["A", "B"], None]})
    pq.write_table(table, folder / "m.parquet")
    rows = list(Manifest(folder / "m.parquet"))
    assert [row.cells[1] for row in rows] == ["7", ""]
    assert [row.files[0].names for row in rows] == [("A", "B"), None]


def test_folders_of_classes(tmp_path):
    for name in ("train/cat/1.png", "train/cat/._1.png", "train/cat/Thumbs.db", "validation/dog/deep/2.TIF"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert [(row.cells[:2], row.split) for row in Manifest(tmp_path)] == [
        (["train/cat/1.png", "cat"], "train"),
        (["validation/dog/deep/2.TIF", "dog"], "val"),
    ]
    assert [row.cells for row in Manifest(tmp_path / "train")] == [["cat/1.png", "cat"]]
    assert [row.cells for row in Manifest(tmp_path / "train/cat")] == [["1.png"]]


def test_so2sat_files_are_manifests(tmp_path):
    for name in ("training", "validation"):
        with h5py.File(tmp_path / f"{name}.h5", "w") as file:
            file["sen2"], file["label"] = np.zeros((2, 4, 4, 10)), np.eye(17)[[16, 0]]
    assert [(row.files[0].source.index, row.cells[2], row.split) for row in Manifest(tmp_path)] == [
        (0, "17", "train"),
        (1, "1", "train"),
        (0, "17", "val"),
        (1, "1", "val"),
    ]


def test_image_root(tmp_path):
    for plate in ("p1", "p2"):
        (tmp_path / "root" / plate).mkdir(parents=True)
        (tmp_path / "root" / plate / "a.tif").touch()
    (tmp_path / "root/p1/b.tif").touch()

    def find(*cells):
        rows = read(tmp_path, "path,label\n" + "".join(f"{cell},k\n" for cell in cells), image_root=tmp_path / "root")
        return [path.removeprefix(f"{tmp_path}/root/") for path, _, _ in rows]

    assert find("D:\\scope\\P2\\a.tif", "https://example.org/x/b.tif?v=1") == ["p2/a.tif", "p1/b.tif"]
    with pytest.raises(InputError, match="fits 2 files"):
        find("https://example.org/x/a.tif")
    with pytest.raises(InputError, match="both lead to"):  # p2 lacks it, and must not be given p1's
        find("D:/scope/p1/b.tif", "D:/scope/p2/b.tif")


@needs_real_files
def test_cellprofilers_own_table():
    fly = REAL / "cellprofiler/ExampleFly"
    manifest = Manifest(fly / "ExampleFly.csv", ReadConfig(image_root=fly))
    assert manifest.channels == ["OrigBlue", "OrigGreen", "OrigRed"]
    assert [row.files[2].source.path for row in manifest][-1] == str(fly / "images/01_POS218_R.TIF")


@given(st.lists(st.integers(1, 30), min_size=1, max_size=5), st.integers(0, 99))
def test_a_stratified_split_holds_out_its_share_of_each_class(sizes, seed):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    splits = stratified_split(labels, 0.2, seed)
    for label, size in enumerate(sizes):
        held = (splits[labels == label] == VAL).sum()
        assert held == 0 if size == 1 else 0 < held < size and abs(held - 0.2 * size) < 1


@given(st.integers(2, 12), st.integers(0, 99))
def test_a_group_split_keeps_groups_whole_and_classes_on_both_sides(wells_per_class, seed):
    groups = np.repeat(np.arange(3 * wells_per_class), np.random.default_rng(seed).integers(1, 9, 3 * wells_per_class))
    splits = group_split(groups % 3, groups, 0.2, seed)
    assert not set(groups[splits == TRAIN]) & set(groups[splits == VAL])
    assert set(groups[splits == TRAIN] % 3) == set(groups[splits == VAL] % 3) == {0, 1, 2}


def test_groups_that_are_the_classes_cannot_be_split():
    assert VAL not in group_split(np.array([0, 0, 1, 1]), np.array([0, 0, 1, 1]), 0.2, 0)
