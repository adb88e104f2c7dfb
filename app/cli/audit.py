"""The audit command. It prints what was not compared, then each type of finding and its remedy."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Annotated

import typer

from app.actions.operations.audit import AUDIT, AuditRequest
from app.cli.files import require_writable, write_private_file
from app.cli.options import (
    ConfigOption,
    ConnectionOption,
    IntegrationsOption,
    JsonOption,
    UrlOption,
    create_typer,
)
from app.cli.output import (
    EXIT_DIFFERENCES,
    EXIT_FAILURE,
    EXIT_OK,
    format_set_label,
    print_json,
    print_omitted_count,
    print_text,
)
from app.cli.session import CliSession
from app.console.page import render_audit_page
from app.reports.audit import Audit
from app.reports.findings import Finding
from app.reports.geojson import encode_geojson

_MAX_FINDINGS_PER_TYPE = 20

cli = create_typer()


@cli.command()
def run_audit_command(
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a page with a map.")
    ] = None,
    geojson: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the same as GeoJSON.")
    ] = None,
    url: UrlOption = None,
    config: ConfigOption = None,
    integration: IntegrationsOption = None,
    connection: ConnectionOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compare the sources, the sites and the hub.

    It changes nothing.
    """
    session = CliSession(config, integration, connection, as_json, url)
    session.run_and_exit(run_audit, html, geojson)


async def run_audit(
    session: CliSession, html: Path | None, geojson: Path | None, with_remedies: bool = True
) -> int:
    for output_path in filter(None, (html, geojson)):
        require_writable(output_path)
    request = AuditRequest(
        integration_ids=tuple(session.selected_keys), include_live_sets=bool(html or geojson)
    )
    audits = (await session.call(AUDIT, request)).audits

    if html:
        write_private_file(html, render_audit_page(audits).encode())
    if geojson:
        write_private_file(geojson, encode_geojson(audits))

    if session.as_json:
        print_json({"connections": [audit.build_report() for audit in audits]})
    else:
        _print_audits(session, audits, with_remedies)
    for path, label in ((html, "The audit page"), (geojson, "The GeoJSON")):
        if path:
            print_text(f"{label} is at {path.resolve()}", stderr=session.as_json)

    if any(audit.incomplete_reasons for audit in audits):
        return EXIT_FAILURE
    return EXIT_DIFFERENCES if any(audit.difference_count for audit in audits) else EXIT_OK


def _print_audits(session: CliSession, audits: Sequence[Audit], with_remedies: bool) -> None:
    incomplete_reasons = [reason for audit in audits for reason in audit.incomplete_reasons]
    for reason in incomplete_reasons:
        print_text(reason, "red")
    if incomplete_reasons:
        print_text()

    for audit in audits:
        _print_summary(audit)
        for _, group in groupby(audit.findings, key=lambda finding: finding.type):
            findings = list(group)
            _print_findings(findings)
            if with_remedies:
                _print_remedies(session, audit, findings[:_MAX_FINDINGS_PER_TYPE])
            print_text()


def _print_summary(audit: Audit) -> None:
    if not audit.compared_targets:
        summary = "nothing was compared"
    elif audit.is_complete:
        summary = f"live sets: {audit.live_set_count:,}; differences: {audit.difference_count:,}"
    else:
        summary = f"INCOMPLETE; differences in what was read: {audit.difference_count:,}"
    print_text(f"{audit.connection_name}: {summary}", "bold")

    if audit.pause_reason:
        print_text(f"Scheduled runs do not update its gear: {audit.pause_reason}.", "yellow")
    if audit.compared_targets:
        names = dict.fromkeys([audit.source_name, *audit.compared_targets])
        print_text(f"Compared: {', '.join(names)}")
    print_text()


def _print_findings(findings: Sequence[Finding]) -> None:
    finding_type = findings[0].type
    suffix = "" if finding_type.is_difference else " (not counted as differences)"
    print_text(f"{finding_type.title_text}: {len(findings):,}{suffix}", "bold")
    for finding in findings[:_MAX_FINDINGS_PER_TYPE]:
        location = ", ".join(finding.target_names) or "At the source"
        print_text(format_set_label(finding.name, finding.serials), indent=2)
        print_text(f"{location}: {finding.detail}", indent=4)
    print_omitted_count(len(findings), _MAX_FINDINGS_PER_TYPE)


def _print_remedies(session: CliSession, audit: Audit, findings: Sequence[Finding]) -> None:
    commands_by_advice: dict[str, list[str]] = {}
    for remedy in dict.fromkeys(map(audit.get_remedy, findings)):
        commands_by_advice.setdefault(remedy.advice, []).append(remedy.command)

    for advice, commands in commands_by_advice.items():
        print_text(advice, indent=2)
        session.suggest_command(commands[0])
        if len(commands) > 1:
            print_text("That is for the first. --json and --html give each command.", indent=2)
