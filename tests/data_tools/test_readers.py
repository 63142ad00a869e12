import bz2
import gzip
import json
import lzma
import socket

import pyarrow
import pyarrow.parquet
import pytest
import zstandard

from data_tools.errors import UserError
from data_tools.readers import Reader, find_files

TEXTS = ["2020-01-01", "007", "null", "Grüße \u2028 北京"]
LINES = "\n".join(TEXTS) + "\n"
JSONL = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


def read(path, **options):
    return list(Reader(**options).documents(find_files([path])))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", LINES.encode()),
        ("train.en", LINES.strip().encode()),
        ("[odd] *name?.txt", LINES.encode()),
        ("windows.txt", LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
        ("a.jsonl", JSONL.encode()),
        ("WINDOWS.JSONL", (JSONL + '\n{"text": ""}\n{"text": null}\n').replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)),
        ("A.JSONL.GZ", gzip.compress(JSONL.encode(), mtime=0)),
        ("a.jsonl.00", JSONL.encode()),
        ("a.jsonl.zst", zstandard.compress(JSONL.encode())),
        ("a.txt.xz", lzma.compress(LINES.encode())),
        ("a.txt.bz2", bz2.compress(LINES.encode())),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_as_users_save_them_give_the_same_documents(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read(tmp_path / name) == TEXTS


def test_parquet_another_key_and_another_encoding(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"body": [*TEXTS, None]}), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet", text_key="body") == TEXTS
    (tmp_path / "a.txt").write_bytes(LINES.encode("utf-16"))
    assert read(tmp_path / "a.txt", encoding="utf-16") == TEXTS


def test_a_folder_is_read_in_order_and_without_the_network(tmp_path, monkeypatch):
    looked_up = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *rest, **options: looked_up.append(host) or [])
    for name, text in [("b.txt", "two"), ("a.txt", "one"), ("empty.txt", ""), (".hidden", "no"), ("README.md", "no")]:
        (tmp_path / name).write_text(text)
    assert read(tmp_path) == ["one", "two"]
    assert looked_up == []


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": \n', r"a.jsonl, line 3: not a JSON record"),
        ("a.jsonl", b'{"title": "a", "body": "b"}\n', r"line 1: no key 'text' among title, body"),
        ("a.jsonl", b'{"text": 7}\n', "not text"),
        ("a.jsonl", b'{"text": "\\ud800"}\n', "surrogate"),
        ("a.json", b'[{"text": "a"}]\n', "one JSON object per line"),
        ("a.txt", "Grüße".encode("cp1252"), "--encoding"),
        ("a.txt", "plain".encode("utf-16-le"), "--encoding"),
        ("a.txt.gz", gzip.compress(LINES.encode(), mtime=0)[:-12], "cannot be read"),
        ("a.parquet", b"not parquet", "cannot be read"),
        ("a.tgz", b"", "not supported"),
        ("a.csv", b"id,text\n1,a\n", "not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read(tmp_path / name)


def test_links_are_followed_and_no_file_is_lost_or_read_twice(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/a.txt").write_text("one")
    pyarrow.parquet.write_table(pyarrow.table({"text": []}), tmp_path / "elsewhere/empty.parquet")
    (tmp_path / "corpus").mkdir()
    (tmp_path / "corpus/link").symlink_to(tmp_path / "elsewhere")
    assert read(tmp_path / "corpus") == ["one"]
    with pytest.raises(UserError, match="twice"):
        read(tmp_path)
    with pytest.raises(UserError, match="has no --text-key"):
        read(tmp_path / "corpus", text_key="body")
    (tmp_path / "corpus/dangling").symlink_to("gone")
    with pytest.raises(UserError, match="dangling is not a file"):
        read(tmp_path / "corpus")
