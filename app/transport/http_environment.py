"""Validates the proxy and certificate variables, which httpx never names in an error."""

import os
import ssl
import urllib.request
from pathlib import Path
from typing import Any

import httpx

from app.errors import ConfigurationError

_PROXY_SCHEMES = ("http", "https", "all")


def create_ssl_context() -> ssl.SSLContext:
    """Raises ConfigurationError if SSL_CERT_FILE or SSL_CERT_DIR is unusable."""
    certificate_file = os.environ.get("SSL_CERT_FILE")
    certificate_directories = os.environ.get("SSL_CERT_DIR")
    if certificate_directories and not certificate_file:
        # OpenSSL accepts a missing directory, and then rejects every certificate.
        directories = map(Path, certificate_directories.split(os.pathsep))
        if not any(directory.is_dir() for directory in directories):
            raise ConfigurationError(
                f"SSL_CERT_DIR={certificate_directories} is not a directory. Correct or unset it."
            )
    try:
        return httpx.create_ssl_context()
    except OSError as error:
        if not certificate_file:
            raise
        cause = (
            "it contains no valid PEM certificate"
            if isinstance(error, ssl.SSLError)
            else error.strerror
        )
        raise ConfigurationError(
            f"SSL_CERT_FILE={certificate_file} cannot be loaded: {cause}. Correct or unset it."
        ) from None


def create_http_client(**options: Any) -> httpx.AsyncClient:
    """The client uses the environment's proxies. Raises ConfigurationError for an invalid one."""
    try:
        return httpx.AsyncClient(**options)
    except ValueError, ImportError, httpx.InvalidURL:
        proxies = urllib.request.getproxies()
        for scheme in _PROXY_SCHEMES:
            if scheme in proxies and not _is_http_proxy_url(proxies[scheme]):
                # The value is not quoted, because it may contain a password.
                raise ConfigurationError(
                    f"{_get_proxy_variable(scheme)} is not an HTTP proxy URL. "
                    "Set it to http://HOST:PORT or https://HOST:PORT, or unset it. "
                    "A SOCKS proxy requires the socksio package."
                ) from None
        if "no" not in proxies:
            raise
        raise ConfigurationError(
            f"{_get_proxy_variable('no')}={proxies['no']} has an invalid entry. "
            "List host names and IP addresses, separated by commas. IPv6 ranges are not supported."
        ) from None


def get_connection_hint(url: str, error: httpx.HTTPError) -> str:
    """Return a space and a sentence on any variable that may have caused `error`."""
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return (
            " Its certificate failed verification. "
            "Check SSL_CERT_FILE and SSL_CERT_DIR, which set the trusted CAs."
        )
    request_url = httpx.URL(url)
    if urllib.request.proxy_bypass(request_url.netloc.decode()):
        return ""
    proxies = urllib.request.getproxies()
    for scheme in (request_url.scheme, "all"):
        if scheme in proxies:
            return f" Also check the proxy in {_get_proxy_variable(scheme)}."
    return ""


def _is_http_proxy_url(value: str) -> bool:
    url = value if "://" in value else f"http://{value}"
    try:
        return httpx.URL(url).scheme in ("http", "https")
    except ValueError, httpx.InvalidURL:
        return False


def _get_proxy_variable(scheme: str) -> str:
    """The lower-case variable takes precedence over the upper-case one."""
    name = f"{scheme}_proxy"
    return name if name in os.environ else name.upper()
