"""Passes one port of an address on to another address, as a cluster's service does."""

import asyncio
import sys

own, target, port = sys.argv[1:]


async def pump(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while data := await reader.read(1 << 16):
        writer.write(data)
    writer.close()


async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        far_reader, far_writer = await asyncio.open_connection(target, int(port))
        await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer))
    finally:
        writer.close()


async def main() -> None:
    await (await asyncio.start_server(serve, own, int(port))).serve_forever()


asyncio.run(main())
