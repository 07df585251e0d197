"""An OpenAI-compatible server for an `LLM`. Needs the extra `serve`."""

import importlib.util

for _name in ("starlette", "uvicorn", "pydantic", "prometheus_client", "llguidance"):
    if importlib.util.find_spec(_name) is None:
        raise ModuleNotFoundError(
            f'the server needs {_name}: install jspec with the extra "serve"', name=_name
        )

from jspec.server.app import create_app  # noqa: E402

__all__ = ["create_app"]
