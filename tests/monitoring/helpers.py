async def get_status(harness):
    return await harness.runner.status_store.get_status(harness.clock.now())


async def get_connection(harness):
    (connection,) = (await get_status(harness)).connections
    return connection


async def get_target(harness, name="Buoy Prod"):
    destinations = (await get_connection(harness)).destinations
    return next(target for target in destinations if target.name == name)


async def get_codes(harness):
    return (await get_connection(harness)).condition_codes


async def is_fresh(harness):
    return await harness.runner.status_store.is_fresh(harness.clock.now())


async def run_watchdog(harness):
    await harness.runner.monitor.watchdog.check_between_runs()


def get_commands(subject):
    return {advice.kind: advice.command for advice in subject.advice}


def get_portal_integration(harness):
    return harness.sandbox.portal.integrations[harness.sandbox.integration_ids[harness.kind]]


def get_alert_url(sandbox):
    return f"{sandbox.url.replace('http', 'json')}/inbox/alerts"
