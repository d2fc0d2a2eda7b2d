"""The product's link to a server, in the test's own event loop."""

import asyncio
from contextlib import asynccontextmanager

from milvus_queue.core.settings import Live, Settings
from milvus_queue.milvus.channel import Channel
from milvus_queue.milvus.endpoint import Tls
from milvus_queue.milvus.link import Link


@asynccontextmanager
async def linked(uri, token=None):
    """Gives the link once its first probe has been answered, or has failed."""
    channel = Channel(uri, token, Tls())
    link = Link(channel, Live(Settings()))
    watching = asyncio.create_task(link.watch())
    try:
        await link.worth_calling()
        yield link
    finally:
        watching.cancel()
        await channel.close()
