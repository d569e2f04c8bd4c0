import os
import subprocess
import sys

# Root may write anywhere, unless it gives up that right.
_WITHOUT_ROOTS_RIGHTS = ["setpriv", "--bounding-set=-dac_override"] if os.getuid() == 0 else []


def run_tool(tool, *arguments, stdin=b"", as_a_plain_user=False, **variables):
    """Run `npu_forward.tools.<tool>` in a process of its own. Its output comes back as text."""
    command = [sys.executable, "-m", f"npu_forward.tools.{tool}", *map(str, arguments)]
    if as_a_plain_user:
        command = [*_WITHOUT_ROOTS_RIGHTS, *command]
    done = subprocess.run(command, input=stdin, capture_output=True, env=os.environ | variables, timeout=600)
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    return done
