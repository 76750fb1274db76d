"""Runs the examples as their users do, but on ranks that are already up."""

import contextlib
import io
import os
import signal
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "examples"))  # as for a script, which finds the modules beside it


@contextlib.contextmanager
def as_a_program(folder):
    """Yields what is printed. Leaves no seed in the environment and no warning filter for later tests."""
    with (
        contextlib.chdir(folder),
        mock.patch.dict(os.environ),
        mock.patch.object(sys, "argv", ["program"]),
        warnings.catch_warnings(),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        yield output


def printed(folder, main, *args):
    with as_a_program(folder) as output:
        main(*args)
    return output.getvalue()


def launch(folder, *arguments, path=()):
    """A new Python, which starts its own ranks. Returns all that they print."""
    environment = {key: value for key, value in os.environ.items() if key not in ("MASTER_PORT", "LOCAL_RANK")}
    environment |= {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, *path])), "PYTHONUTF8": "1"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8", "start_new_session": True}
    with subprocess.Popen([sys.executable, *arguments], cwd=folder, env=environment, **options) as process:
        try:
            output, _ = process.communicate(timeout=240)
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    assert process.returncode == 0, output
    return output
