"""The HTTP endpoints."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from jetstream_ingest.archive.catalog import Archive
from jetstream_ingest.clickhouse.client import ClickHouse
from jetstream_ingest.daemon.health import Health
from jetstream_ingest.errors import IngestError
from jetstream_ingest.logs import log
from jetstream_ingest.settings import Settings
from jetstream_ingest.web.page import StatusPage


@asynccontextmanager
async def serve(
    settings: Settings, health: Health, archive: Archive | None, warehouse: ClickHouse | None
) -> AsyncIterator[None]:
    listen, page = settings.listen, StatusPage(settings, health, archive, warehouse)

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def healthz(_: web.Request) -> web.Response:
        # A recorder that dies ends the process, so to answer at all is to be healthy.
        return web.Response(text="ok\n")

    async def readyz(_: web.Request) -> web.Response:
        reasons = health.not_ready_because
        body = {"ready": not reasons, "role": health.role, "reasons": reasons}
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
