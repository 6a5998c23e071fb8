"""The plain way to archive the feed in Python: `plain_ingester.py URL FRAMES FILE COMPRESSION`."""

import asyncio
import csv
import gzip
import json
import sys

from websockets.asyncio.client import connect


async def main(url, frames, file, compression):
    newest = 0
    with gzip.open(file, "wt", compresslevel=6, encoding="utf-8", newline="") as out:
        rows = csv.writer(out, lineterminator="\n")
        rows.writerow(["data"])
        async with connect(f"{url}/subscribe", compression=None if compression == "none" else compression) as socket:
            for _ in range(int(frames)):
                frame = await socket.recv()
                newest = max(newest, json.loads(frame)["time_us"])
                rows.writerow([frame])


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
