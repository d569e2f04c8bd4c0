import os
import subprocess
import sys


def run_tool(tool, *arguments, stdin=b"", **variables):
    """Run `npu_forward.tools.<tool>` in a process of its own. Its output comes back as text."""
    command = [sys.executable, "-m", f"npu_forward.tools.{tool}", *map(str, arguments)]
    done = subprocess.run(command, input=stdin, capture_output=True, env=os.environ | variables, timeout=600)
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    return done
