"""Runs the code blocks of a Markdown page in order, in the current folder.

A block with a `title` is saved as the file of that name. The Python blocks of a page share their
names. `.ci/run` and the tests of the manual call this as a script.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple


class Block(NamedTuple):
    language: str
    file: str
    code: str


def blocks_of(page):
    pattern = r'(?ms)^ *```(\w*)(?: title="(.*?)")?\n(.*?)^ *```'
    return [Block(*found) for found in re.findall(pattern, Path(page).read_text("utf-8"))]


def run_page(page):
    names = {"__name__": "__main__"}
    with tempfile.TemporaryDirectory() as folder:
        for number, (language, file, code) in enumerate(blocks_of(page)):
            if file:
                Path(file).parent.mkdir(parents=True, exist_ok=True)
                Path(file).write_text(code, "utf-8")
            elif language == "sh":
                # The tests are what runs this.
                commands = re.sub(r"(?m)^make test\b.*", "", code)
                subprocess.run(["bash", "-exc", commands], check=True)
            else:
                assert language == "python", f"{page} has a block that cannot be run: {code}"
                # From a file, as AutoGraph and error messages read a hook's source.
                (script := Path(folder, f"block_{number}.py")).write_text(code, "utf-8")
                exec(compile(code, script, "exec"), names)
                sys.stdout.flush()


if __name__ == "__main__":
    sys.path.append(os.getcwd())  # As for a reader's script, beside the files that it imports.
    run_page(sys.argv[1])
