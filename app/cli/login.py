"""The login command: EdgeTech's first token, from a person's sign-in in a browser.

Only the token goes to stdout, so that it can be piped to a secret store. Nothing is stored.
"""

import json
import secrets
from typing import Annotated
from urllib.parse import parse_qsl, urlencode, urljoin

import anyio
import typer

from app.cli.options import create_typer
from app.cli.output import print_text, print_unwrapped, prompt_user
from app.domain.ids import sanitize_label
from app.errors import ConfigurationError, CredentialsRejectedError
from app.integrations.edgetech.actions import EdgeTechAddress
from app.integrations.edgetech.auth import (
    REDIRECT_URI,
    SCOPE,
    OAuthTokens,
    build_auth0_client,
    exchange_grant,
)
from app.settings import load_settings
from app.transport.deadline import Clock, Deadline
from app.transport.http import HttpClientPool
from app.transport.metrics import Metrics

_TIMEOUT_SECONDS = 60

cli = create_typer()


@cli.command()
def run_login_command(
    client_id: Annotated[
        str | None, typer.Option(metavar="ID", help="From EdgeTech. Asked for if not given.")
    ] = None,
    api_base_url: Annotated[
        str, typer.Option(metavar="URL", help="Where Trap Tracker is.")
    ] = "https://api.trap-tracker.com",
) -> None:
    """Sign in to EdgeTech, and print the token_json."""
    token_url = load_settings().edgetech_token_url
    audience = EdgeTechAddress.parse_config({"api_base_url": api_base_url}).api_base_url + "/v1"
    client_id = (client_id or "").strip() or prompt_user("The client ID that EdgeTech gave you:")
    if not client_id:
        raise ConfigurationError("The client ID is missing. Give --client-id.")

    state = secrets.token_urlsafe(9)
    query = {
        "response_type": "code",
        "client_id": client_id,
        "redirect_uri": REDIRECT_URI,
        "scope": SCOPE,
        "audience": audience,
        "state": state,
    }
    authorize_url = f"{urljoin(token_url, '../authorize')}?{urlencode(query)}"
    print_text(
        f"Open this address in a browser, and sign in to Trap Tracker:\n\n{authorize_url}\n",
        stderr=True,
    )
    print_text(
        f"The browser ends at {REDIRECT_URI}/?code=..., which is not expected to load.",
        stderr=True,
    )
    code = _extract_authorization_code(prompt_user("Paste that whole address here:"), state)

    tokens = anyio.run(_exchange_code, token_url, client_id, code)
    if not tokens.refresh:
        raise CredentialsRejectedError(
            "The sign-in gave no refresh token. Ask EdgeTech to allow this client offline access."
        )
    print_text(
        "\nThis is the connection's token_json. Keep it secret, "
        "and use it in one deployment only:\n",
        stderr=True,
    )
    token = {
        "access_token": tokens.access,
        "refresh_token": tokens.refresh,
        "expires_at": tokens.expires_at,
    }
    print_unwrapped(json.dumps(token))


def _extract_authorization_code(pasted: str, state: str) -> str:
    """Return the code in `pasted`: the redirect URL, or the code alone."""
    pasted = pasted.strip("\"'<> ").partition("#")[0]
    if pasted and not any(character in pasted for character in "=/ "):
        return pasted
    parameters = dict(parse_qsl(pasted.rpartition("?")[2]))
    if "error" in parameters:
        reason = sanitize_label(parameters.get("error_description"), parameters["error"])
        raise CredentialsRejectedError(f"The sign-in was rejected: {reason}.")
    if not parameters.get("code"):
        raise ConfigurationError(
            f"That has no code. Run it again, and paste the address that starts {REDIRECT_URI}."
        )
    if parameters.get("state", state) != state:
        raise ConfigurationError(
            "That address is from another sign-in. "
            "Run it again, and open the address that it gives."
        )
    return parameters["code"]


async def _exchange_code(token_url: str, client_id: str, code: str) -> OAuthTokens:
    clock = Clock()
    http_pool = HttpClientPool(Metrics())
    try:
        service = build_auth0_client(http_pool, Deadline(_TIMEOUT_SECONDS, clock), token_url)
        return await exchange_grant(
            service, client_id, {"grant_type": "authorization_code", "code": code}, clock.now()
        )
    except CredentialsRejectedError:
        raise CredentialsRejectedError(
            "The token endpoint rejected the code. A code is valid only once, and expires soon. "
            "Check --client-id, and try again."
        ) from None
    finally:
        await http_pool.close()
