import pytest

from app.storage.redis import RedisStore
from app.storage.sqlite import SqliteStore


@pytest.fixture
async def sqlite_store(tmp_path):
    store = SqliteStore(tmp_path)
    yield store
    await store.close()


@pytest.fixture
async def redis_store(redis_server):
    store = RedisStore("127.0.0.1", redis_server.port)
    yield store
    await store.close()


@pytest.fixture(params=["sqlite_store", "redis_store"])
def store(request):
    return request.getfixturevalue(request.param)
