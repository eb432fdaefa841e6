"""Runs code in a new interpreter, for what cannot be undone in this one."""

import os
import subprocess
import sys
import textwrap


def run_python(code, **environment):
    """What the code printed. It must exit cleanly, with nothing on stderr."""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", textwrap.dedent(code)]
    settings = os.environ | {name: str(value) for name, value in environment.items()}
    done = subprocess.run(command, env=settings, capture_output=True, text=True, timeout=180)
    assert (done.returncode, done.stderr) == (0, ""), f"exit {done.returncode}: {done.stderr}"
    return done.stdout.strip()
