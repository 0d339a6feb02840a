import pytest

from tiny_models import save_model


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("tiny_llama"))
