import logging

import pytest

from tiny_models import save_model


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("tiny_llama"))


@pytest.fixture(autouse=True)
def default_log_levels():
    """A command that an earlier test ran in this process may have raised them."""
    for name in ("headrace", "headrace.backends"):
        logging.getLogger(name).setLevel(logging.NOTSET)
