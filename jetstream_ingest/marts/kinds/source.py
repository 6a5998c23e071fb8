"""A source stages rows from outside, whole and every time, since nothing tells whether they have changed."""

from jetstream_ingest.marts.kinds.base import Builder


class Source(Builder):
    async def update(self) -> bool:
        self.select = (
            "SELECT ifNull(toString(source_id), '') AS id, CAST(row, 'JSON') AS doc, now64(6, 'UTC') AS loaded_at FROM "
            f"(SELECT id AS source_id, formatRowNoNewline('JSONEachRow', *) AS row FROM ({self.mart.select}))"
        )
        async with self.recorded() as run:
            self.params = self.mart.credentials()
            self.warehouse.keep_secret(self.params.values())
            await self.rebuild(run)
        return True
