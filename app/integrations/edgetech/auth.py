"""Access tokens from Auth0.

A refresh may rotate the refresh token, and reusing an old one can revoke all the account's tokens.
"""

from dataclasses import dataclass, field

import anyio
from msgspec import Struct

from app.errors import CredentialsRejectedError, SyncError, UnavailableError
from app.logs import notice_logger
from app.reconcile.context import RunContext
from app.storage.base import LOGIN_GROUP_PREFIX
from app.storage.lease import LEASE_TTL_SECONDS, Lease
from app.storage.typed_store import TypedStore, compute_fingerprint
from app.transport.deadline import Deadline
from app.transport.decoding import decode_response
from app.transport.http import HttpClientPool, HttpResponse, ServiceLimits, UpstreamClient

REDIRECT_URI = "https://app.local"
SCOPE = "offline_access database:dump openid profile email"
_AUTH0_SERVICE = ServiceLimits("auth0", max_concurrency=4, timeout_seconds=30)
_SERVICE_NAME = "EdgeTech's sign-in service"
_EXPIRY_MARGIN_SECONDS = 300
_REFRESH_TIMEOUT_SECONDS = 60


class OAuthTokens(Struct, frozen=True):
    """The result of a sign-in or a refresh. The field names are stored."""

    access: str
    refresh: str
    expires_at: float

    def __repr__(self) -> str:
        return "OAuthTokens(...)"


class _TokenResponse(Struct):
    access_token: str
    expires_in: float = 3600
    refresh_token: str | None = None


@dataclass(frozen=True)
class EdgeTechCredentials:
    """A connection's credentials, as they are configured."""

    token_url: str
    client_id: str
    configured_tokens: OAuthTokens = field(repr=False)


class TokenManager:
    """Keeps the latest tokens of one login in the state store, where all replicas share them."""

    def __init__(self, run: RunContext, credentials: EdgeTechCredentials) -> None:
        self._run = run
        self._credentials = credentials
        # Connections with the same configured token share one record; a new token gets a new one.
        configured_token = credentials.configured_tokens.refresh
        fingerprint = compute_fingerprint(credentials.client_id, configured_token)
        self.store_key = LOGIN_GROUP_PREFIX + fingerprint
        self._token_store = TypedStore(run.store, self.store_key)
        self.has_rotated = False  # whether this run replaced the configured refresh token

    async def get_access_token(self) -> str:
        tokens = await self._load_latest_tokens()
        if tokens.access and tokens.expires_at - _EXPIRY_MARGIN_SECONDS > self._run.now:
            return tokens.access
        return await self.refresh_access_token(tokens.access)

    async def refresh_access_token(self, stale_token: str) -> str:
        """Return a replacement for `stale_token`, which another run may already have stored."""
        self._run.deadline.raise_if_expired()
        # Shielded, with its own deadline, because a cancelled exchange can lose a rotated token.
        deadline = Deadline(_REFRESH_TIMEOUT_SECONDS, self._run.deadline.clock)
        lease = Lease(self._run.store, self.store_key)
        with anyio.CancelScope(shield=True):
            async with lease.hold(deadline, timeout_seconds=2 * LEASE_TTL_SECONDS):
                tokens = await self._load_latest_tokens()
                if tokens.access == stale_token:
                    tokens = await self._renew_tokens(tokens.refresh, deadline)
        return tokens.access

    @property
    def rotation_notice(self) -> str:
        return (
            "the sign-in service rotated the refresh token, so the one in token_json is no longer "
            f"valid. The new one is only in this state store ({self._run.store.description}): "
            "anything else that uses token_json needs a new login"
        )

    async def _load_latest_tokens(self) -> OAuthTokens:
        stored_tokens = await self._token_store.load("tokens", OAuthTokens)
        return stored_tokens or self._credentials.configured_tokens

    async def _renew_tokens(self, refresh_token: str, deadline: Deadline) -> OAuthTokens:
        auth0 = build_auth0_client(self._run.http_pool, deadline, self._credentials.token_url)
        grant = {"grant_type": "refresh_token", "refresh_token": refresh_token}
        tokens = await exchange_grant(auth0, self._credentials.client_id, grant, self._run.now)
        # Stored with no expiry, because a full Redis evicts only keys that have one.
        await deadline.call_with_retries(
            "the state store", lambda: self._token_store.save("tokens", tokens, expires=False)
        )
        was_configured_token = refresh_token == self._credentials.configured_tokens.refresh
        if was_configured_token and tokens.refresh != refresh_token:
            self.has_rotated = True
            notice_logger.warning("%s: %s.", self._run.connection.name, self.rotation_notice)
        return tokens


def build_auth0_client(
    http_pool: HttpClientPool, deadline: Deadline, token_url: str
) -> UpstreamClient:
    return UpstreamClient(http_pool, deadline, _AUTH0_SERVICE, _SERVICE_NAME, token_url)


async def exchange_grant(
    auth0: UpstreamClient, client_id: str, grant: dict[str, str], now: int
) -> OAuthTokens:
    """Exchange a refresh token or an authorization code for tokens."""
    form = {**grant, "client_id": client_id, "redirect_uri": REDIRECT_URI, "scope": SCOPE}
    response = await auth0.send_request("POST", "", data=form)
    if response.status != 200:
        raise _build_grant_error(auth0, response, grant["grant_type"])
    granted = decode_response(response.body, _TokenResponse, _SERVICE_NAME)
    refresh_token = granted.refresh_token or grant.get("refresh_token", "")
    return OAuthTokens(granted.access_token, refresh_token, now + granted.expires_in)


def _build_grant_error(auth0: UpstreamClient, response: HttpResponse, grant_type: str) -> SyncError:
    if response.status not in (400, 401, 403):
        return auth0.build_status_error(response, "token_json", "EDGETECH_TOKEN_URL")
    # Auth0 rejects a grant in JSON. An HTML body with the same status comes from a proxy.
    if response.is_html:
        return UnavailableError(f"{response.summary} with an HTML body. The next run retries.")
    return CredentialsRejectedError(
        f"{response.summary}: the {grant_type.replace('_', ' ')} was rejected. "
        "Check client_id, or run `gearsync login` and paste the new token into token_json."
    )
