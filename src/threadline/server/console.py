"""The console's files, and the Markdown that it shows."""

import asyncio
from pathlib import Path

from markdown_it import MarkdownIt
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

from threadline.core.errors import ThreadlineError
from threadline.engine.session import Session
from threadline.server import requests
from threadline.server.responses import json_response

_PACKAGED = Path(__file__).with_name("js")
_ROOT = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[3] / "js"  # A wheel's copy, or a checkout's.
_markdown = MarkdownIt("js-default").disable("image")


def static_routes() -> list[BaseRoute]:
    """They hold nothing private, and the page must load before anyone can sign in."""
    return [
        Route("/", _page),
        *(
            Mount(f"/console/{name}", StaticFiles(directory=_ROOT / name, check_dir=False))
            for name in ("console", "src")
        ),
    ]


async def render_markdown(request: Request, session: Session) -> Response:
    texts = await requests.json_body(request)
    if not (isinstance(texts, list) and all(isinstance(text, str) for text in texts)):
        raise ThreadlineError("invalid_parameter", "The body must be an array of strings.")
    return json_response(await asyncio.to_thread(lambda: [_markdown.render(text) for text in texts]))


async def _page(request: Request) -> Response:
    return FileResponse(_ROOT / "console/index.html")
