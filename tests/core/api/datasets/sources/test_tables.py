"""CSV, JSON and Parquet files, as programs write them and as people save them."""

import bz2
import csv
import datetime
import decimal
import gzip
import io
import json
import random
import tracemalloc

import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

from arrayfs.core.api.datasets.sources import text
from arrayfs.core.api.datasets.sources.detect import open_source
from arrayfs.core.api.datasets.sources.source import Options, ReadState
from arrayfs.core.base.errors import ArrayfsError, Damaged
from arrayfs.core.stores.sources import Access
from tests.core.api.datasets.sources.support import Read, read_file

CLEAN = 'id,name,note\n007,Zoë,"a, b"\n12,Renée,"two\nlines"\n3,Bob,\n'
ROWS = [
    {"id": "007", "name": "Zoë", "note": "a, b"},
    {"id": "12", "name": "Renée", "note": "two\nlines"},
    {"id": "3", "name": "Bob", "note": ""},
]
SEMICOLONS = 'id;name;note\n007;Zoë;a, b\n12;Renée;"two\nlines"\n3;Bob;\n'
SAVED = {
    "clean": CLEAN,
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "semicolons": SEMICOLONS,
    "sep": "sep=;\r\n" + SEMICOLONS.replace("\n", "\r\n"),
    "tabs in utf-16": SEMICOLONS.replace(";", "\t").encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "windows-1252": CLEAN.encode("cp1252"),
    "blank rows": "\n,,\n" + CLEAN.replace("12,", "\n , ,\n12,") + ",,\n\n",
    "title": "Staff list\n" + CLEAN,
    "padded title": "Staff list,,\n,,\n" + CLEAN,
    "title with a comma": "Staff, March\n\n" + CLEAN,
    "title over semicolons": "Staff, March\n" + SEMICOLONS,
    "padded header": CLEAN.replace("id,name,note", " id , name\xa0,note "),
    "spaces after commas": 'id, name, note\n007, Zoë, "a, b"\n12, Renée, "two\nlines"\n3, Bob, \n',
    "empty columns": 'id,name,note,,\n007,Zoë,"a, b",,\n12,Renée,"two\nlines",,\n3,Bob,,,\n',
    "joined files": CLEAN.replace("3,", "\ufeffid,name,note\n3,"),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_saved_csv_reads_like_a_clean_one(tmp_path, form):
    read = read_file(tmp_path, "t.CSV", SAVED[form])
    assert read.rows == ROWS
    assert read.keys == [None] * 3
    assert bool(read.warnings) == any(word in form for word in ("title", "1252", "joined"))


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("t.csv", "a,b,a\n1,2,3\n", "line 1: 2 columns are called 'a'"),
        ("t.csv", "a,b\n1,2\n\n3,4,5\n", "line 4: '5' is in column 3"),
        ("t.csv", 'a,b\n"1\n1",2\n3\n', "line 4: 1 of the 2 cells"),
        ("t.csv", "a,,c\n1,2,3\n", "line 2: '2' is in column 2"),
        ("t.csv", "a\n1,2\n3,4\n", "line 2: '2' is in column 2"),
        ("t.csv", 'a,b\n1,"2\n3,4\n', "line 2: a quoted cell never ends"),
        ("t.csv", 'a,b\n1,"2" x\n', "line 2: a quoted cell has text after"),
        ("t.csv", "a,b;c\n1,2;3\n", "line 1: either ',' or ';'"),
        ("t.csv", "a,b\n1,x\n2,Привет\n".encode("cp1251"), "line 3: not UTF-8.*--encoding"),
        ("t.csv", "a,b\n1,café\n".encode("mac-roman"), "line 2: not UTF-8.*--encoding"),
        (
            "t.csv",
            "a,b\n1,é\n".encode() + b"2,\xe9\n",
            "line 2: this is UTF-8, but other lines are not",
        ),
        ("t.csv", b"a,b\n2,\xe9\n" + "1,é\n".encode(), "line 3: this is UTF-8"),
        ("t.csv", b"\xef\xbb\xbfa,b\n1,Ren\xe9e\n", "line 2: the byte 0xe9 is not valid UTF-8"),
        ("t.csv", "", "empty"),
        ("t.dat", "", "empty"),
        ("t.json", " ", "empty"),
        ("t.xlsx", b"PK\x03\x04" + bytes(40), "save it as CSV"),
        ("t.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)[:-9], "cannot be read to its end"),
        ("t.jsonl", '{"a": 1}\n{"a": 1, "a": 2}\n', "line 2: an object has 'a' more than once"),
        ("t.jsonl", '{"a": 1}\n\n{"a": 1e999}\n', "line 3: 1e999 is too large"),
        ("t.jsonl", '{"a": 1}\n{"a": 007}\n', "line 2: not valid JSON"),
        ("t.jsonl", '{"a": 1}\n{"a": 2\n{"a": 3}\n', "starts on line 2"),
        ("t.jsonl", '{"a": 1}\n3\n', "line 2: a row must be an object"),
        ("t.json", '[{"a": 1},\n{"a": 2}', "line 2: .*the end of the file"),
        ("t.json", '{"x": [{"a": 1}], "y": [{"a": 2}]}', "'x', 'y' all hold rows.*--select"),
        ("t.json", '{"a": {"0": 1}, "b": {"0": 2}}', "orient='records'"),
        pytest.param("t.json", "[" * 100_000, "nested too deeply", id="deep"),
        ("t.parquet", b"PAR1 and no more", "not readable as Parquet"),
    ],
)
def test_what_is_ambiguous_or_would_be_lost_is_refused(tmp_path, name, data, cause):
    with pytest.raises(ArrayfsError, match=f"{name}.*{cause}"):
        read_file(tmp_path, name, data)


