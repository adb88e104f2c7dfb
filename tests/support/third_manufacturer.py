"""Tidewrack, a fictional manufacturer: everything that a new source must implement.

Its API is one list of pots. Each pot is a set of one device.
"""

from msgspec import Raw, Struct
from pydantic import Field, SecretStr, validator

from app.domain.ids import derive_uuid
from app.domain.model import Device, GearSet
from app.domain.positions import parse_position
from app.integrations.base import (
    EVERY_3_MINUTES,
    Action,
    CredentialProbe,
    FullListConnector,
    IntegrationType,
    build_audit_action,
)
from app.integrations.configs import ActionConfig, SiteAuthConfig, SyncConfig
from app.reconcile.connection import normalize_url
from app.reconcile.request import ActionRole
from app.transport.decoding import decode_record, decode_response
from app.transport.http import ServiceLimits

MANUFACTURER = "Tidewrack"
SOURCE_NAME = "Tidewrack Cloud"
API = ServiceLimits("tidewrack", max_concurrency=2, timeout_seconds=30)


class Auth(SiteAuthConfig):
    cloud_key: SecretStr = Field(..., title="Tidewrack key")


class Address(ActionConfig):
    cloud_url: str = Field(..., title="Tidewrack URL")

    @validator("cloud_url")
    def _validate_url(cls, text):
        return normalize_url(text)


class Settings(Address, SyncConfig):
    pass


class PotHeader(Struct):
    trip: int
    tag: str


class Pot(PotHeader):
    north: float
    east: float
    set_at: int
    lifted_at: int | None = None


class TidewrackClient:
    def __init__(self, run):
        self._run = run
        self._key = Auth.parse_config(run.credentials).cloud_key.get_secret_value()
        self._http = run.create_upstream_client(
            API, SOURCE_NAME, Address.parse_config(run.config).cloud_url
        )

    async def check(self):
        await self.fetch_sets()

    async def fetch_sets(self):
        response = await self._http.send_request("GET", "/pots", token=self._key)
        if response.status != 200:
            raise self._http.build_status_error(response, "cloud_key", "cloud_url")
        return [
            parse_gear_set(raw) for raw in decode_response(response.body, list[Raw], SOURCE_NAME)
        ]


def derive_set_id(trip, tag):
    return derive_uuid(f"{MANUFACTURER} set {trip} {tag}")


def parse_gear_set(raw):
    header = decode_response(bytes(raw), PotHeader, SOURCE_NAME)
    pot = decode_record(raw, Pot)
    set_id = derive_set_id(header.trip, header.tag)
    if pot is None:
        return GearSet(
            set_id,
            MANUFACTURER,
            is_live=True,
            updated=0,
            validation_error="the pot's record is unreadable",
        )
    device = Device(
        derive_uuid(f"{MANUFACTURER} pot {pot.tag}"),
        pot.tag,
        parse_position(pot.north, pot.east),
        pot.set_at,
    )
    return GearSet(
        set_id,
        MANUFACTURER,
        is_live=pot.lifted_at is None,
        updated=pot.lifted_at or pot.set_at,
        devices=(device,),
        hauled=pot.lifted_at,
        has_reported_haul_time=pot.lifted_at is not None,
    )


TYPE = IntegrationType(
    slug="tidewrack",
    name=MANUFACTURER,
    description="Syncs Tidewrack's pots.",
    manufacturer=MANUFACTURER,
    source_name=SOURCE_NAME,
    address_model=Address,
    secret_setting="cloud_key",
    actions=(
        Action(
            "auth",
            ActionRole.AUTH,
            Auth,
            "Check Tidewrack credentials",
            "Calls Tidewrack and each destination.",
        ),
        Action(
            "pull_pots",
            ActionRole.SYNC,
            Settings,
            "Tidewrack sync",
            "Syncs the pots.",
            EVERY_3_MINUTES,
        ),
        build_audit_action("Audit Tidewrack gear"),
    ),
    connector_factory=lambda: FullListConnector(
        MANUFACTURER, lambda run: TidewrackClient(run).fetch_sets()
    ),
    probe_factory=lambda run: [CredentialProbe(SOURCE_NAME, TidewrackClient(run).check)],
)
