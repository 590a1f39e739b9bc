import pytest

from tests.adapters.support import POOLS


@pytest.fixture(params=POOLS)
def pool(request):
    """Keras 3 on each of its backends, and tf-keras."""
    return request.param