def test_options_settle_what_is_ambiguous(tmp_path):
    data = "x,y,z\na,b;c\nда,2;3\n".encode("cp1251")
    read = read_file(tmp_path, "t.csv", data, encoding="cp1251", delimiter=";", header_line=2)
    assert read.rows == [{"a,b": "да,2", "c": "3"}]
    with pytest.raises(ArrayfsError, match="--link does not apply to a csv file"):
        read_file(tmp_path, "t.csv", CLEAN, link=True)


def test_whatever_the_csv_module_writes_comes_back(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_CHUNK", 7)
    rng = random.Random(0)
    for _ in range(300):
        names = [f"c{at}" for at in range(rng.randint(2, 4))]
        rows = [
            {name: "".join(rng.choices('ab1é ,;\t|"\n#', k=rng.randint(0, 5))) for name in names}
            for _ in range(rng.randint(1, 5))
        ]
        delimiter, ending = rng.choice(",;\t|"), rng.choice(["\n", "\r\n"])
        writer = csv.DictWriter(
            out := io.StringIO(), names, delimiter=delimiter, lineterminator=ending
        )
        writer.writeheader()
        writer.writerows(rows)
        expected = [row for row in rows if "".join(row.values()).strip()]
        assert read_file(tmp_path, "t.csv", out.getvalue()).rows == expected, out.getvalue()


def test_french_in_windows_1252_is_not_taken_for_utf8(tmp_path):
    words = "«\xa0été\xa0» coûte 3\xa0€, l’œuf"
    assert read_file(tmp_path, "t.csv", f"a;b\n{words};\n".encode("cp1252")).rows[0]["a"] == words


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le", "utf-32-be"])
def test_the_first_accent_may_come_late(tmp_path, encoding):
    data = "a,b\n" + f"1,{'plain ' * 200}\n" * 2000 + "2,Renée\n\x1a"
    assert read_file(tmp_path, "t.csv", data.encode(encoding)).rows[-1]["b"] == "Renée"


@pytest.mark.parametrize("padding", [0, 1000])
@pytest.mark.parametrize(
    ("words", "encoding"),
    [
        ("Dziękuję, proszę usiąść", "cp1250"),
        ("Děkuji, přeji hezký večer", "iso8859-2"),
        ("Teşekkürler, hoş geldiniz arkadaşlar", "cp1254"),
        ("Добрый день", "koi8-r"),
        ("Καλημέρα σας", "cp1253"),
        ("こんにちは", "cp932"),
        ("你好，世界", "gbk"),
    ],
)
def test_other_legacy_encodings_have_to_be_named(tmp_path, words, encoding, padding):
    data = ("a;b\n" + "1;some plain words\n" * padding + f"2;{words}\n").encode(encoding)
    with pytest.raises(Damaged, match=f"line {padding + 2}: .*--encoding"):
        read_file(tmp_path, "t.csv", data)
    assert read_file(tmp_path, "t.csv", data, encoding=encoding).rows[-1]["b"] == words


def test_a_byte_order_mark_overrides_the_option(tmp_path):
    for encoding in ("utf-8-sig", "utf-16"):
        assert read_file(tmp_path, "t.csv", CLEAN.encode(encoding), encoding="cp1251").rows == ROWS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_is_enough_for_text_without_ascii(encoding):
    assert text.plain_text("\ufeffשלום".encode(encoding), "a.txt", None, pytest.fail) == "שלום"


def test_an_unnamed_first_column_is_the_index(tmp_path):
    assert read_file(tmp_path, "t.csv", ",a\n0,x\n").rows == [{"index": "0", "a": "x"}]


def test_types(tmp_path):
    types = {"n": "int", "x": "float", "ok": "bool", "box": "json"}
    data = "n;x;ok;box\n007;1,5;TRUE;[1, 2]\n123456789012345678901234567890;1.234,5;no;\n;NA;;{}\n"
    assert read_file(tmp_path, "t.csv", data, types=types).rows == [
        {"n": 7, "x": 1.5, "ok": True, "box": [1, 2]},
        {"n": 123456789012345678901234567890, "x": 1234.5, "ok": False, "box": None},
        {"n": None, "x": None, "ok": None, "box": {}},
    ]
    floats = {"types": {"x": "float"}}
    for mark, value in [(",", 1.234), (".", 1234)]:
        [row] = read_file(tmp_path, "t.csv", "x;y\n1,234;\n", decimal=mark, **floats).rows
        assert row["x"] == value
    for cells, cause in [("1,234", "--decimal"), ("1.234;\n1,5", "--decimal"), ("1_0", "no float")]:
        with pytest.raises(ArrayfsError, match=f"line [23]: .*{cause}"):
            read_file(tmp_path, "t.csv", f"x;y\n{cells};\n", **floats)
    with pytest.raises(ArrayfsError, match="--type names 'x', but the columns read are 'id'"):
        read_file(tmp_path, "t.csv", CLEAN, **floats)


def test_keys(tmp_path):
    assert read_file(tmp_path, "t.csv", CLEAN, key="id").keys == ["007", "12", "3"]
    assert read_file(tmp_path, "t.csv", CLEAN, key="id", types={"id": "int"}).keys == [7, 12, 3]
    for data, key, cause in [
        (CLEAN, "note", "line 5: the key, 'note', is empty"),
        (CLEAN, "ID", "no column 'ID'"),
    ]:
        with pytest.raises(ArrayfsError, match=cause):
            read_file(tmp_path, "t.csv", data, key=key)


OBJECTS = [{"id": "007", "n": 2**70, "x": [1.5, {"é": None}], "s": 'a"\\\n' * 20}, {"b": True}]
LINES = "".join(json.dumps(row) + "\n" for row in OBJECTS)


@pytest.mark.parametrize("chunk", [4, 5, 1 << 18])
@pytest.mark.parametrize(
    ("name", "data", "select"),
    [
        ("t.jsonl", LINES, None),
        ("t.jsonl", ("\n" + LINES.replace("\n", "\r\n\r\n")).encode("utf-16"), None),
        ("t.json", LINES, None),
        ("t", LINES, None),
        ("t.json", "\ufeff" + json.dumps(OBJECTS, indent=2), None),
        ("t.json", json.dumps({"version": 1234567, "data": OBJECTS, "tags": ["a"]}), None),
        ("t.json", json.dumps({"z": [{}], "a": {"b": OBJECTS, "c": [{}]}}), "a.b"),
    ],
    ids=range(7),
)
def test_json(tmp_path, monkeypatch, chunk, name, data, select):
    monkeypatch.setattr(text, "_CHUNK", chunk)
    assert read_file(tmp_path, name, data, select=select).rows == OBJECTS


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl", "t.json"])
def test_a_file_is_never_held_whole(tmp_path, name):
    row, count = {"a": "x" * 4000, "b": "y"}, 4000
    forms = {
        "t.csv": lambda: "a,b\n" + f"{row['a']},y\n" * count,
        "t.jsonl": lambda: (json.dumps(row) + "\n") * count,
        "t.json": lambda: json.dumps({"rows": [row] * count}),
    }
    (tmp_path / name).write_text(forms[name]())
    tracemalloc.start()
    try:
        source = open_source(str(tmp_path / name), ReadState(Options(), Access(), print))
        assert sum(found == row for _, found in source.rows) == count
        assert tracemalloc.get_traced_memory()[1] < (tmp_path / name).stat().st_size / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("write", [pyarrow.parquet.write_table, pyarrow.feather.write_feather])
def test_arrow_types(tmp_path, write):
    when = pa.array([1_700_000_000_000_000_001, None], pa.timestamp("ns", "Europe/Paris"))
    columns = {
        "big": (pa.array([2**64 - 1, None], pa.uint64()), 2**64 - 1),
        "label": (pa.array(["007", None]).dictionary_encode(), "007"),
        "blob": (pa.array([b"\0", None]), b"\0"),
        "when": (when, "2023-11-14T22:13:20.000000001Z"),
        "day": (pa.array([datetime.date(2024, 2, 1), None]), "2024-02-01"),
        "took": (pa.array([datetime.timedelta(seconds=1.5), None]), 1.5),
        "price": (pa.array([decimal.Decimal("1.10"), None]), "1.10"),
        "pair": (pa.array([[1, 2], None], pa.list_(pa.int8(), 2)), [1, 2]),
        "map": (pa.array([[("a", 1)], None], pa.map_(pa.string(), pa.int8())), {"a": 1}),
        "nested": (
            pa.array([[{"at": datetime.time(1, 2)}, None], None]),
            [{"at": "01:02:00"}, None],
        ),
    }
    table = pa.table({name: column for name, (column, _) in columns.items()})
    write(pa.concat_tables([table, table]).combine_chunks(), tmp_path / "t")
    expected = [{name: value for name, (_, value) in columns.items()}, dict.fromkeys(columns)]
    assert Read(tmp_path / "t").rows == expected * 2


def test_quotes_that_are_only_text(tmp_path):
    data = 'id\ttext\n1\t"open\n2\tok\n3\t5 ft 3"\n'
    with pytest.raises(Damaged, match=r"line 2: a quote joins 3 lines.*--no-quotes"):
        read_file(tmp_path, "a.tsv", data)
    rows = read_file(tmp_path, "a.tsv", data, quotes=False).rows
    assert [row["text"] for row in rows] == ['"open', "ok", '5 ft 3"']
    assert len(read_file(tmp_path, "a.tsv", data, quotes=True).rows) == 1
    assert read_file(tmp_path, "a.tsv", 'id\ttext\n1\t"a\nb"\n').rows[0]["text"] == "a\nb"


@pytest.mark.parametrize("mark", ",;")
def test_a_column_of_sentences_is_not_taken_for_a_table_under_a_title(tmp_path, mark):
    lines = ["Hello", f"Yes{mark} please", f"No{mark} thanks"]
    data = "\n".join(["text", *lines])
    with pytest.raises(Damaged, match=r"line 3: .*--header-line 3.*--delimiter tab"):
        read_file(tmp_path, "a.csv", data)
    assert read_file(tmp_path, "a.csv", data, delimiter="\t").rows == [{"text": t} for t in lines]
    assert len(read_file(tmp_path, "a.csv", data, header_line=3).rows) == 1


def test_a_title_as_wide_as_its_table_is_pointed_out(tmp_path):
    assert "line 1: taken for the header" in read_file(tmp_path, "a.csv", "Pets\n\nname\nRex").said
    assert not read_file(tmp_path, "a.csv", "name\n\nRex\n\nTom\n").said


@pytest.mark.parametrize("word", ["José", "Müller", "naïve", "µg/m³", "20°C", "it’s", "“q”"])
def test_one_word_is_enough_for_windows_1252(tmp_path, word):
    read = read_file(tmp_path, "t.csv", f"a,b\n1,{word}\n".encode("cp1252"))
    assert read.rows == [{"a": "1", "b": word}]


@pytest.mark.parametrize(
    "data",
    [
        "5.1,3.5,setosa\n4.9,3,virginica\n",
        "0,0,1\n0,0,1\n2,3,4\n",
        "Ann,34\nBob,51\n",
        "Ann,,2019\nBob,x,2020\n",
        "nan,1e-3\n1,2\n3,4\n",
        "cats/a.jpg,cat\ndogs/b.JPG,dog\n",
        "ham,Hello\nspam,Win\nham,Bye\n",
        "img_001,cat\nimg_002,dog\n",
        "2024-02-01T10:00:00Z,up\n2024-02-02T11:30:00Z,down\n",
        "ann@example.org,Ann\nbob@example.com,Bob\n",
        "The film was far too long.\nI would watch it again tomorrow!\n",
        "7\n",
        ",0,1\n5,1,0\n3,0,0\n",
    ],
)
def test_a_first_row_of_data_is_not_taken_for_the_header(tmp_path, data):
    with pytest.raises(Damaged, match=r"line 1: .* looks like data.*--no-header"):
        read_file(tmp_path, "t.csv", data)
    expected = [
        {f"column_{at}": cell for at, cell in enumerate(row, 1)}
        for row in csv.reader(io.StringIO(data))
    ]
    assert read_file(tmp_path, "t.csv", data, header=False).rows == expected


def test_the_numbered_columns_of_pandas_are_a_header(tmp_path):
    data = pd.DataFrame([[1.5, 2.5], [3.5, 4.5]]).to_csv()
    assert read_file(tmp_path, "t.csv", data).rows == [
        {"index": "0", "0": "1.5", "1": "2.5"},
        {"index": "1", "0": "3.5", "1": "4.5"},
    ]


@pytest.mark.parametrize(
    "data",
    [
        "country,2019,2020\nPeru,1.5,17\nChad,2,3\n",
        "id,1,2\n7,0.5,0.1\n8,0.2,0.3\n",
        "x1,sepal.width\n1,2\n3,4\n",
        "file.name,label\na.jpg,cat\nb.jpg,dog\n",
    ],
)
def test_headers_that_are_a_little_like_data(tmp_path, data):
    assert read_file(tmp_path, "t.csv", data).rows == list(csv.DictReader(io.StringIO(data)))


def test_a_header_of_numbers_can_be_confirmed(tmp_path):
    for option in {"header": True}, {"header_line": 1}:
        assert read_file(tmp_path, "t.csv", "0,1\n5,6\n", **option).rows == [{"0": "5", "1": "6"}]


@pytest.mark.parametrize("title", ["Pets", "Pets,,"])
def test_a_title_over_a_table_without_a_header_is_no_row(tmp_path, title):
    data = f"{title}\n1,Rex,dog\n2,Tom,cat\n"
    with pytest.raises(Damaged, match="line 1: 'Pets' may be a title"):
        read_file(tmp_path, "t.csv", data, header=False)
    assert len(read_file(tmp_path, "t.csv", data, header=False, header_line=2).rows) == 2
