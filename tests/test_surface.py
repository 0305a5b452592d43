"""The public surface, line by line. A program that was written against a release must work with every later one.

So a line of surface.txt is never changed or removed. To add the new ones: uv run python -m tests.test_surface
"""

import dataclasses
import inspect
import re
from pathlib import Path

import msgspec
import typer.main

import threadline
import threadline.agents
import threadline.testing
from threadline.cli import _cli
from threadline.core.errors import STATUS_BY_CODE
from threadline.core.limits import Limits
from threadline.runtime.agent import AgentSettings
from threadline.runtime.streams import RunStream
from threadline.server.routes import openapi_document

PINNED = Path(__file__).with_name("surface.txt")
JS = Path(__file__).parents[1] / "js/src"


def parameters(name, function):
    yield name
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name not in ("self", "cls"):
            where = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"{place} {parameter.kind.description}"
            yield f"{name}({parameter.name}) {where}{' required' if parameter.default is parameter.empty else ''}"


def members(name, kind):
    yield name
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    for member in {*getattr(kind, "__struct_fields__", ()), *inspect.get_annotations(kind), *(f.name for f in fields)}:
        if not member.startswith("_"):
            yield f"{name}.{member}"
    for member, value in inspect.getmembers(kind):
        if inspect.isfunction(function := getattr(value, "__func__", value)) and not member.startswith("_"):
            yield from parameters(f"{name}.{member}", function)
        elif isinstance(value, property) and not member.startswith("_"):
            yield f"{name}.{member}"


def python():
    for module in (threadline, threadline.agents, threadline.testing):
        for name in module.__all__:
            value = getattr(module, name)
            yield from (members if inspect.isclass(value) else parameters)(f"{module.__name__}.{name}", value)
    for kind in (threadline.App, threadline.Client, threadline.RunFailed, threadline.testing.Harness):
        yield from parameters(f"{kind.__name__}.__init__", kind.__init__)
    # These are not imported by name, but their objects are handed out.
    for kind in (
        RunStream,
        *(inspect.signature(m).return_annotation for m in (threadline.Client.thread, threadline.Client.run)),
    ):
        yield from members(f"<{kind.__name__}>", kind)
    yield from (f"App.agent({name})" for name in AgentSettings.__annotations__)


def command_line():
    for name, command in typer.main.get_command(_cli).commands.items():
        yield from (f"threadline {name} {option.opts[0]}" for option in command.params)
    yield from (f"--max {name}" for name in Limits.__struct_fields__)


def http():
    document = msgspec.to_builtins(openapi_document(""))
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            yield f"{method.upper()} {path}"
            yield from (f"{method.upper()} {path} ?{p['name']}" for p in operation["parameters"] if p["in"] == "query")
    for schema in document["components"]["schemas"].values():
        fields = schema.get("properties", {})
        name = (fields.get("type", {}).get("enum") or [schema["title"]])[0]
        yield from (f"json {name}: {field}" for field in fields if not name.startswith("_"))
    yield from (f"error {code} {status}" for code, status in STATUS_BY_CODE.items())


def javascript():
    for module in ("client", "thread", "run", "ai-sdk"):
        methods = re.findall(r"(?m)^  (?:async )?(?:get )?\*?(\w+)\(", (JS / f"{module}.js").read_text())
        yield from (f"js {module}: {method}" for method in methods if method != "constructor")


def surface():
    return {*python(), *command_line(), *http(), *javascript()}


def test_nothing_public_has_gone_and_nothing_has_become_public_by_accident():
    assert surface() == set(PINNED.read_text().splitlines())


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(surface() | set(PINNED.read_text().splitlines()))))
