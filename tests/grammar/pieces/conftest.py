import pytest

from tests.grammar.pieces.walker import Walker


@pytest.fixture(scope="module")
def walker(build_dir):
    with Walker(build_dir) as started:
        yield started
