"""State in Redis, which replicas share.

A group is one hash. A log is three hashes, of its pages' headers, summaries and bodies. They have
no expiry, since a full Redis evicts keys that have one. A key of the wrong type is deleted.
"""

import logging
import math
import ssl
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from typing import Any, Self, override
from urllib.parse import urlsplit

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.connection import SSLConnection, parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import (
    AskError,
    AuthenticationError,
    ClusterCrossSlotError,
    ClusterDownError,
    LockError,
    OutOfMemoryError,
    RedisError,
    ResponseError,
)

from app.errors import ConfigurationError, StateUnavailableError, UnsupportedStoreError
from app.storage.base import (
    MAX_PAGE_RECORDS,
    MAX_PAGE_SPAN_SECONDS,
    RETENTION_SECONDS,
    AppendLog,
    Lock,
    LogBatch,
    LogPage,
    Store,
    StoredValue,
)

logger = logging.getLogger(__name__)

_KEY_PREFIX = "gearsync:"  # other Gundi runners use the same database
_LOG_KEY_PREFIX = f"{_KEY_PREFIX}log:"
# These keys are never written. They hash to different cluster slots.
_CROSS_SLOT_KEYS = (f"{_KEY_PREFIX}probe:a", f"{_KEY_PREFIX}probe:b")
_CA_OPTIONS = ("ssl_ca_certs", "ssl_ca_path", "ssl_ca_data")

# A page's header is "records earliest latest". The headers' field "last" is the last page number.
_APPEND_SCRIPT = """
local headers, summaries, bodies = KEYS[1], KEYS[2], KEYS[3]
local records, earliest, latest = tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])
local summary, body = ARGV[4], ARGV[5]
local max_records, max_span = tonumber(ARGV[6]), tonumber(ARGV[7])

local number = tonumber(redis.call('HGET', headers, 'last'))
if not number then
    number = 0
    for _, field in ipairs(redis.call('HKEYS', headers)) do
        number = math.max(number, tonumber(field) or 0)
    end
end
local old_summary = redis.call('HGET', summaries, number) or ''
local old_body = redis.call('HGET', bodies, number) or ''
if string.find(old_summary, summary, 1, true) then return 0 end

local old_header = redis.call('HGET', headers, number) or ''
local old_records, old_earliest, old_latest = string.match(old_header, '^(%d+) (%d+) (%d+)$')
local fits = old_records and tonumber(old_records) < max_records
    and math.max(old_latest, latest) - math.min(old_earliest, earliest) <= max_span
if fits then
    records = records + old_records
    earliest, latest = math.min(old_earliest, earliest), math.max(old_latest, latest)
    summary, body = old_summary .. summary, old_body .. body
else
    number = number + 1
end
local header = string.format('%d %d %d', records, earliest, latest)
redis.call('HSET', bodies, number, body)
redis.call('HSET', summaries, number, summary)
redis.call('HSET', headers, number, header, 'last', number)
return fits and 0 or 1
"""


