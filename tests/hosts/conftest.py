import os

import pytest

from tests.hosts.cluster import Cluster


@pytest.fixture(scope="package")
def cluster():
    if os.geteuid() != 0 and "CI" not in os.environ:
        pytest.skip("making network namespaces needs root")
    with Cluster(3, decoys=True) as hosts:
        yield hosts
