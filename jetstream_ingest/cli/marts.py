import click

from jetstream_ingest.cli.options import prepared, with_settings, with_span
from jetstream_ingest.cli.output import print_table, report_marts, say
from jetstream_ingest.errors import IngestError
from jetstream_ingest.marts import retirement
from jetstream_ingest.marts.overview import overview
from jetstream_ingest.marts.registry import Registry
from jetstream_ingest.marts.runner import Runner
from jetstream_ingest.settings import Settings


@click.group()
def marts() -> None:
    """List, rebuild or retire marts."""


@marts.command("list")
@with_settings()
async def list_marts(settings: Settings) -> None:
    """Show each mart and its last build."""
    registry = Registry(settings)
    async with prepared(settings, registry) as warehouse:
        rows = await overview(warehouse, registry)
    print_table(["name", "kind", "grain", "reads", "state", "last build"], rows)


@marts.command()
@click.argument("name", required=False)
@with_span
@with_settings()
async def rebuild(settings: Settings, name: str | None, span_us: tuple[int, int] | None) -> None:
    """Build one mart, or all, anew from gold. --from and --to limit daily marts and KPIs to those days."""
    registry = Registry(settings)
    mart = registry.get(name) if name else None
    if name and not mart:
        raise IngestError(f"There is no mart named {name!r}: see `marts list`")
    async with prepared(settings, registry) as warehouse:
        every = {one.name for one in registry.marts if not span_us or one.kind in ("daily", "kpi")}
        forced = {mart.name} if mart else every - await retirement.retired(warehouse, registry)
        report_marts(await Runner(warehouse, registry).refresh(forced, span_us))


@marts.command()
@click.argument("name")
@with_settings()
async def retire(settings: Settings, name: str) -> None:
    """Drop a mart's table and stop building it. The ledger keeps its runs."""
    registry = Registry(settings)
    async with prepared(settings, registry) as warehouse:
        await retirement.retire(warehouse, registry, name)
        if (outcome := await Runner(warehouse, registry).refresh_kpi_table()).failed:
            report_marts(outcome)
    say(
        f"Retired {name}."
        + (f" `marts rebuild {name}` brings it back." if registry.get(name) else " Remove its file too.")
    )