class RedisStore(Store):
    """The store that replicas share. `options` are those of a redis-py connection."""

    def __init__(
        self, host: str = "localhost", port: int = 6379, db: int = 0, **options: Any
    ) -> None:
        self.description = f"Redis at {host}:{port}"
        self._ca_option = next((name for name in _CA_OPTIONS if options.get(name)), None)
        self._is_standalone = False
        defaults: dict[str, Any] = {
            "socket_connect_timeout": 2,
            "socket_timeout": 4,
            "retry": Retry(NoBackoff(), 1),
            "max_connections": 100,
            "timeout": 10,  # seconds to wait for a free connection
        }
        if self._ca_option:
            # Memorystore's certificates have no Authority Key Identifier, which strict mode
            # requires. The chain, the validity period and the host name are still verified.
            defaults["ssl_exclude_verify_flags"] = [ssl.VERIFY_X509_STRICT]
        self.redis = Redis.from_pool(
            BlockingConnectionPool(host=host, port=port, db=db, **(defaults | options))
        )

    @classmethod
    def from_url(cls, url: str) -> Self:
        """An error never quotes `url`, since any part of it may be part of the password."""
        with suppress(ValueError, TypeError, RedisError):
            options: dict[str, Any] = dict(parse_url(url))
            if "host" in options and url.count("@") == urlsplit(url).netloc.count("@"):
                store = cls(**options)
                # This rejects an unknown option, and opens no socket.
                connection = store.redis.connection_pool.make_connection()
                if isinstance(connection, SSLConnection):
                    _load_certificates(connection, options)
                return store
        raise ConfigurationError(
            "REDIS_URL cannot be read. Write it as redis://:PASSWORD@HOST:PORT/DB, or with "
            "rediss:// for TLS, and percent-encode any / ? # or @ in the password."
        )

    @override
    async def get(self, group: str, name: str) -> bytes | None:
        key = _KEY_PREFIX + group
        value: bytes | None = await self.execute_command(lambda: self.redis.hget(key, name), key)
        return value

    @override
    async def put(self, group: str, name: str, value: bytes, *, expires: bool = True) -> None:
        key = _KEY_PREFIX + group

        async def write_field() -> None:
            pipeline = self.redis.pipeline()
            pipeline.hset(key, mapping={name: value})
            if expires:
                pipeline.expire(key, RETENTION_SECONDS)
            else:
                pipeline.persist(key)
            await pipeline.execute()

        await self.execute_command(write_field, key)

    @override
    async def delete(self, group: str, name: str) -> None:
        key = _KEY_PREFIX + group
        await self.execute_command(lambda: self.redis.hdel(key, name), key)

    @override
    async def items(self, group: str) -> dict[str, bytes]:
        key = _KEY_PREFIX + group
        fields = await self.execute_command(lambda: self.redis.hgetall(key), key)
        return {name.decode(errors="replace"): value for name, value in fields.items()}

    @override
    async def list_groups(self) -> list[str]:
        async def scan_keys() -> set[str]:
            keys = self.redis.scan_iter(f"{_KEY_PREFIX}*", count=1000, _type="hash")
            return {key.decode(errors="replace") async for key in keys}

        return [
            key.removeprefix(_KEY_PREFIX)
            for key in await self.execute_command(scan_keys)
            if not key.startswith(_LOG_KEY_PREFIX)
        ]

    @override
    async def export_values(self) -> list[StoredValue]:
        groups = await self.list_groups()

        async def read_groups() -> list[Any]:
            transaction = self.redis.pipeline()
            for group in groups:
                transaction.hgetall(_KEY_PREFIX + group)
                transaction.ttl(_KEY_PREFIX + group)
            return await transaction.execute()

        responses = await self.execute_command(read_groups)
        return [
            StoredValue(group, name.decode(errors="replace"), value, expires=ttl_seconds >= 0)
            for group, fields, ttl_seconds in zip(
                groups, responses[::2], responses[1::2], strict=True
            )
            for name, value in fields.items()
        ]

    @override
    async def replace_groups(self, groups: Collection[str], values: Sequence[StoredValue]) -> None:
        values_by_key = defaultdict(list)
        for value in values:
            values_by_key[_KEY_PREFIX + value.group].append(value)

        async def replace_hashes() -> None:
            transaction = self.redis.pipeline()
            for group in groups:
                transaction.delete(_KEY_PREFIX + group)
            for key, group_values in values_by_key.items():
                transaction.hset(key, mapping={value.name: value.value for value in group_values})
                if all(value.expires for value in group_values):
                    transaction.expire(key, RETENTION_SECONDS)
            await transaction.execute()

        await self.execute_command(replace_hashes, *values_by_key)

    @override
    def create_lock(self, name: str, ttl_seconds: float) -> Lock:
        return _RedisLock(self, f"{_KEY_PREFIX}lease:{name}", ttl_seconds)

    @override
    def open_log(self, name: str) -> AppendLog:
        return _RedisLog(self, _LOG_KEY_PREFIX + name)

    @override
    async def close(self) -> None:
        await self.redis.aclose()

    async def execute_command(self, command: Callable[[], Any], *hashes: str) -> Any:
        """Await a command, which expects these keys to be hashes."""
        try:
            await self._require_standalone()
            return await self._execute_with_repair(command, hashes)
        except LockError:
            raise
        except (RedisError, OSError) as error:
            if _is_cluster_error(error):
                self._is_standalone = False
                raise UnsupportedStoreError(
                    f"The state store ({self.description}) runs in cluster mode, which gearsync "
                    "does not support. Set REDIS_URL or REDIS_HOST to a Redis with cluster mode "
                    "disabled."
                ) from None
            raise StateUnavailableError(
                f"The state store ({self.description}) cannot be used ({type(error).__name__}), "
                f"so nothing more was written. {_get_error_remedy(error, self._ca_option)}"
            ) from None

    async def _require_standalone(self) -> None:
        """Fail on a cluster, which would grant leases but reject every journal append.

        A multi-key command also detects a cluster behind a proxy, and needs no INFO permission.
        """
        if not self._is_standalone:
            await self.redis.exists(*_CROSS_SLOT_KEYS)
            self._is_standalone = True

    async def _execute_with_repair(self, command: Callable[[], Any], hashes: Sequence[str]) -> Any:
        try:
            return await command()
        except ResponseError as error:
            if "WRONGTYPE" not in str(error):
                raise
        for key in hashes:
            if await self.redis.type(key) not in (b"hash", b"none"):
                logger.warning("Deleting Redis key %s, which is not a hash.", key)
                await self.redis.delete(key)
        return await command()


def _load_certificates(connection: SSLConnection, options: dict[str, Any]) -> None:
    """redis-py would load them lazily, and report an unreadable file as a connection error."""
    try:
        connection.ssl_context.get()
    except OSError as error:
        option_names = [
            name for name in (*_CA_OPTIONS, "ssl_certfile", "ssl_keyfile") if name in options
        ]
        cause = error.strerror
        if isinstance(error, ssl.SSLError):
            cause = "the content is not valid PEM"
        raise ConfigurationError(
            f"The TLS options in REDIS_URL ({', '.join(option_names)}) cannot be loaded: {cause}."
        ) from None


