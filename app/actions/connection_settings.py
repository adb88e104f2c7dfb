"""Reads from a connection's saved configuration what monitoring needs to know of it."""

from app.actions import admission
from app.actions.connection_catalog import fetch_connection
from app.actions.connections_file import FileDirectory
from app.errors import ConfigurationError
from app.integrations.base import IntegrationType
from app.integrations.configs import ScheduledActionConfig
from app.integrations.registry import get_integration_type
from app.monitoring.record_updates import ConnectionSettings
from app.reconcile.connection import Connection, ConnectionDirectory
from app.reconcile.request import ActionRole, SyncRequest
from app.settings import Settings
from app.transport.deadline import Clock


class ConnectionSettingsSource:
    """The `SettingsSource` of the file of connections or the portal."""

    def __init__(self, directory: ConnectionDirectory, settings: Settings, clock: Clock) -> None:
        self._directory = directory
        self._settings = settings
        self._clock = clock
        self._file = directory if isinstance(directory, FileDirectory) else None
        self.file_path = str(self._file.path.resolve()) if self._file else ""

    def list_connection_ids(self) -> list[str]:
        if self._file:
            return self._file.list_names()
        return self._settings.monitored_integration_ids

    async def fetch_settings(self, connection_id: str) -> ConnectionSettings:
        connection = await fetch_connection(self._directory, connection_id, self._clock)
        return self.read_settings(connection)

    def read_settings(self, connection: Connection) -> ConnectionSettings:
        """A run's `config_overrides` are left out, since the next run may not have them."""
        integration = get_integration_type(connection.type)
        configs = admission.build_run_configs(connection, integration, SyncRequest(connection.id))
        is_dry_run = ScheduledActionConfig.parse_config(configs.sync).dry_run
        return ConnectionSettings(
            name=connection.name,
            type=integration.slug,
            crontab=connection.schedule or integration.get_action(ActionRole.SYNC).crontab,
            is_idle=admission.get_pause_reason(connection, integration, configs) is not None,
            has_sites=bool(connection.sites),
            is_dry_run=is_dry_run or self._settings.dry_run,
            has_daily_sync=_has_daily_sync(connection, integration),
        )


def _has_daily_sync(connection: Connection, integration: IntegrationType) -> bool:
    if all(action.role is not ActionRole.DAILY for action in integration.actions):
        return False
    request = SyncRequest(connection.id, role=ActionRole.DAILY)
    try:
        configs = admission.build_run_configs(connection, integration, request)
        return admission.get_pause_reason(connection, integration, configs) is None
    except ConfigurationError:  # it is not known to be off, and its runs fail
        return True
