"""The index of ledger sets that may be one deployment."""

from unittest.mock import AsyncMock

from app.domain.model import Device, GearSet
from app.integrations.rmwhub.upload_duplicates import DuplicateIndex


class StaticSets(dict):
    def get_changed_ids(self, _):
        return list(self)


async def test_sets_without_serials_are_not_indexed():
    def build_set(set_id, serial):
        device = Device(set_id, None, (43.0, -69.0), None, serial=serial)
        return GearSet(set_id, "EdgeTech", is_live=True, updated=0, devices=(device,))

    sets = [build_set("a", None), build_set("b", "88CE99"), build_set("c", None)]
    index = DuplicateIndex()

    await index.add_sets(StaticSets({gear.id: gear for gear in sets}), AsyncMock())

    assert index.find_similar_ids(build_set("d", None)) == set()
    assert index.find_similar_ids(build_set("d", "88CE99")) == {"b"}
