import pytest


@pytest.fixture
def client(milvus):
    return milvus.admin


@pytest.fixture
def raw(milvus):
    return milvus.raw()


@pytest.fixture
def expect(milvus):
    """Pick what this server should do: `expect(full=1100, lite=6)`."""
    return lambda *, full, lite: lite if milvus.kind == "lite" else full


@pytest.fixture
def full_only(milvus):
    if milvus.kind == "lite":
        pytest.skip("Milvus Lite lacks this feature")