def _is_cluster_error(error: Exception) -> bool:
    # A cluster rejects the SELECT of a nonzero database with a generic error.
    # MovedError is a subclass of AskError.
    is_select_error = "not allowed in cluster mode" in str(error)
    return is_select_error or isinstance(error, AskError | ClusterCrossSlotError | ClusterDownError)


def _get_error_remedy(error: Exception, ca_option: str | None) -> str:
    if isinstance(error, AuthenticationError):
        return "Redis rejected the password, or requires one. Set it in REDIS_URL."
    if isinstance(error, OutOfMemoryError):
        return "Redis is full. Give it more memory."
    if isinstance(error.__context__, ssl.SSLCertVerificationError):
        reason = f"Its certificate is not trusted ({error.__context__.verify_message.rstrip('.')})."
        if ca_option:
            return (
                f"{reason} Check that REDIS_URL has the certificate's host name, "
                f"and its CA in {ca_option}."
            )
        return f"{reason} Check the host's name, or add ?ssl_ca_certs=FILE to REDIS_URL."
    return "Check that Redis is up, and REDIS_URL, or REDIS_HOST and REDIS_PORT."


class _RedisLock:
    """redis-py's own lock."""

    def __init__(self, store: RedisStore, key: str, ttl_seconds: float) -> None:
        self._store = store
        self._key = key
        self._ttl_milliseconds = math.ceil(ttl_seconds * 1000)
        self._lock = store.redis.lock(key, ttl_seconds, blocking=False, thread_local=False)

    async def acquire(self) -> bool:
        if await self._try_lock_operation(self._lock.acquire):
            return True
        await self._store.execute_command(self._enforce_ttl)
        return False

    async def renew(self) -> bool:
        return await self._try_lock_operation(self._lock.reacquire)

    async def release(self) -> None:
        await self._try_lock_operation(self._lock.release)

    async def _enforce_ttl(self) -> None:
        """Redis expires keys by its wall clock, so a lock outlives its TTL if that is set back."""
        remaining_milliseconds = await self._store.redis.pttl(self._key)
        has_no_expiry = remaining_milliseconds == -1
        if has_no_expiry or remaining_milliseconds > self._ttl_milliseconds:
            await self._store.redis.pexpire(self._key, self._ttl_milliseconds)

    async def _try_lock_operation(self, action: Callable[[], Awaitable[Any]]) -> bool:
        try:
            return bool(await self._store.execute_command(action))
        except LockError:
            return False


class _RedisLog:
    """Each hash has one field for each page."""

    def __init__(self, store: RedisStore, key: str) -> None:
        self._store, self._redis = store, store.redis
        self._headers_key = f"{key}:heads"
        self._summaries_key = f"{key}:summaries"
        self._bodies_key = f"{key}:bodies"
        self._keys = (self._headers_key, self._summaries_key, self._bodies_key)
        self._append_script = store.redis.register_script(_APPEND_SCRIPT)

    async def append(self, batch: LogBatch) -> bool:
        arguments = (*batch, MAX_PAGE_RECORDS, MAX_PAGE_SPAN_SECONDS)
        return bool(
            await self._store.execute_command(
                lambda: self._append_script(self._keys, arguments), *self._keys
            )
        )

    async def list_pages(self) -> list[LogPage]:
        headers = await self._store.execute_command(
            lambda: self._redis.hgetall(self._headers_key), self._headers_key
        )
        pages = []
        for number, header in headers.items():
            fields = [number, *header.split()]
            if len(fields) == len(LogPage._fields) and all(field.isdigit() for field in fields):
                pages.append(LogPage(*map(int, fields)))
        return sorted(pages)

    async def read_summaries(self, pages: Sequence[LogPage]) -> list[bytes]:
        return await self._read_fields(self._summaries_key, pages)

    async def read_bodies(self, pages: Sequence[LogPage]) -> list[bytes]:
        return await self._read_fields(self._bodies_key, pages)

    async def delete_pages(self, pages: Sequence[LogPage]) -> None:
        async def delete_fields() -> None:
            pipeline = self._redis.pipeline()
            for key in self._keys:
                # Without "last", the next append finds the last page again.
                pipeline.hdel(key, "last", *_get_page_fields(pages))
            await pipeline.execute()

        await self._store.execute_command(delete_fields, *self._keys)

    async def _read_fields(self, key: str, pages: Sequence[LogPage]) -> list[bytes]:
        if not pages:
            return []
        values = await self._store.execute_command(
            lambda: self._redis.hmget(key, _get_page_fields(pages)), key
        )
        return [value or b"" for value in values]


def _get_page_fields(pages: Sequence[LogPage]) -> list[str]:
    return [str(page.number) for page in pages]
