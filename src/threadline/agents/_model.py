"""An agent that is one call to an OpenAI-compatible chat endpoint."""

import asyncio
import json
import os
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from threadline.agents._prompts import chat_prompt
from threadline.core.errors import RunFailed
from threadline.core.limits import check_url
from threadline.runtime.run import Run

if TYPE_CHECKING:
    from openai.types.chat import ChatCompletionChunk


def chat_model(
    name: str,
    *,
    url: str | None = None,
    api_key: str | None = None,
    system: str | None = None,
    history_limit: int | None = None,
    stall_seconds: float = 120.0,
) -> Callable[[Run], Awaitable[None]]:
    """An agent, named `model`, that answers from the model `name` at `url`. The default `url` is OpenAI's.

    `api_key` defaults to `$OPENAI_API_KEY`. `history_limit` is how many messages the model is shown. A run fails
    when the model produces nothing for `stall_seconds`; keep-alives do not count.
    """
    import openai  # It takes a third of a second, which a server with no model should not pay.

    key = api_key or os.environ.get("OPENAI_API_KEY")
    if not (key or url or os.environ.get("OPENAI_BASE_URL")):
        raise ValueError("OpenAI needs a key. Set OPENAI_API_KEY, or give the URL of another endpoint.")
    if url is not None:
        check_url(url, "The model's URL")
    # Local servers want no key, but the SDK insists on one. Stalls are timed here, not by the SDK.
    client = openai.AsyncOpenAI(base_url=url, api_key=key or "none", timeout=openai.Timeout(None, connect=10))
    completions = client.chat.completions

    async def stream_answer(run: Run, prompt: list[Any]) -> str | None:
        loop, finish_reason, usage = asyncio.get_running_loop(), None, None
        try:
            async with asyncio.timeout(stall_seconds) as stall:
                request = completions.create(
                    model=name, messages=prompt, stream=True, stream_options={"include_usage": True}
                )
                async with await request as chunks:  # Leaving, as a stop does, closes the model's connection.
                    async for chunk in chunks:
                        stall_at = stall.when()
                        stall.reschedule(None)  # Waiting for our own disk is not the model's stall.
                        wrote = await _write_chunk(run, chunk)
                        stall.reschedule(loop.time() + stall_seconds if wrote else stall_at)
                        finish_reason = finish_reason or next((c.finish_reason for c in chunk.choices or ()), None)
                        usage = chunk.usage or usage
        except (TimeoutError, openai.APIConnectionError):
            if not finish_reason:  # After that, only the usage can be missing.
                raise
        if usage:
            await run.add_usage(input_tokens=usage.prompt_tokens or 0, output_tokens=usage.completion_tokens or 0)
        return finish_reason

    async def model(run: Run) -> None:
        await run.step(call_model, run)

    async def call_model(run: Run) -> None:
        try:
            finish_reason = await stream_answer(run, await chat_prompt(run, system, history_limit))
        except TimeoutError:
            raise RunFailed(f"The model produced nothing for {stall_seconds:g} s.", code="model_stalled") from None
        except openai.APIConnectionError as error:
            message = "The model's server could not be reached, or dropped the connection."
            raise RunFailed(message, code="model_unreachable") from error
        except (openai.AuthenticationError, openai.PermissionDeniedError) as error:
            # Such an error quotes part of the key, so its text goes neither to the user nor to the log.
            message = f"The model's server refused the API key (HTTP {error.status_code})."
            raise RunFailed(message, code="model_error") from None
        except openai.APIError as error:
            reason = error.message.replace(key, "[key]") if key else error.message
            raise RunFailed(f"The model's server failed the request. {reason[:1000]}", code="model_error") from None
        except json.JSONDecodeError as error:
            raise RunFailed("The model's server sent a chunk that is not JSON.", code="model_error") from error
        if finish_reason in ("error", "abort"):  # OpenRouter's and vLLM's words for an answer that broke off.
            raise RunFailed(f"The model's answer broke off, with the reason {finish_reason!r}.", code="model_error")
        if not finish_reason:
            raise RunFailed("The model's stream ended with no finish reason.", code="model_incomplete")
        if finish_reason != "stop":
            await run.emit("finish_reason", finish_reason)

    return model


async def _write_chunk(run: Run, chunk: "ChatCompletionChunk") -> bool:
    if not chunk.choices or not (delta := chunk.choices[0].delta):
        return False
    # The field is not OpenAI's own, so servers differ on its name.
    reasoning = getattr(delta, "reasoning_content", None) or getattr(delta, "reasoning", None)
    if reasoning:
        await run.reason(reasoning)
    if text := delta.content or delta.refusal:
        await run.write(text)
    return bool(reasoning or text)
