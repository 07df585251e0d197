"""Several asynchronous iterators as one."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from typing import TypeVar

T = TypeVar("T")


async def merged(sources: Sequence[AsyncIterator[T]]) -> AsyncGenerator[T, None]:
    """Their items as they arrive. The first error ends it."""
    arrivals = asyncio.Queue[tuple[T] | Exception | None]()

    async def forward(source: AsyncIterator[T]) -> None:
        try:
            async for item in source:
                arrivals.put_nowait((item,))
        except Exception as error:
            arrivals.put_nowait(error)
        else:
            arrivals.put_nowait(None)

    tasks = [asyncio.create_task(forward(source)) for source in sources]
    try:
        for _ in tasks:
            while (arrival := await arrivals.get()) is not None:
                if isinstance(arrival, Exception):
                    raise arrival
                yield arrival[0]
    finally:
        for task in tasks:
            task.cancel()
