"""Files as people save them."""

import gzip
import json
import zipfile
from io import BytesIO

import pytest

from tests.e2e.batch.jobs import answers, as_lines

ROWS = [
    {"custom_id": "1", "prompt": "naïve 😀 [text]"},
    {"custom_id": "2", "messages": [{"role": "user", "content": 'a "b"\u2028c\n'}]},
    {"custom_id": "30", "method": "POST", "url": "/v1/completions", "body": {"prompt": " d "}},
]
CLEAN = {".jsonl": as_lines(ROWS), ".txt": 'naïve 😀\nsay "b\\n"\u2028c\n{"d"}\n'}
FLAGS = ("--seed", 7, "--max-tokens", 8)

WAYS = {
    "byte order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16 from PowerShell": lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode(
        "utf-16le"
    ),
    "UTF-16 big-endian": lambda text: ("\ufeff" + text).encode("utf-16be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "UTF-32 big-endian": lambda text: ("\ufeff" + text).encode("utf-32be"),
    "stray spaces": lambda text: (" " + text.replace("\n", " \t\n  ")).encode(),
    "no last newline": lambda text: text[:-1].encode(),
    "blank lines at the end": lambda text: (text + "\n \n").encode(),
}
JSON_WAYS = {
    "blank lines": "\n" + as_lines(ROWS).replace("\n", "\n\n \n"),
    "array": json.dumps(ROWS),
    "indented array": json.dumps(ROWS, indent=2),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "numeric ids": as_lines({**row, "custom_id": int(row["custom_id"])} for row in ROWS),
}


@pytest.fixture
def results(make_job, tiny_server):
    def run(name, content, *flags):
        job = make_job(server=tiny_server, name=name)
        job.input.write_bytes(content)
        job.run(*FLAGS, *flags)
        assert len(job.rows()) == 3
        return answers(job.rows())

    return run


@pytest.mark.parametrize("extension", CLEAN)
@pytest.mark.parametrize("way", WAYS)
def test_a_way_of_saving_changes_nothing(results, way, extension):
    clean = results("clean" + extension, CLEAN[extension].encode())
    assert results("saved" + extension, WAYS[way](CLEAN[extension])) == clean
    # Nor does it stop a job from resuming.
    assert results("clean" + extension, WAYS[way](CLEAN[extension])) == clean


@pytest.mark.parametrize("extension", CLEAN)
@pytest.mark.parametrize("encoding", ["utf-16le", "gb18030"])
def test_a_named_encoding_changes_nothing(results, encoding, extension):
    clean = results("clean" + extension, CLEAN[extension].encode())
    saved = CLEAN[extension].encode(encoding)
    assert results("saved" + extension, saved, "--encoding", encoding) == clean
    assert results("clean" + extension, saved, "--encoding", encoding) == clean


def test_a_row_that_is_invalid_in_the_named_encoding_is_an_error_row(served_job):
    served_job.input.write_bytes(b"\x80 5\nx\x81\ncaf\xe9")  # Windows-1252 has no 0x81.
    served_job.run(*FLAGS, "--input-format", "text", "--encoding", "cp1252", status=3)
    errors = [row["error"] and row["error"]["message"] for row in served_job.rows()]
    assert errors == [
        None,
        "line 2: the row is not valid cp1252: mend it, or check the file's encoding",
        None,
    ]


def test_a_job_resumes_with_another_encoding_only_if_its_answered_rows_read_the_same(served_job):
    rows = [{"prompt": text, "echo": True, "max_tokens": 0} for text in ("plain", "café", "é")]
    served_job.write(rows[:1])
    served_job.run()
    served_job.input.write_bytes(as_lines(rows[:2]).encode("cp1252"))
    served_job.run("--encoding", "cp1252")
    assert [choices[0]["text"] for _, _, choices in answers(served_job.rows())] == ["plain", "café"]

    made = served_job.output.read_bytes()
    served_job.input.write_bytes(as_lines(rows).encode("cp1252"))
    for flags in ([], ["--encoding", "cp1251"]):
        assert "another --encoding" in served_job.run(*flags, status=1)
        assert served_job.output.read_bytes() == made


@pytest.mark.parametrize("way", JSON_WAYS)
def test_a_layout_of_the_json_changes_nothing(results, way):
    clean = results("clean.jsonl", CLEAN[".jsonl"].encode())
    assert results("saved.json", JSON_WAYS[way].encode()) == clean


@pytest.mark.parametrize("extension", CLEAN)
def test_an_upper_case_extension_changes_nothing(results, extension):
    content = CLEAN[extension].encode()
    assert results("IN" + extension.upper(), content) == results("in" + extension, content)


def test_a_text_file_is_a_prompt_a_line(results):
    rows = as_lines({"prompt": line} for line in CLEAN[".txt"][:-1].split("\n"))
    expected = results("in.jsonl", rows.encode())
    assert results("in.txt", CLEAN[".txt"].encode()) == expected
    assert results("in", CLEAN[".txt"].encode(), "--input-format", "text") == expected


def test_blank_lines_count_in_default_ids_and_not_in_seeds(results):
    clean, spaced = results("clean.txt", b"a\nb\nc\n"), results("spaced.txt", b"\na\nb\n\nc\n")
    assert [each[0] for each in spaced] == ["line-2", "line-3", "line-5"]
    assert [each[2] for each in spaced] == [each[2] for each in clean]


def zipped(text):
    with zipfile.ZipFile(archive := BytesIO(), "w") as file:
        file.writestr("rows", text)
    return archive.getvalue()


OTHERS = {
    "UTF-32": ("in.jsonl", CLEAN[".jsonl"].encode("utf-32le")),
    "--encoding UTF-16LE": ("in.jsonl", CLEAN[".jsonl"].encode("utf-16le")),
    "without a byte order mark": ("in.txt", CLEAN[".txt"].encode("utf-16be")),
    "mend it near line 4": ("in.json", json.dumps(ROWS, indent=2).replace("[text]", '"').encode()),
    "gzip": ("in.jsonl.gz", gzip.compress(CLEAN[".jsonl"].encode())),
    "Excel": ("in.xlsx", zipped("x")),
    "Parquet": ("in.parquet", b'PAR1\x15\x04\x15\x00\n{"a":1}'),
    "RTF": ("in.txt", rb"{\rtf1\ansi hello}"),
    "CSV": ("in.csv", b"custom_id,prompt\n1,hello\n"),
    "--input-format text": ("in.jsonl", b"hello\nthere\n"),
    "binary": ("in.txt", b"\x7fELF\x02\x01\x01\x00\x00"),
    "code fence": ("in.json", f"```json\n{json.dumps(ROWS)}\n```".encode()),
    "cut short": ("in.json", json.dumps(ROWS, indent=2)[:-20].encode()),
}


@pytest.mark.parametrize("cause", OTHERS)
def test_another_format_is_named_before_any_work(make_job, cause):
    name, content = OTHERS[cause]
    job = make_job(name=name)
    job.input.write_bytes(content)
    message = job.run(status=1)
    assert str(job.input) in message
    assert cause in message
    assert not job.output.exists()


def test_a_missing_input_and_a_folder_are_named(job):
    assert f"{job.input}: No such file" in job.run(status=1)
    job.input.mkdir()
    assert "Is a directory" in job.run(status=1)


def test_an_empty_input_is_done_at_once(job):
    job.input.write_text("\n")
    log = job.run()
    assert f"{job.input} is empty" in log
    assert "Done: 0 rows" in log
    assert job.rows() == []
