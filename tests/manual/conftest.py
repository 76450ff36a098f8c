import sys

import pytest
from tests.environments import CHECKOUT, new_environment, run


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """Built from the source distribution, so that one is checked too."""
    folder = tmp_path_factory.mktemp("dist")
    run([sys.executable, "-m", "build", "--installer=uv", "--outdir", folder, CHECKOUT])
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture
def installed(wheel, tmp_path, free_port):
    """The variables of a user who has installed the wheel in `.venv`, away from the checkout."""
    environment = new_environment(tmp_path / ".venv") | {"GMLAAS_PORT": str(free_port())}
    run(["python", "-m", "pip", "install", "--no-compile", wheel], cwd=tmp_path, env=environment)
    return environment
