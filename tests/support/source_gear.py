"""One trawl that a test deploys, moves and hauls in the same way on either source."""

from app.sandbox.fake_server import format_timestamp
from app.sandbox.tracker import USER_ID
from tests.support.harness import HOUR, MINUTE, generate_id

MAINE = [(43.5, -69.5), (43.51, -69.5)]
CALIFORNIA = [(37.5, -123.0), (37.51, -123.0)]


class SourceGear:
    def __init__(self, harness, positions=MAINE, age_seconds=5 * HOUR, owner=None):
        """`owner` is a vessel ID on the hub, and a user ID in Trap Tracker."""
        self._harness = harness
        self._is_on_hub = harness.kind == "rmwhub"
        self.positions = list(positions)
        self.serial = generate_id()[:8].upper()
        deployed = harness.get_time_ago(age_seconds)
        if self._is_on_hub:
            self.record = harness.hub.deploy_set(positions, deployed, deployed)
            self.record["vessel_id"] = owner or "sandbox-vessel"
            for trap in self.record["traps"]:
                trap["serial_number"] = self.serial
            harness.hub.publish_set(self.record, deployed)
        else:
            self.record = harness.create_unit(self.serial, owner or USER_ID)
            harness.tracker.deploy_unit(self.record, deployed, *positions, reported=deployed)

    def redeploy(self, positions):
        """Deploy the same devices again, ten minutes from now."""
        harness = self._harness
        harness.advance_clock(10 * MINUTE)
        self.positions = list(positions)
        deployed = harness.get_time_ago(MINUTE)
        if not self._is_on_hub:
            harness.tracker.deploy_unit(self.record, deployed, *positions)
            return
        for trap, (latitude, longitude) in zip(self.record["traps"], positions, strict=True):
            trap.update(
                status="deployed",
                retrieved_datetime_utc=None,
                deploy_datetime_utc=format_timestamp(deployed),
                latitude=latitude,
                longitude=longitude,
            )
        harness.hub.publish_set(self.record)

    def move(self, degrees_north):
        """Move the first device, with no new deploy time."""
        self._harness.advance_clock(MINUTE)
        latitude, longitude = self.positions[0]
        self.positions[0] = latitude + degrees_north, longitude
        if self._is_on_hub:
            self.record["traps"][0]["latitude"] = self.positions[0][0]
            self._harness.hub.publish_set(self.record)
        else:
            self._harness.tracker.update_unit(self.record, latDeg=self.positions[0][0])

    def add_device(self, position):
        """Add a second end to a set that has one device."""
        self._harness.advance_clock(MINUTE)
        self.positions.append(position)
        latitude, longitude = position
        if self._is_on_hub:
            fields = {"trap_id": generate_id(), "latitude": latitude, "longitude": longitude}
            self.record["traps"].append(self.record["traps"][0] | fields | {"sequence": 2})
            self._harness.hub.publish_set(self.record)
        else:
            self._harness.tracker.update_unit(self.record, endLatDeg=latitude, endLonDeg=longitude)

    def haul(self):
        harness = self._harness
        harness.advance_clock(MINUTE)
        haul_time = harness.get_time_ago(20)
        if self._is_on_hub:
            harness.hub.retrieve_set(self.record, haul_time)
        else:
            harness.tracker.retrieve_unit(self.record, haul_time, (44.0, -68.0))

    def haul_without_time(self):
        self._harness.advance_clock(1)
        if self._is_on_hub:
            for trap in self.record["traps"]:
                trap["status"] = "retrieved"
            self._harness.hub.publish_set(self.record)
        else:
            self._harness.tracker.update_unit(self.record, isDeployed=False)

    def undo_haul(self, deployed):
        """Report the same deployment as live again."""
        harness = self._harness
        harness.advance_clock(MINUTE)
        if self._is_on_hub:
            for trap in self.record["traps"]:
                trap.update(status="deployed", retrieved_datetime_utc=None)
            harness.hub.publish_set(self.record)
        else:
            harness.tracker.deploy_unit(self.record, deployed, *self.positions)

    def delete_record(self):
        if self._is_on_hub:
            self._harness.hub.delete_set(self.record)
        else:
            self._harness.tracker.rows.remove(self.record)
