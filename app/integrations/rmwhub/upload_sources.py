"""Which of a connection's sites upload to the hub."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from app.domain.routing import normalize_site_name
from app.errors import ConfigurationError
from app.integrations.earthranger.site import Site, is_test_site
from app.reconcile.connection import Destination


@dataclass(frozen=True)
class UploadSettings:
    is_enabled: bool
    upload_from: Sequence[str]
    is_production_hub: bool


class UploadSources:
    """The sites that upload, and those that are left out."""

    def __init__(
        self, settings: UploadSettings, destinations: Sequence[Destination], sites: Sequence[Site]
    ) -> None:
        self._settings = settings
        self._destination_names = [destination.name for destination in destinations]
        self._selected_names = _select_names(settings, self._destination_names)
        self.sites = [site for site in sites if site.name in self._selected_names]
        self._omitted_sites = [site for site in sites if site not in self.sites]

    def validate(self) -> None:
        check_upload_from(self._settings.upload_from, self._destination_names)
        if self._selected_names and not self.sites:
            raise ConfigurationError(
                f"Every site that uploads is disabled: {', '.join(self._selected_names)}. "
                "Enable one, or change upload_from."
            )

    def list_notes(self) -> list[str]:
        if not self._settings.is_enabled:
            return ["upload is false, so only earlier uploads that are still live are checked."]
        if self._settings.upload_from:
            cause = "upload_from leaves it out"
        elif self.sites:
            cause = "it is a test site, and the connection has a production site"
        else:
            cause = "it is a test site, and rmw_url is the production hub"
        return [f"{site.name} does not upload, as {cause}." for site in self._omitted_sites]

    def build_omitted_site_errors(
        self, orphan_sites: Sequence[str], site_urls: Mapping[str, str]
    ) -> list[ConfigurationError]:
        """`orphan_sites` names the last site of each orphaned upload. `site_urls` is by name."""
        if self._settings.upload_from or not self._settings.is_enabled:
            return []
        errors = []
        for site in self._omitted_sites:
            set_count = sum(
                name == site.name or site_urls.get(name) == site.url for name in orphan_sites
            )
            if set_count:
                message = (
                    f"{site.name} does not upload by default, as it is named like a test site, but "
                    f"the hub still has live sets from it ({set_count:,}). Set upload_from: with "
                    f"{site.name} to keep them current, or without it, and then remove them with "
                    "`gearsync haul --ghosts`."
                )
                errors.append(ConfigurationError(message))
        return errors


def check_upload_from(upload_from: Sequence[str], site_names: Sequence[str]) -> None:
    """Raise ConfigurationError if `upload_from` has a name that is not in `site_names`."""
    known_names = set(map(normalize_site_name, site_names))
    unknown_names = [name for name in upload_from if normalize_site_name(name) not in known_names]
    if unknown_names:
        raise ConfigurationError(
            f"upload_from names {', '.join(unknown_names)}, but the destinations are "
            f"{', '.join(site_names)}. Correct it."
        )


def _select_names(settings: UploadSettings, site_names: list[str]) -> list[str]:
    if settings.upload_from:
        listed_names = set(map(normalize_site_name, settings.upload_from))
        return [name for name in site_names if normalize_site_name(name) in listed_names]
    real_names = [name for name in site_names if not is_test_site(name)]
    if real_names or settings.is_production_hub:
        return real_names
    return site_names
