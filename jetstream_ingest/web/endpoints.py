"""The HTTP endpoints."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from jetstream_ingest.archive.catalog import Archive
from jetstream_ingest.clickhouse.client import ClickHouse
from jetstream_ingest.daemon.vitals import Vitals
from jetstream_ingest.errors import IngestError
from jetstream_ingest.logs import log
from jetstream_ingest.settings import Settings
from jetstream_ingest.web.page import StatusPage


def not_ready_because(vitals: Vitals) -> list[str]:
    """A standby is ready, or a rolling update would wait for it for ever."""
    reasons = [f"{task}: {problem}" for task, problem in vitals.problems.items()]
    return reasons if vitals.role in ("leader", "standby") else [vitals.role, *reasons]


@asynccontextmanager
async def serve(
    settings: Settings, vitals: Vitals, archive: Archive | None, warehouse: ClickHouse | None
) -> AsyncIterator[None]:
    listen, page = settings.listen, StatusPage(settings, vitals, archive, warehouse)

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def healthz(_: web.Request) -> web.Response:
        # A task that dies ends the process, so to answer at all is to be healthy.
        return web.Response(text="ok\n")

    async def readyz(_: web.Request) -> web.Response:
        reasons = not_ready_because(vitals)
        body = {"ready": not reasons, "role": vitals.role, "reasons": reasons}
        return web.json_response(body, status=503 if reasons else 200)

    app = web.Application()
    app.add_routes([web.get("/metrics", metrics), web.get("/healthz", healthz), web.get("/readyz", readyz)])
    app.router.add_get("/", page.handle)
    app.cleanup_ctx.append(page.running)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.5)
    await runner.setup()
    host, _, port = listen.rpartition(":")
    try:
        try:
            await web.TCPSite(runner, host.strip("[]") or None, int(port)).start()
        except OSError as error:
            raise IngestError(f"Cannot listen on {listen} ({error.strerror}): choose another with --listen") from None
        log.info("Listening", url=f"http://{host or 'localhost'}:{runner.addresses[0][1]}/")
        yield
    finally:
        await runner.cleanup()
