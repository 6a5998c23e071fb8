"""What `query` prints."""

import io
import json
import subprocess

import pyarrow.parquet
import pytest

from tests.support.harness import COMMAND, Database

MANY_BLOCKS = "SELECT number AS n FROM numbers(30000) SETTINGS max_block_size = 1000"
READERS = {
    "Parquet": lambda data: pyarrow.parquet.read_table(io.BytesIO(data))["n"].to_pylist(),
    "JSON": lambda data: [row["n"] for row in json.loads(data)["data"]],
    "CSVWithNames": lambda data: [int(line) for line in data.splitlines()[1:]],
}


@pytest.mark.parametrize("form", READERS)
def test_a_result_of_many_blocks_is_one_valid_file(db, form):
    data = subprocess.check_output([*COMMAND, "query", MANY_BLOCKS, "--format", form, *db.flags])
    assert READERS[form](data) == list(range(30000))


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("SELECT 'a;b' AS format FORMAT CSVWithNames; -- in this format; thanks", '"format"\n"a;b"\n'),
        ("SELECT 1 FORMAT CSV SETTINGS max_threads = 1", "1\n"),
        ("SELECT 1 AS n WHERE 0 FORMAT CSVWithNames", '"n"\n'),
        ("SELECT 1 AS n WHERE 0", "n\n─\n"),
        ("SELECT toUInt128('36893488147419103233') AS n", f"{'n':>20}\n{'─' * 20}\n36893488147419103233\n"),
    ],
)
def test_the_sql_may_choose_its_format(db, sql, expected):
    assert db.cli("query", sql).out == expected


def test_the_embedded_engine_runs_several_statements_in_turn(db):
    if "://" in db.location:
        pytest.skip("a server takes one statement at a time")
    sql = "SET max_threads = 7; SELECT getSetting('max_threads') -- a; b\n + 1 AS n; SELECT ';' FORMAT CSV; -- done"
    assert db.cli("query", sql).out == 'n\n─\n8\n";"\n'


def test_a_long_table_comes_in_pages_with_every_row(db):
    lines = db.cli("query", "SELECT number AS n FROM numbers(2001)").out.split()
    assert [int(line) for line in lines if line.isdigit()] == list(range(2001))
    assert lines.count("n") == 3


@pytest.mark.parametrize("arguments", [["--format", "TSV"], []], ids=["a format", "the table"])
def test_an_error_after_the_first_rows_is_an_error(db, arguments):
    # Text that hardly compresses, or a server would still hold it all when the error comes.
    sql = """SELECT 'xxx' || arrayStringConcat(arrayMap(i -> hex(sipHash64(number, i)), range(200))) AS text,
        throwIf(number = 2000, 'too far') AS fails FROM numbers(3000) SETTINGS max_block_size = 100"""
    result = db.cli("query", sql, *arguments, expect=1)
    assert "xxx" in result.out
    assert "too far" in result.err
    assert "too far" not in result.out


def test_a_row_that_reads_like_an_error_is_a_row(db):
    words = "Code: 241. DB::Exception: Out of memory. (version 25.8.1.1)"
    assert db.cli("query", f"SELECT '{words}'", "--format", "TSV").out == f"{words}\n"


@pytest.mark.parametrize("name", [".", "data/clickhouse"])
def test_a_folder_with_no_warehouse_is_refused_and_left_alone(tmp_path, name):
    result = Database(tmp_path / name).cli("query", "SELECT 1", expect=1)
    assert f"There is no warehouse in {tmp_path / name}" in result.err
    assert not any(tmp_path.iterdir())
