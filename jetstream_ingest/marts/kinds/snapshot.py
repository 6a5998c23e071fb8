"""A snapshot is built whole, whenever gold or a mart that it reads has changed."""

from jetstream_ingest.marts.definition import fingerprint
from jetstream_ingest.marts.kinds.base import Builder
from jetstream_ingest.warehouse.state import BUILT_FROM, MartInput


class Snapshot(Builder):
    def inputs(self) -> list[str]:
        return [mart.name for mart in self.refresh.registry.inputs(self.mart)]

    async def update(self) -> bool:
        inputs, built = self.inputs(), self.refresh.built
        changes = await self.warehouse.value(
            "SELECT (sum(sipHash64(name, key, updated_at)), (SELECT count() FROM forgotten_accounts)) "
            "FROM etl_state FINAL WHERE job IN ('mart', 'live') AND name IN {inputs:Array(String)}",
            {"inputs": inputs},
        )
        generations = [built[name].generation for name in inputs if name in built]
        stamp = fingerprint(changes, generations, sorted((await self.refresh.days()).items()))
        last = (await BUILT_FROM.of(self.mart.name).load(self.warehouse)).get("inputs")
        if self.current and not self.forced and last == MartInput(self.generation, stamp):
            return False
        async with self.recorded() as run:
            await self.rebuild(run)
            run.state = BUILT_FROM.encode({"inputs": MartInput(self.generation, stamp)})
        return True
