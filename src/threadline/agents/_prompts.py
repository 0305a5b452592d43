"""A thread's history as the messages of an OpenAI-compatible chat request."""

import base64
from typing import Any

import msgspec

from threadline.core.messages import Message, Part
from threadline.runtime.run import Run

_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")


async def chat_prompt(run: Run, system: str | None, history_limit: int | None) -> list[dict[str, Any]]:
    """Many chat templates demand that roles alternate from the user's, so neighbours of one role are joined."""
    prompt: list[dict[str, Any]] = []
    for message in await run.history(history_limit):
        content = await _content(run, message)
        if not content or (not prompt and message.role != "user"):
            continue
        if prompt and prompt[-1]["role"] == message.role:
            prompt[-1]["content"] += content
        else:
            prompt.append({"role": message.role, "content": content})
    for entry in prompt:
        if all(item["type"] == "text" for item in entry["content"]):  # A model that takes only text may refuse a list.
            entry["content"] = "\n\n".join(item["text"] for item in entry["content"])
    return [{"role": "system", "content": system}, *prompt] if system else prompt


def data_url(part: Part, data: bytes) -> str:
    return f"data:{part['media_type']};base64,{base64.b64encode(data).decode()}"


async def _content(run: Run, message: Message) -> list[dict[str, Any]]:
    if message.role == "assistant":
        return [_text(message.text)] if message.text.strip() else []
    return [await _item(run, part) for part in message.parts]


async def _item(run: Run, part: Part) -> dict[str, Any]:
    if part["type"] != "file":
        return _text(part["text"] if "text" in part else msgspec.json.encode(part["data"]).decode())
    data, name = await run.read_file(part), part.get("name", "attachment")
    if part["media_type"] in _IMAGES:
        return {"type": "image_url", "image_url": {"url": data_url(part, data)}}
    if part["media_type"] == "application/pdf":
        return {"type": "file", "file": {"filename": name, "file_data": data_url(part, data)}}
    try:
        return _text(f"The attached file {name}:\n\n{data.decode('utf-8-sig')}")
    except UnicodeDecodeError:
        return _text(f"The attached file {name} ({part['media_type']}) is not an image, a PDF or text in UTF-8.")


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}
