"""The Prometheus counters and histograms of one process."""

from prometheus_client import CollectorRegistry, Counter, Histogram

CONNECTION_LABELS = ("id", "connection")
TARGET_LABELS = (*CONNECTION_LABELS, "destination")


class Metrics:
    """Each has the labels of the gauges, so that a query can join them."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.runs = Counter(
            "gearsync_runs",
            "Runs, by outcome",
            [*CONNECTION_LABELS, "action", "outcome"],
            registry=self.registry,
        )
        self.run_seconds = Histogram(
            "gearsync_run_seconds",
            "The duration of runs",
            [*CONNECTION_LABELS, "action"],
            buckets=(0.5, 1, 2.5, 5, 15, 60, 180, 270),
            registry=self.registry,
        )
        self.changes_applied = Counter(
            "gearsync_steps",
            "Changes that were applied",
            [*TARGET_LABELS, "step"],
            registry=self.registry,
        )
        self.changes_planned = Counter(
            "gearsync_steps_planned",
            "Changes that were planned",
            TARGET_LABELS,
            registry=self.registry,
        )
        self.requests = Counter(
            "gearsync_upstream_requests",
            "Requests to other services",
            ["service", "status"],
            registry=self.registry,
        )
        self.lag_seconds = Histogram(
            "gearsync_chart_lag_seconds",
            "The time from a change at the source to its write, without first fills",
            TARGET_LABELS,
            buckets=(30, 60, 120, 180, 300, 600, 1800, 3600, 21600, 86400),
            registry=self.registry,
        )
