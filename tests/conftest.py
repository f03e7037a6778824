import pytest

from tests.support import nccl


@pytest.fixture
def needs_nccl():
    if not nccl.backend():
        pytest.skip("the ranks' torch is built without NCCL")
