"""This service's own Google identity, for publishing to Pub/Sub."""

import threading
from typing import Any

import anyio

from app.errors import CredentialsRejectedError


class GoogleCredentials:
    """Application default credentials, loaded on first use and refreshed when they expire."""

    def __init__(self) -> None:
        self._credentials: Any = None
        self._lock = threading.Lock()

    async def get_token(self) -> str:
        return await anyio.to_thread.run_sync(self._get_token_blocking, abandon_on_cancel=True)

    def _get_token_blocking(self) -> str:
        import google.auth
        from google.auth.exceptions import GoogleAuthError
        from google.auth.transport.requests import Request

        with self._lock:
            try:
                if self._credentials is None:
                    self._credentials, _ = google.auth.default(
                        scopes=["https://www.googleapis.com/auth/pubsub"]
                    )
                if not self._credentials.valid:
                    self._credentials.refresh(Request())
            except GoogleAuthError as error:
                raise CredentialsRejectedError(
                    f"No Google credentials for Pub/Sub ({type(error).__name__}). "
                    "Give the service an account, or unset GCP_PROJECT_ID."
                ) from None
            return str(self._credentials.token)
