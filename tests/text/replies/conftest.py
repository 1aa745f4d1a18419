from functools import cache

import pytest

from tests.support.families import Family, write_family


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """Gives the `Family` of a template in trl. Unless told otherwise, it separates reasoning."""

    @cache
    def build(name, markers="usual", reasoning_parser="auto", model_type="llama"):
        folder = write_family(tmp_path_factory.mktemp(name), name, markers, model_type=model_type)
        return Family(folder, reasoning_parser=reasoning_parser)

    return build
