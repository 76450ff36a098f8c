"""The stored audit of Cora."""

import pytest
from tests.auditing.outcomes import STORED

from gmlaas.auditing.page import read_report


@pytest.fixture(scope="module")
def report():
    return read_report(STORED)
