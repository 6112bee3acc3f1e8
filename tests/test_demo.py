"""The demo, from a wheel that is installed outside the checkout."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

PRINT_MIGRATIONS_DIRECTORY = (
    "from tbstore.utils.bundled import get_bundled_directory; print(get_bundled_directory('migrations'))"
)


def test_demo_and_suggested_commands_run_from_wheel(tmp_path):
    def run_python(*arguments, **variables):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")} | variables
        result = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=Path(__file__).parents[1],
        check=True,
    )
    run_python("-m", "zipfile", "-e", *map(str, tmp_path.glob("*.whl")), "site")
    assert run_python("-c", PRINT_MIGRATIONS_DIRECTORY).startswith(str(tmp_path))

    store_directory = str(tmp_path / "tbstore-demo" / "store")
    try:
        output = run_python("-m", "tbstore", "demo", TBSTORE_DB="unused")
        assert "simulated" in output
        assert "recency  frequency_90d  spend_30d  spend_90d" in output
        assert not (tmp_path / "unused").exists()
        assert "Calibration" in (tmp_path / "tbstore-demo" / "report.html").read_text()
        suggested_commands = [shlex.split(line) for line in output.splitlines() if line.startswith("  tbstore ")]
        assert len(suggested_commands) > 4
        for command in suggested_commands:
            run_python("-m", *command, TBSTORE_DB=store_directory)
    finally:
        run_python("-m", "tbstore", "db", "stop", TBSTORE_DB=store_directory)
