"""The command line's output formats and error messages."""

import csv
import io

import pytest
from click.testing import CliRunner
from support import Cli

from tbstore.cli import main
from tbstore.db.connection import redact_password


def test_json_output_is_list_of_objects(cli):
    query = "SELECT 1 AS n, 2.5 AS x, 'NaN'::float8 AS nan, date '2024-01-02' AS day, ARRAY['50%'] AS list, 2 AS n"
    assert cli.run_json("sql", query) == [
        {"n": 1, "x": 2.5, "nan": None, "day": "2024-01-02", "list": ["50%"], "n_6": 2}
    ]
    assert cli.run_json("sql", "SELECT 1 WHERE false") == []


def test_csv_output_is_streamed(store):
    query = "SELECT 1 / (5000 - n) AS x FROM generate_series(1, 5000) AS n"
    result = CliRunner().invoke(main, ["--db", store.url, "sql", query, "--format", "csv"])
    assert result.stdout.startswith("x\n0\n")
    assert (result.exit_code, result.stderr) == (1, "Error: division by zero\n")


def test_sql_runs_each_statement_once(cli):
    assert cli.run_json("sql", "CREATE TABLE t (n int); INSERT INTO t VALUES (1); TABLE t") == [{"n": 1}]
    assert cli.run_json("sql", "INSERT INTO t VALUES (2) RETURNING n") == [{"n": 2}]
    cli.run("sql", "INSERT INTO t VALUES (3)")
    assert cli.run_json("sql", "SELECT sum(n) FROM t") == [{"sum": 6}]
    assert cli.run("sql", "TABLE t LIMIT 0", "--format", "csv").stdout == "n\n"


def test_csv_output_escapes_formulas(cli):
    query = """SELECT '=cmd()' AS a, '-8845298781299428018' AS b, -1.5 AS c, 'x,"y"' AS d, '-1+cmd()' AS e"""
    rows = list(csv.reader(io.StringIO(cli.run("sql", query, "--format", "csv").stdout)))
    assert rows[1] == ["'=cmd()", "-8845298781299428018", "-1.5", 'x,"y"', "'-1+cmd()"]


def test_table_output_escapes_control_characters(cli):
    assert cli.run("sql", "SELECT chr(27) || '[2J' AS id").stdout.splitlines() == [
        "id",
        "-------",
        "\\x1b[2J",
    ]


@pytest.mark.parametrize(("encoding", "expected_bytes"), [("ascii", "é語".encode()), ("latin-1", b"\xe9\\u8a9e")])
def test_output_handles_unencodable_characters(store, encoding, expected_bytes):
    result = CliRunner(charset=encoding).invoke(main, ["--db", store.url, "sql", "SELECT 'é語'"])
    assert expected_bytes in result.stdout_bytes


def test_user_errors_print_message(cli):
    assert '"tb.featurs" does not exist' in cli.run_failing("sql", "SELECT * FROM tb.featurs")
    assert "YYYY-MM-DD" in cli.run_failing("refresh", "--as-of", "tomorrow")
    assert "external server" in cli.run_failing("db", "stop")
    assert "postgresql:// URL or a directory" in Cli("mysql://localhost/shop").run_failing("status")
    assert "postgresql:// URL or a directory" in Cli("password=s3cret dbname=shop").run_failing("status")


@pytest.mark.parametrize("url", ["postgresql://me:s3cret@/db?host={}", "postgresql://me:s3cret%zz@/db?host={}"])
def test_connection_error_omits_password(tmp_path, url):
    assert "s3cret" not in Cli(url.format(tmp_path)).run_failing("status")


def test_redact_password():
    assert redact_password("postgresql://me:p@ss@db:5432/x") == "postgresql://me@db:5432/x"
    assert redact_password("postgresql://db:5432/x?password=p&user=me") == "postgresql://db:5432/x?user=me"
