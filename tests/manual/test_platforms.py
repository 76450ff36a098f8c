"""The locked versions install without a compiler wherever the README says that they do."""

import os
import re
import sys

import pytest
from tests.environments import CHECKOUT, run

pytestmark = pytest.mark.install

README = (CHECKOUT / "README.md").read_text("utf-8")
PYTHON, MACOS = re.search(
    r"Python ([\d.]+), on Linux \(x86-64 or Arm\) or macOS (\d+) or later \(Apple silicon\)", README
).groups()


@pytest.mark.parametrize(
    "platform", ["x86_64-manylinux_2_28", "aarch64-manylinux_2_28", "aarch64-apple-darwin"]
)
def test_every_locked_package_has_a_wheel(platform):
    command = [sys.executable, "-m", "uv", "pip", "compile", "pyproject.toml", "--extra=dev", "--quiet"]
    command += ["--constraint=requirements.lock", "--only-binary=:all:"]
    command += [f"--python-version={PYTHON}", f"--python-platform={platform}"]
    run(command, cwd=CHECKOUT, env=os.environ | {"MACOSX_DEPLOYMENT_TARGET": f"{MACOS}.0"})
