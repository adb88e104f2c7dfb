"""The reconcile loop and its write queue, driven by a target whose plans the test chooses."""

import asyncio
import math
from copy import replace

import anyio
import pytest

from app.domain.issues import Issue, IssueCode
from app.domain.model import Change, ChangeType
from app.domain.reasons import Reason, UnverifiedReason
from app.errors import CredentialsRejectedError, LeaseUnavailableError, UnavailableError
from app.reconcile.blocked import ApprovedChanges, BlockedChangeStore, CircuitBreaker
from app.reconcile.loop import MAX_PASSES, reconcile_target
from app.reconcile.plan import Plan
from app.reconcile.queries import FetchChanges, FetchHistory, FetchSets
from app.reconcile.request import ActionRole, DryRunRequest, SyncRequest
from app.reconcile.results import WriteOutcome, WriteResult
from app.reconcile.target_lease import TargetLease
from app.transport.deadline import Deadline
from tests.support.client_harness import open_client_harness
from tests.support.factories import NOW, build_device, build_live_set
from tests.support.harness import wait_until

SCHEDULED_SYNC = SyncRequest("maine", is_scheduled=True)


def build_change(set_id, change_type=ChangeType.DEPLOY, device_id=None):
    gear = build_live_set(set_id, build_device(device_id or f"{set_id}-trap"))
    return Change(change_type, Reason.NEW, gear)


def build_hauls(count):
    return [build_change(f"haul-{index}", ChangeType.HAUL) for index in range(count)]


class ScriptedTarget:
    """Returns `plans` in turn, and then repeats the last. `events` records what the loop did."""

    name = "Site"
    url = "https://site.test"
    is_site = True
    is_regional = False
    max_concurrency = 2

    def __init__(self, *plans):
        self.plans = list(plans)
        self.events = []
        self.lease = None
        self.hanging_ids = set()
        self.write_errors = {}
        self.read_errors = {}

    @property
    def written_ids(self):
        return [value for name, value in self.events if name == "write"]

    async def run_queries(self, queries):
        (query,) = queries
        self.events.append((type(query).__name__, self.lease.is_acquired))
        if type(query) in self.read_errors:
            raise self.read_errors[type(query)]

    def take_snapshots(self):
        yield None

    def build_plan(self, snapshot):
        return self.plans.pop(0) if len(self.plans) > 1 else self.plans[0]

    def record_plan(self, plan):
        return plan

    async def prepare_changes(self, changes, lease):
        return [[change] for change in changes]

    async def apply_changes(self, group, lease):
        (change,) = group
        self.events.append(("write", change.gear.id))
        await wait_until(lambda: change.gear.id not in self.hanging_ids)
        error = self.write_errors.get(change.gear.id)
        outcome = WriteOutcome.REJECTED if error else WriteOutcome.ACCEPTED
        yield WriteResult(change, outcome, NOW, None, change.gear, error=error)

    async def save_state(self, lease):
        pass

    def add_result_details(self, result):
        return result


class SlowTarget(ScriptedTarget):
    """Never finishes a fetch of over 50 sets, and fails after `fetch_count` smaller ones."""

    def __init__(self, changes, fetch_count):
        super().__init__()
        self.changes = changes
        self.fetch_count = fetch_count
        self.read_ids = set()

    async def run_queries(self, queries):
        (query,) = queries
        if not isinstance(query, FetchSets):
            return
        await anyio.sleep(math.inf if len(query.set_ids) > 50 else 0.05)
        if self.fetch_count == 0:
            raise UnavailableError("HTTP 500")
        self.fetch_count -= 1
        self.read_ids |= query.set_ids

    def build_plan(self, snapshot):
        unread_ids = frozenset(change.gear.id for change in self.changes) - self.read_ids
        return Plan(self.changes, queries=frozenset([FetchSets(unread_ids)] if unread_ids else []))


class NullRecorder:
    def record_planned_count(self, count):
        pass

    def begin_writes(self):
        pass

    def record_write(self, write):
        pass


