"""Following a page of the docs as its reader would: saving its files and typing its commands, in order.

A block is a file when the line before it ends with the file's name and a colon.
"""

import re
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from tests.environments import CHECKOUT, run

BLOCK = re.compile(r"(?ms)(?:`(?P<file>[\w./-]+)`:\n\n)?^```(?P<language>\w*)\n(?P<text>.*?)^```$")
QUICK_AUDIT = "--budget 300 --keys 2 --requests 30 --runs 1"


@dataclass
class Transcript:
    """What each command printed."""

    outputs: dict[str, str]

    def __getitem__(self, words):
        (found,) = (output for command, output in self.outputs.items() if words in command)
        return found


def follow(page, folder, environment, edits=None, elsewhere=()):
    """Run every command but those that start as one in `elsewhere`. `edits` are patterns and their new text.

    `gmlaas serve` is left running until the next one.
    """
    text = (CHECKOUT / page).read_text("utf-8")
    for pattern, new in (edits or {}).items():
        text, count = re.subn(pattern, new, text)
        assert count, f"{page} no longer has {pattern}"
    environment, outputs = dict(environment), {}
    with ExitStack() as server:
        for block in BLOCK.finditer(text):
            if block["file"]:
                (folder / block["file"]).parent.mkdir(parents=True, exist_ok=True)
                (folder / block["file"]).write_text(block["text"])
                continue
            assert block["language"] in ("sh", "text"), f"{page} has a block that is never run:\n{block[0]}"
            commands = block["text"].replace("\\\n", "").splitlines() if block["language"] == "sh" else []
            for command in commands:
                shell, place = ["bash", "-euo", "pipefail", "-c"], {"cwd": folder, "env": environment}
                if command.startswith("gmlaas serve"):
                    server.close()
                    server.enter_context(_serving([*shell, f"exec {command}"], **place))
                elif exported := re.match(r"export (\w+)=", command):
                    environment[exported[1]] = run([*shell, f"{command}\nprintf %s ${exported[1]}"], **place)
                elif not command.startswith(tuple(elsewhere)):
                    outputs[command] = run([*shell, command], **place)
    return Transcript(outputs)


@contextmanager
def running(command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def _serving(command, **place):
    with running(command, stdout=subprocess.PIPE, text=True, **place) as process:
        assert any("curl" in line for line in process.stdout), f"{command} did not start"
        yield
