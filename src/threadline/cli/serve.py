"""`threadline serve`: its flags. The server itself is imported only when it is run."""

from dataclasses import dataclass
from typing import Annotated

import typer

from threadline.cli.terminal import fail, flag


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    name: str
    url: str | None
    api_key: str | None
    system: str | None
    history_limit: int | None
    stall_seconds: float


@dataclass(frozen=True, kw_only=True)
class ServeOptions:
    target: str | None
    db: str | None
    host: str
    port: int
    long_poll_seconds: float
    model: ModelOptions | None


def serve(
    target: Annotated[
        str | None,
        typer.Argument(metavar="[MODULE:APP]", help="Your app. With none, and no --model, a demo agent answers."),
    ] = None,
    db: Annotated[str | None, flag("--db", "A SQLite file. By default the app's, or threadline.db.")] = None,
    host: Annotated[str, flag("--host", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, flag("--port", "0 picks a free one.", min=0, max=65535)] = 8440,
    model: Annotated[str | None, flag("--model", "Serve this model, as the agent `model`.")] = None,
    model_url: Annotated[str | None, flag("--model-url", "An OpenAI-compatible endpoint, up to /v1.")] = None,
    model_key: Annotated[str | None, flag("--model-key", "Its API key. By default $OPENAI_API_KEY.")] = None,
    system: Annotated[str | None, flag("--system", "The model's system prompt.")] = None,
    model_history: Annotated[int | None, flag("--model-history", "Messages to show the model.", min=1)] = None,
    model_stall: Annotated[float, flag("--model-stall", "Seconds of silence that fail a run.", min=0.01)] = 120,
    long_poll: Annotated[float, flag("--long-poll", "Seconds that a live read may be silent.", min=0.01)] = 10,
    reload: Annotated[bool, flag("--reload", "Restart when a Python file in this folder changes.")] = False,
) -> None:
    """Run the server."""
    from threadline.cli.process import run_server

    if model is None and (model_url or system):
        fail("--model-url and --system need --model NAME.")
    model_options = None
    if model is not None:
        model_options = ModelOptions(
            name=model,
            url=model_url,
            api_key=model_key,
            system=system,
            history_limit=model_history,
            stall_seconds=model_stall,
        )
    options = ServeOptions(target=target, db=db, host=host, port=port, long_poll_seconds=long_poll, model=model_options)
    if reload:
        import watchfiles

        watchfiles.run_process(".", target=run_server, args=(options,), watch_filter=watchfiles.PythonFilter())
    else:
        run_server(options)
