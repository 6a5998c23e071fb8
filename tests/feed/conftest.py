import pytest
from structlog.testing import capture_logs


@pytest.fixture
def warnings(monkeypatch):
    """Shortens the waits between connections, and gives the warnings logged so far."""
    monkeypatch.setattr("jetstream_ingest.feed.hosts.backoff", lambda failures, cap: 0.01)
    with capture_logs() as logs:
        yield lambda: "\n".join(
            f"{entry['event']} {entry.get('problem')} in {entry.get('retry_seconds')} s"
            for entry in logs
            if entry["log_level"] == "warning"
        )