@pytest.fixture
async def reconcile(tmp_path):
    async with open_client_harness(tmp_path) as client_harness:

        async def run_loop(target, request=SCHEDULED_SYNC, timeout_seconds=None):
            run = replace(client_harness.build_run_context(), request=request)
            if timeout_seconds:
                run = replace(run, deadline=Deadline(timeout_seconds, run.deadline.clock))
            target.lease = TargetLease(run, target.url)
            blocked_store = BlockedChangeStore(run.store, "maine")
            breaker = CircuitBreaker(blocked_store, request, [target], 10, ApprovedChanges())
            return await reconcile_target(target, target.lease, breaker, NullRecorder(), run)

        yield run_loop


async def request_reread(reconcile):
    result = await reconcile(ScriptedTarget(Plan()))
    assert isinstance(result.errors[0], LeaseUnavailableError)


async def test_sets_are_fetched_before_their_changes_are_written(reconcile):
    deploy = build_change("one")
    unread_plan = Plan([deploy], queries=frozenset([FetchSets(frozenset(["one"]))]))
    target = ScriptedTarget(unread_plan, Plan([deploy]))

    await reconcile(target)

    assert target.events == [("FetchChanges", True), ("FetchSets", True), ("write", "one")]


async def test_deploy_is_written_before_a_backlog_of_hauls_is_fetched(reconcile):
    hauls = build_hauls(100)
    changes = [*hauls, build_change("new")]
    backlog_query = FetchSets(frozenset(haul.gear.id for haul in hauls))
    target = ScriptedTarget(Plan(changes, queries=frozenset([backlog_query])), Plan(changes))

    await reconcile(target)

    assert target.written_ids[0] == "new"
    assert len(target.written_ids) == 101


@pytest.mark.parametrize("change_type", [ChangeType.DEPLOY, ChangeType.HAUL])
async def test_backlog_too_slow_to_fetch_in_one_run_is_written_in_batches(reconcile, change_type):
    changes = [build_change(f"set-{index}", change_type) for index in range(200)]
    target = SlowTarget(changes, fetch_count=1)

    result = await reconcile(target, timeout_seconds=2)

    assert target.written_ids
    assert target.read_ids.issuperset(target.written_ids)
    assert result.pending_write_count == 200 - len(target.written_ids)


async def test_deploys_that_have_been_read_do_not_wait_for_the_rest_of_a_backlog(reconcile):
    deploys = [build_change(f"set-{index}") for index in range(100)]
    backlog_query = FetchSets(frozenset(deploy.gear.id for deploy in deploys[1:]))
    target = ScriptedTarget(Plan(deploys, queries=frozenset([backlog_query])))
    target.read_errors[FetchSets] = UnavailableError("HTTP 500")

    await reconcile(target)

    assert target.written_ids == ["set-0"]


async def test_unverified_backlog_is_not_written_in_batches(reconcile):
    reason = UnverifiedReason.NO_HAUL_TIME
    hauls = [replace(haul, unverified_reason=reason) for haul in build_hauls(200)]
    target = SlowTarget(hauls, fetch_count=math.inf)

    result = await reconcile(target, timeout_seconds=2)

    assert target.written_ids == []
    assert result.blocked_set_count == 200


async def test_history_is_read_after_the_writes_and_without_the_lease(reconcile):
    first_plan = Plan([build_change("one")], queries=frozenset([FetchHistory()]))
    target = ScriptedTarget(first_plan, Plan())

    await reconcile(target)

    assert target.events == [("FetchChanges", True), ("write", "one"), ("FetchHistory", False)]


async def test_change_found_in_history_is_checked_under_a_new_lease(reconcile):
    target = ScriptedTarget(Plan(queries=frozenset([FetchHistory()])), Plan([build_change("late")]))

    await reconcile(target)

    assert target.events[1:] == [("FetchHistory", False), ("FetchChanges", True), ("write", "late")]


async def test_daily_sync_lists_without_the_lease(reconcile):
    target = ScriptedTarget(Plan([build_change("one")]))

    await reconcile(target, SyncRequest("maine", is_scheduled=True, role=ActionRole.DAILY))

    assert target.events == [("FetchChanges", False), ("FetchChanges", True), ("write", "one")]


async def test_loop_ends_with_an_error_when_queries_never_end(reconcile):
    target = ScriptedTarget(
        Plan([build_change("one")], queries=frozenset([FetchSets(frozenset())]))
    )

    result = await reconcile(target)

    assert len(target.events) == MAX_PASSES
    assert f"after {MAX_PASSES} passes" in result.error_message
    assert not result.has_snapshot


