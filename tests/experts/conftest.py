import functools

import pytest

import circuitjax
from tests import tiny


@pytest.fixture(scope="session")
def mixture(tmp_path_factory):
    """From a family to our model, and the Hugging Face model that it was loaded from."""

    @functools.cache
    def load(family):
        reference = tiny.hugging_face(family)
        folder = tiny.save(reference, tmp_path_factory.mktemp(family))
        return circuitjax.load_model(folder), reference

    return load
