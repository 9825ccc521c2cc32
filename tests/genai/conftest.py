import functools

import pytest
from tiny_decoders import save_folder


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """The folder of each kind of decoder, which tests leave as it is."""
    return functools.cache(lambda kind="buffers": str(save_folder(tmp_path_factory.mktemp(kind), kind)))


@pytest.fixture(scope="session")
def models(folders):
    return functools.cache(lambda package, kind="buffers": package.Model(folders(kind)))