async def test_warning_of_an_earlier_pass_is_kept(reconcile):
    warning = Issue(IssueCode.DELETED_WHILE_DEPLOYED, "SN1")
    target = ScriptedTarget(Plan(issues=[warning], queries=frozenset([FetchHistory()])), Plan())

    result = await reconcile(target)

    assert result.warnings == [warning]


async def test_failed_change_is_not_sent_again_by_a_later_pass(reconcile):
    deploy = build_change("one")
    target = ScriptedTarget(Plan([deploy], queries=frozenset([FetchHistory()])), Plan([deploy]))
    target.write_errors["one"] = UnavailableError("HTTP 500")

    result = await reconcile(target)

    assert target.written_ids == ["one"]
    assert result.pending_write_count == 1


async def test_rejected_credentials_stop_the_queue(reconcile):
    target = ScriptedTarget(Plan(build_hauls(10)))
    target.write_errors["haul-0"] = CredentialsRejectedError("HTTP 401")

    result = await reconcile(target)

    assert len(target.written_ids) == target.max_concurrency
    assert result.pending_write_count == 9


async def test_failed_read_keeps_the_earlier_writes_in_the_result(reconcile):
    target = ScriptedTarget(Plan([build_change("one")], queries=frozenset([FetchHistory()])))
    target.read_errors[FetchHistory] = UnavailableError("HTTP 500")

    result = await reconcile(target)

    assert result.counts["deployed"] == 1
    assert result.error_message == "HTTP 500"


async def test_lease_is_released_after_a_failed_read(reconcile):
    failing_target = ScriptedTarget(Plan())
    failing_target.read_errors[FetchChanges] = UnavailableError("HTTP 500")
    await reconcile(failing_target)

    result = await reconcile(ScriptedTarget(Plan()))

    assert result.errors == []


async def test_dry_run_reports_changes_and_writes_nothing(reconcile):
    target = ScriptedTarget(Plan([build_change("one")]))

    result = await reconcile(target, DryRunRequest("maine"))

    assert result.counts["deployed"] == 1
    assert target.written_ids == []


async def test_reread_replaces_queued_changes_while_a_write_hangs(reconcile):
    hauls = build_hauls(4)
    target = ScriptedTarget(Plan(hauls), Plan([build_change("new"), *hauls[:3]]))
    target.hanging_ids = {"haul-0", "haul-1"}
    holder = asyncio.create_task(reconcile(target))
    await wait_until(lambda: len(target.written_ids) == 2)

    await request_reread(reconcile)
    await wait_until(lambda: target.events.count(("FetchChanges", True)) == 2)
    await anyio.sleep(0.1)
    target.hanging_ids = {"haul-0"}
    await wait_until(lambda: "haul-2" in target.written_ids)
    target.hanging_ids = set()
    await holder

    assert target.written_ids == ["haul-0", "haul-1", "new", "haul-2"]


async def test_change_waits_for_a_write_in_flight_on_its_device(reconcile):
    haul = build_change("old", ChangeType.HAUL, device_id="trap")
    second_plan = Plan([haul, build_change("successor", device_id="trap"), build_change("other")])
    target = ScriptedTarget(Plan([haul]), second_plan)
    target.hanging_ids = {"old"}
    holder = asyncio.create_task(reconcile(target))
    await wait_until(lambda: target.written_ids)

    await request_reread(reconcile)
    await wait_until(lambda: "other" in target.written_ids)
    written_while_hanging = target.written_ids
    target.hanging_ids = set()
    await holder

    assert written_while_hanging == ["old", "other"]
    assert target.written_ids == ["old", "other", "successor"]


async def test_idle_holder_serves_exactly_one_reread_request(reconcile):
    class ContendedTarget(ScriptedTarget):
        async def run_queries(self, queries):
            await super().run_queries(queries)
            await asyncio.create_task(request_reread(reconcile))

    target = ContendedTarget(Plan())

    await reconcile(target)

    assert target.events == [("FetchChanges", True), ("FetchChanges", True)]


async def test_request_left_before_the_lease_was_acquired_causes_no_reread(reconcile):
    class ContendedTarget(ScriptedTarget):
        async def save_state(self, lease):
            await asyncio.create_task(request_reread(reconcile))

    await reconcile(ContendedTarget(Plan()))
    target = ScriptedTarget(Plan())

    await reconcile(target)

    assert target.events == [("FetchChanges", True)]
