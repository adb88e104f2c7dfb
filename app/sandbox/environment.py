"""All the fake servers behind one URL, configured as two connections."""

import json
import time
from collections import Counter
from collections.abc import Iterable, Sequence

from httpx import Request, Response

from app.sandbox.alert_receiver import FakeAlertReceiver
from app.sandbox.fake_server import (
    DAY,
    FakeServer,
    Position,
    Record,
    TimeSource,
    build_json_response,
)
from app.sandbox.fleet import Fleet
from app.sandbox.gundi import FakePortal, FakePubSub
from app.sandbox.hub import FakeHub
from app.sandbox.site import FakeSite
from app.sandbox.tracker import FakeTracker

SITE_NAMES = ("Buoy Prod", "Buoy Staging")
SYNC_ACTION_IDS = {"rmwhub": "pull_observations", "edgetech": "pull_edgetech_observations"}
_DEFAULT_CIRCUIT_BREAKER_THRESHOLD = 10


class Sandbox:
    """Each fake server under its own path prefix, the fleet, and the fault injection routes."""

    def __init__(
        self,
        url: str,
        sites: Sequence[str] = SITE_NAMES,
        seed: int = 1,
        now: TimeSource = time.time,
    ) -> None:
        self.url = url
        self.now = now
        self.hub = FakeHub(now, "sandbox-hub-key")
        self.tracker = FakeTracker(now)
        self.portal = FakePortal(now)
        self.pubsub = FakePubSub(now)
        self.alert_receiver = FakeAlertReceiver(now)
        self.fleet = Fleet(self.hub, self.tracker, seed)
        self.sites: list[FakeSite] = []
        self.fake_servers: dict[str, FakeServer] = {
            "hub": self.hub,
            "tracker": self.tracker,
            "portal": self.portal,
            "v1": self.pubsub,
            "inbox": self.alert_receiver,
        }
        tokens = {
            "access_token": self.tracker.access_token,
            "refresh_token": self.tracker.refresh_token,
        }
        hub_key = {"api_key": self.hub.api_key}
        self.configs: dict[str, dict[str, Record]] = {
            "rmwhub": {
                "auth": hub_key,
                SYNC_ACTION_IDS["rmwhub"]: {**hub_key, "rmw_url": f"{url}/hub/api/"},
            },
            "edgetech": {
                "auth": {"token_json": json.dumps(tokens), "client_id": self.tracker.client_id},
                SYNC_ACTION_IDS["edgetech"]: {"api_base_url": f"{url}/tracker"},
            },
        }
        self.integration_ids = {
            slug: self.portal.add_integration(slug, slug, configs)
            for slug, configs in self.configs.items()
        }
        self.site_ids: list[str] = []
        self.portal.destinations = dict.fromkeys(self.integration_ids.values(), self.site_ids)
        for name in sites:
            self.add_site(name)

    def add_site(self, name: str) -> FakeSite:
        slug = _slugify(name)
        site = FakeSite(self.now, name, f"sandbox-{slug}-token")
        self.fake_servers[slug] = site
        self.sites.append(site)
        configs = {"auth": {"authentication_type": "token", "token": site.token}}
        base_url = f"{self.get_site_url(site)}/"
        self.site_ids.append(self.portal.add_integration("earth_ranger", name, configs, base_url))
        return site

    def get_site_url(self, site: FakeSite) -> str:
        return f"{self.url}/{_slugify(site.name)}"

    @property
    def write_count(self) -> int:
        return self.hub.write_count + sum(site.write_count for site in self.sites)

    def set_latency_factor(self, latency_factor: float = 1) -> None:
        for fake_server in self.fake_servers.values():
            fake_server.latency_factor = latency_factor

    async def serve_request(self, request: Request) -> Response:
        prefix, _, path = request.url.path.lstrip("/").partition("/")
        if prefix in self.fake_servers:
            return await self.fake_servers[prefix].serve_request(request, path)
        match request.method, prefix, path:
            case "GET", "", "":
                return build_json_response(
                    200,
                    {
                        "in_water": len(self.fleet.deployed_trawls),
                        "disagreements": self.find_mismatches(),
                    },
                )
            case "POST", "plant", "ghost":
                return build_json_response(200, {"set_id": self.insert_orphaned_set()})
            case "POST", "plant", "missing":
                if not self.sites[0].list_live_sets():
                    detail = f"{self.sites[0].name} has no live set to delete. Run a sync first."
                    return build_json_response(409, {"detail": detail})
                return build_json_response(200, {"set_id": self.delete_live_set()})
            case "POST", "plant", "outage" | "hang" | "ineffective":
                site_name = request.url.params.get("site", self.sites[0].name)
                return self._inject_site_fault(site_name, path)
            case "DELETE", "plant", "outage" | "hang" | "ineffective":
                for site in self.sites:
                    site.clear_faults()
                    site.ignores_writes = False
                return build_json_response(200, {"detail": "Cleared the faults of every site."})
            case "POST", "plant", "flip" | "empty":
                source_name = request.url.params.get("source", "rmwhub").strip().lower()
                return self._inject_source_fault(source_name, path)
            case "DELETE", "plant", "flip" | "empty":
                self.hub.serve_current()
                self.tracker.serve_current()
                return build_json_response(200, {"detail": "Cleared the faults of both sources."})
        detail = (
            "POST to /plant/ghost, missing, outage, hang, ineffective, flip or empty. "
            "DELETE ends the last five."
        )
        return build_json_response(404, {"detail": detail})

    def _inject_site_fault(self, name: str, fault: str) -> Response:
        sites = {_slugify(site.name): site for site in self.sites}
        site = sites.get(_slugify(name))
        if site is None:
            return build_json_response(
                400, {"detail": f"There is no site {name!r}. Name {' or '.join(sites)}."}
            )
        if fault == "hang":
            site.hang_requests()
        elif fault == "ineffective":
            site.ignores_writes = True
        else:
            site.inject_fault(response=503)
        return build_json_response(200, {"site": site.name})

    def _inject_source_fault(self, name: str, fault: str) -> Response:
        if name not in SYNC_ACTION_IDS:
            return build_json_response(
                400,
                {"detail": f"There is no source {name!r}. Name {' or '.join(SYNC_ACTION_IDS)}."},
            )
        source = self.hub if name == "rmwhub" else self.tracker
        if fault == "empty":
            source.serve_nothing()
            return build_json_response(200, {"source": name})
        live_count = sum(trawl.manufacturer.lower() == name for trawl in self.fleet.deployed_trawls)
        if live_count <= _DEFAULT_CIRCUIT_BREAKER_THRESHOLD:
            detail = (
                f"{name} has {live_count} live sets, too few to trip the circuit breaker. "
                "Start the sandbox with more --sets."
            )
            return build_json_response(409, {"detail": detail})
        source.report_all_hauled()
        return build_json_response(200, {"source": name, "flipped": live_count})

    def insert_orphaned_set(self) -> str:
        """Insert on the first site a set that the hub has no record of, and return its ID."""
        devices = []
        for position in self.fleet.generate_positions(2):
            device_id = self.fleet.generate_id()
            devices.append((device_id, device_id, position))
        deployed = self.now() - 3 * DAY
        set_id = self.fleet.generate_id()
        self.sites[0].store.insert_set("RMWHub", devices, deployed, set_id=set_id)
        return set_id

    def delete_live_set(self) -> str:
        """Delete a live set from the first site, preferably a deployed trawl, and return its ID."""
        fleet_positions = [sorted(trawl.positions) for trawl in self.fleet.deployed_trawls]
        deleted_set = max(
            self.sites[0].list_live_sets(),
            key=lambda subject: (subject.positions in fleet_positions, len(subject.links) == 2),
        )
        self.sites[0].store.delete_set(deleted_set)
        return deleted_set.id

    def find_mismatches(self) -> list[str]:
        """Describe how each site, and the uploads on the hub, differ from the deployed fleet."""
        fleet_sets = [(trawl.manufacturer, trawl.positions) for trawl in self.fleet.deployed_trawls]
        mismatches = []
        for site in self.sites:
            site_sets = [(gear.manufacturer, gear.positions) for gear in site.list_live_sets()]
            mismatches.append(_describe_mismatch(site.name, fleet_sets, site_sets))
        expected_uploads = [gear for gear in fleet_sets if gear[0] == "EdgeTech"]
        uploads = [
            ("EdgeTech", [(trap["latitude"], trap["longitude"]) for trap in record["traps"]])
            for record in self.hub.own_sets.values()
            if any(trap["status"] == "deployed" for trap in record["traps"])
        ]
        mismatches.append(_describe_mismatch("RMW Hub", expected_uploads, uploads))
        return [mismatch for mismatch in mismatches if mismatch]

    def build_environment(self) -> dict[str, str]:
        """The variables that point a service at this sandbox's portal."""
        return {
            "GUNDI_API_BASE_URL": f"{self.url}/portal",
            "SENSORS_API_BASE_URL": f"{self.url}/portal",
            "KEYCLOAK_ISSUER": f"{self.url}/portal/realm",
            "KEYCLOAK_CLIENT_ID": "gearsync",
            "KEYCLOAK_CLIENT_SECRET": self.portal.client_secret,
            "GCP_PROJECT_ID": "sandbox",
            "PUBSUB_EMULATOR_HOST": self.url.removeprefix("http://"),
            "EDGETECH_TOKEN_URL": f"{self.url}/tracker/oauth/token",
        }

    def render_connections_file(self) -> str:
        """The same two connections as TOML."""
        lines = []
        for slug, configs in self.configs.items():
            settings = {
                "name": slug,
                "type": slug,
                **configs["auth"],
                **configs[SYNC_ACTION_IDS[slug]],
            }
            lines += ["[[connection]]", *_format_toml_pairs(settings)]
            for site in self.sites:
                lines += [
                    "[[connection.site]]",
                    *_format_toml_pairs(
                        {"name": site.name, "url": self.get_site_url(site), "token": site.token}
                    ),
                ]
        return "\n".join(lines)


def _slugify(name: str) -> str:
    return "-".join(name.lower().split())


def _format_toml_pairs(table: Record) -> list[str]:
    return [*(f"{key} = {json.dumps(value)}" for key, value in table.items()), ""]


def _describe_mismatch(
    name: str,
    expected: Iterable[tuple[str, list[Position]]],
    actual: Iterable[tuple[str, list[Position]]],
) -> str | None:
    expected_counts = _count_sets(expected)
    actual_counts = _count_sets(actual)
    if expected_counts == actual_counts:
        return None
    missing_count = (expected_counts - actual_counts).total()
    extra_count = (actual_counts - expected_counts).total()
    return (
        f"{name} lacks {missing_count} deployed sets, and shows {extra_count} that are not deployed"
    )


def _count_sets(sets: Iterable[tuple[str, list[Position]]]) -> Counter[tuple[object, ...]]:
    return Counter((manufacturer, *sorted(positions)) for manufacturer, positions in sets)
