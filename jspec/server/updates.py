"""The routes by which a trainer gives the engine new weights or adapters."""

import asyncio
import os
import threading
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from jspec.server.bodies import LoadAdapterBody, UnloadAdapterBody, UpdateBody
from jspec.server.control import engine_state
from jspec.server.encoding import JSONResponse
from jspec.server.errors import ApiError, error_body, updates_not_allowed
from jspec.server.reading import read_body
from jspec.server.responding import Responder
from jspec.server.served import ServedModel


class Updates:
    """`root` is the folder that new weights must lie in. With none, every route refuses."""

    def __init__(
        self, served: ServedModel, responder: Responder, root: str | os.PathLike[str] | None
    ) -> None:
        self._served, self._responder, self._lock = served, responder, threading.Lock()
        self._root = None if root is None else Path(root).expanduser().resolve()
        if self._root is not None and not self._root.is_dir():
            raise ValueError(f"there is no folder {root} for new weights to come from")

    def routes(self) -> list[Route]:
        return [
            Route("/update_weights_from_disk", self.update, methods=["POST"]),
            Route("/v1/load_lora_adapter", self.load_adapter, methods=["POST"]),
            Route("/v1/unload_lora_adapter", self.unload_adapter, methods=["POST"]),
        ]

    async def update(self, request: Request) -> Response:
        """It answers as SGLang does."""
        root, body = self._require_allowed(), await read_body(request, UpdateBody)
        llm = self._served.llm
        try:
            folder = _folder_in(root, body.model_path, "model_path")
            if body.abort_all_requests:
                self._responder.abort()
            await asyncio.to_thread(self._load, body, folder)
        except (TypeError, ValueError, OSError, MemoryError) as error:
            refusal = ApiError(400, f"the old weights stay: {error}", "model_path")
            failure = {"success": False, "message": refusal.detail, "num_paused_requests": 0}
            return JSONResponse(error_body(refusal) | failure, 400)
        stats = llm.stats()
        waiting = stats.running + stats.waiting
        outcome = {"message": "the new weights are in use", "num_paused_requests": waiting}
        return JSONResponse(engine_state(llm) | outcome)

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
            raise updates_not_allowed()
        return self._root

    def _load(self, body: UpdateBody, folder: Path) -> None:
        """The old weights serve until the new ones have been read and checked."""
        if not (folder / "config.json").is_file():  # `set_params` would take a part of the weights
            raise ValueError("model_path has no config.json, so it is no whole checkpoint")
        version = None if body.weight_version is None else int(body.weight_version)
        with self._lock, self._served.jax_settings.applied():
            self._served.llm.set_params(folder, version, keep_kv_cache=not body.flush_cache)


def _folder_in(root: Path, name: str, field: str) -> Path:
    """A path outside the root gets the same error as a missing one, so none can be probed."""
    folder = (root / name).resolve()
    if not (folder.is_relative_to(root) and folder.is_dir()):
        raise ValueError(f"{field} must be a folder inside that of --allow-weight-updates")
    return folder
