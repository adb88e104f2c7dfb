from app.actions.operations.override import CreateOverrideRequest, create_override


async def create_named_override(harness, mode, set_name):
    request = CreateOverrideRequest(
        connection_id=harness.sandbox.integration_ids[harness.kind],
        set_name=set_name,
        mode=mode,
        reason="confirmed by phone",
    )
    return await create_override(harness.runner, request, "ana")
