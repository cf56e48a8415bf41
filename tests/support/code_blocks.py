"""Runs the `sh` and `python` blocks of Markdown pages in order, in the current folder.

`.ci/run` calls it as a script, on a copy of the project.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path


def run_page(page):
    """Returns the names that the page's Python blocks, which share them, have made."""
    blocks = re.findall(r"(?ms)^```(sh|python)\n(.*?)^```", Path(page).read_text())
    assert blocks, f"{page} has no code."
    names = {"__name__": "__main__"}
    with tempfile.TemporaryDirectory() as folder:
        for number, (language, code) in enumerate(blocks):
            if language == "sh":
                # CI has just run the tests with that very line.
                commands = re.sub(r"(?m)^make test\b.*", "", code)
                subprocess.run(["bash", "-exc", commands], check=True)
            else:
                # From a file, as AutoGraph and error messages read a hook's source.
                (script := Path(folder, f"block_{number}.py")).write_text(code)
                exec(compile(code, script, "exec"), names)
    return names


if __name__ == "__main__":
    run_page(sys.argv[1])
