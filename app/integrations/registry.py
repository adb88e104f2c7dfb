"""The supported integration types. A new manufacturer's package adds one line here."""

from app.domain.ids import sanitize_label
from app.errors import NotFoundError
from app.integrations.base import IntegrationType
from app.integrations.edgetech import actions as edgetech
from app.integrations.rmwhub import actions as rmwhub

INTEGRATION_TYPES = [
    rmwhub.INTEGRATION_TYPE,
    edgetech.INTEGRATION_TYPE,
]


def get_integration_type(slug: str) -> IntegrationType:
    for integration in INTEGRATION_TYPES:
        if integration.slug == slug.strip().lower():
            return integration
    supported_slugs = " or ".join(integration.slug for integration in INTEGRATION_TYPES)
    raise NotFoundError(
        f"The integration type {sanitize_label(slug, '?')} is not supported. Use {supported_slugs}."
    )
