"""Manifests, as spreadsheets and people save them."""

import sys
from pathlib import Path

import pytest

import qvl
from qvl.batch.inputs import list_inputs
from qvl.batch.items import Input
from qvl.media.pages import page_ranges
from tests.support.checkpoints import picture
from tests.support.command import run_qvl
from tests.support.media import pdf_of
from tests.support.piles import rows_in

CLEAN = 'id,file,prompt\n007,é.png,"Total, net?"\nb,sub/b.png|é.png,\n'
FIRST = "in/é.png"
SECOND = "in/sub/b.png"
WANT = [Input("007", (FIRST,), "Total, net?"), Input("b", (SECOND, FIRST))]


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in/sub").mkdir(parents=True)
    picture(56, 56).save(FIRST), picture(84, 56).save(SECOND)

    def read(content, name="m.csv"):
        Path("in", name).write_bytes(content.encode() if isinstance(content, str) else content)
        return [each._replace(manifest=None) for each in list_inputs([f"in/{name}"], [])]

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r").rstrip(),
        CLEAN.replace("\n", "\r\n").encode("cp1252"),
        'sep=;\nID;File;Prompt\n007;é.png;Total, net?\nb;"sub\\b.png; é.png";\n',
        "Id\tFILE\tprompt\n007\té.png\tTotal, net?\nb\tsub/b.png|é.png\n".encode("utf-16"),
        "Files,,\nMarch; all\n\n,,\n" + CLEAN.replace("\nb", "\n,,\n \nid,file,prompt\nb") + ",,\n",
        ',Prompt , File 1, File 2, ID,\n,"Total, net?", é.png ,, 007,\n,,sub/b.png,é.png,b,\n',
    ],
    ids=range(8),
)
@pytest.mark.parametrize("name", ["m.csv", "M.TSV", "m.txt"])
def test_tables(read, content, name):
    assert read(content, name) == WANT


@pytest.mark.parametrize("content", ["é.png\nsub/b.png", '\ufeffScans\r\n"é.png",,\r\n\r\n./sub\\b.png;\r\n'])
@pytest.mark.parametrize("name", ["m.csv", "m.txt", "m.lst", "list"])
def test_a_list_of_paths_needs_no_header(read, content, name):
    assert read(content, name) == [Input(each, (each,)) for each in (FIRST, SECOND)]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux takes file names' encoding from the locale")
def test_accents_in_the_c_locale(read, qwen2):
    read(CLEAN)
    locale = {"LC_ALL": "C", "PYTHONUTF8": 0, "PYTHONCOERCECLOCALE": 0}
    assert run_qvl("batch", "in/m.csv", "-o", "r", *qwen2.flags, "-p", "?", "-n", 1, **locale).status == 0


def test_pages_as_programs_write_them(read):
    assert page_ranges(read("file,page\né.png,2.0\n")[0].pages) == [range(2, 3)]
    assert page_ranges(read('{"file": "é.png", "page": 10.0}', "m.jsonl")[0].pages) == [range(10, 11)]
    assert page_ranges(read("file,page\né.png,1.2E+01\n")[0].pages) == [range(12, 13)]
    assert page_ranges(read("file,pages\né.png,1; 3-4\n")[0].pages) == [range(1, 2), range(3, 5)]


def test_a_column_of_page_counts_is_not_taken_for_a_choice(read):
    for count in (1, 2, 3):
        Path(f"in/{count}.pdf").write_bytes(pdf_of([picture(56, 56)] * count))
    counts = "File,Pages\n1.pdf,1\né.png,1\n2.pdf,2.0\n3.pdf,3\n"
    with pytest.raises(qvl.QvlError, match="only the last would be read"):
        read(counts)
    assert [each.pages for each in read(counts.replace("Pages", "Page count"))] == [None] * 4
    assert read(counts.replace("Pages", "Page"))[-1].pages == "3"
    assert [each.pages for each in read("File,Pages\n2.pdf,1\n3.pdf,2\n")] == ["1", "2"]
    assert len(read("id,file,pages\na,3.pdf,2\nb,3.pdf,3\n")) == 2
    assert read('{"file": "3.pdf", "pages": [3]}', "m.jsonl")[0].pages == "3"


def test_json_lines(read):
    lines = '{"source": "mail", "ID": "007", "image": "é.png", "prompt": "Total, net?"}\r\n\r\n'
    lines += '{"id": "b", "files": ["sub/b.png", "é.png"], "prompt": null}'
    assert read(lines, "m.jsonl") == WANT


def test_without_ids_and_with_other_columns(read, caplog):
    assert read("file,pages,promt\né.png,2-3,Why?\n") == [Input(FIRST, (FIRST,), None, "2-3")]
    assert "not used: promt" in caplog.text


@pytest.mark.parametrize(
    ("content", "name", "fact"),
    [
        ("é.png,What\nsub/b.png,\n", "m.csv", "line 1 is more than paths"),
        ("é.png;What is it\n", "m.txt", "line 1 is more than paths"),
        ("gone.png\nlost.pdf\n", "m.txt", "none of its lines is the path of a file"),
        ("a,é.png\n", "m.csv", "no header with a column named file"),
        (CLEAN.replace('"', ""), "m.csv", "line 2 has more cells"),
        (CLEAN.replace('?"', "?"), "m.csv", "check its quotes"),
        (CLEAN + "007,é.png,\n", "m.csv", "line 2 and .*line 4 both have the id 007"),
        (CLEAN + "c,,\n", "m.csv", "line 4 names no file"),
        ("file,pages\né.png,3-Jan\n", "m.csv", "line 2: the pages"),
        ("id,file\n", "m.csv", "nothing to read"),
        ('{"file": {"a": 1}}', "m.jsonl", "line 1 has .* as its file"),
        (b"PK", "m.xlsx", "save it as CSV"),
    ],
    ids=range(12),
)
def test_what_cannot_be_read_says_why(read, content, name, fact):
    with pytest.raises(qvl.QvlError, match=fact):
        read(content, name)


def test_rows_have_their_own_prompts_and_files(read, command, qwen2, model):
    def run():
        done = command(
            "batch", "in/m.csv", "-o", "r", *qwen2.flags, "--precision", "exact", "-p", "Usual", "-n", 8, "--temp", 0
        )
        return done, {id: row.get("text", row.get("error")) for (id, _), row in rows_in(Path("r")).items()}

    def answer(*given):
        return model.generate(*given, max_tokens=8, temperature=0).text

    read(CLEAN + "c,gone.png,\n")
    rows = run()[1]
    assert (rows["007"], rows["b"]) == (answer("Total, net?", FIRST), answer("Usual", [SECOND, FIRST]))
    assert "gone.png: No such file" in rows["c"]
    read(CLEAN.replace("net", "gross"))
    done, rows = run()
    assert "changed inputs: 1" in done.err and rows["007"] == answer("Total, gross?", FIRST)
