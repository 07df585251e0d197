"""The routes by which a trainer pauses the engine and gives it new weights or adapters."""

import asyncio
import os
import threading
from pathlib import Path
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from jspec.models.checkpoints.configs import MERGED_ADAPTER
from jspec.models.checkpoints.updating import architecture_of, read_checkpoint
from jspec.server.bodies import LoadAdapterBody, UnloadAdapterBody, UpdateBody
from jspec.server.encoding import JSONResponse
from jspec.server.errors import ApiError
from jspec.server.reading import read_body
from jspec.server.served import ServedModel


class Updates:
    """`root` is the folder that new weights must lie in. With none, every route refuses."""

    def __init__(self, served: ServedModel, root: str | os.PathLike[str] | None) -> None:
        self._served, self._lock = served, threading.Lock()
        self._root = None if root is None else Path(root).expanduser().resolve()
        if self._root is not None and not self._root.is_dir():
            raise ValueError(f"there is no folder {root} for new weights to come from")

    def routes(self) -> list[Route]:
        return [
            Route("/pause", self.pause, methods=["POST"]),
            Route("/resume", self.resume, methods=["POST"]),
            Route("/update_weights_from_disk", self.update, methods=["POST"]),
            Route("/v1/load_lora_adapter", self.load_adapter, methods=["POST"]),
            Route("/v1/unload_lora_adapter", self.unload_adapter, methods=["POST"]),
        ]

    async def pause(self, request: Request) -> Response:
        self._require_allowed()
        options = dict(request.query_params)
        frees_memory = options.pop("clear_cache", "false")
        if (
            options.pop("mode", "keep") != "keep"
            or options
            or frees_memory not in ("true", "false")
        ):
            raise ApiError(400, "/pause takes only mode=keep, and clear_cache=true or false")
        await asyncio.to_thread(self._served.llm.pause, free_memory=frees_memory == "true")
        return self._state()

    async def resume(self, request: Request) -> Response:
        self._require_allowed()
        await asyncio.to_thread(self._served.llm.resume)
        return self._state()

    async def update(self, request: Request) -> Response:
        root, body = self._require_allowed(), await read_body(request, UpdateBody)
        try:
            await asyncio.to_thread(self._load, _folder_in(root, body.model_path, "model_path"))
        except (ValueError, OSError, MemoryError) as error:
            raise ApiError(400, f"the old weights stay: {error}", "model_path") from None
        return self._state()

    async def load_adapter(self, request: Request) -> Response:
        root, body = self._require_allowed(), await read_body(request, LoadAdapterBody)
        try:
            folder = _folder_in(root, body.lora_path, "lora_path")
            await asyncio.to_thread(self._load_adapter, body, folder)
        except (TypeError, ValueError, OSError, MemoryError) as error:
            raise ApiError(400, f"the adapters stay as they were: {error}", "lora_path") from None
        return JSONResponse({"adapters": self._served.llm.adapters})

    async def unload_adapter(self, request: Request) -> Response:
        self._require_allowed()
        body = await read_body(request, UnloadAdapterBody)
        await asyncio.to_thread(self._unload_adapter, body.lora_name)
        return JSONResponse({"adapters": self._served.llm.adapters})

    def _load_adapter(self, body: LoadAdapterBody, folder: Path) -> None:
        served, name = self._served, body.lora_name
        with self._lock, served.jax_settings.applied():
            if name == served.name:
                raise ApiError(400, f"{name!r} is the model's own name", "lora_name")
            if name in served.llm.adapters and not body.load_inplace:
                message = f"the adapter {name!r} is loaded already: give load_inplace to replace it"
                raise ApiError(400, message, "lora_name")
            served.llm.set_adapter(name, folder)

    def _unload_adapter(self, name: str) -> None:
        with self._lock, self._served.jax_settings.applied():
            if name not in self._served.llm.adapters:
                raise ApiError(404, f"there is no adapter {name!r}", "lora_name", "model_not_found")
            self._served.llm.remove_adapter(name)

    def _require_allowed(self) -> Path:
        if self._root is None:
            raise ApiError(403, "start the server with --allow-weight-updates FOLDER for this")
        return self._root

    def _state(self) -> Response:
        stats = self._served.llm.stats()
        return JSONResponse({"paused": stats.paused, "weight_version": stats.weight_version})

    def _load(self, folder: Path) -> None:
        """The old weights serve until the new ones have been read and checked."""
        llm = self._served.llm
        with self._lock, self._served.jax_settings.applied():
            old: Any = llm._target
            if architecture_of(old) is None:
                raise ValueError("this server's model was not loaded from a checkpoint")
            new = read_checkpoint(folder, old)
            if old.config.has_adapter and not new.config.has_adapter:
                raise ValueError(
                    "the model has an adapter, and the new weights came with none: put an "
                    "adapter's files beside them. If they have it merged in, add "
                    f'"{MERGED_ADAPTER}": true to their config.json'
                )
            llm.set_params(new)


def _folder_in(root: Path, name: str, field: str) -> Path:
    """A path outside the root gets the same error as a missing one, so none can be probed."""
    folder = (root / name).resolve()
    if not (folder.is_relative_to(root) and folder.is_dir()):
        raise ValueError(f"{field} must be a folder inside that of --allow-weight-updates")
    return folder
