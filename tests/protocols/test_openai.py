"""OpenAI's own Python SDK, with its checking of responses turned on."""

import openai
import pytest

from tests.support.proxy import once


@pytest.fixture
async def client(proxy):
    async with openai.AsyncOpenAI(
        base_url=f"{proxy.url}/openai/v1", api_key="none", _strict_response_validation=True
    ) as client:
        yield client


async def test_a_conversation_holds_its_turns(api, client):
    conversation = await client.conversations.create(metadata={"topic": "letters"})
    first = await client.responses.create(model="echo", input="a b", conversation=conversation.id)
    message = {"role": "user", "content": [{"type": "input_text", "text": "c"}]}
    async with client.responses.stream(model="echo", input=[message], conversation=conversation.id) as stream:
        second = await stream.get_final_response()

    assert (first.status, first.output_text, second.output_text) == ("completed", "a b ", "c ")
    assert await client.conversations.retrieve(conversation.id) == conversation
    items = [item.content[0].text async for item in client.conversations.items.list(conversation.id, limit=3)]
    assert items[::-1] == await api.transcript(conversation.id) == ["a b", "a b ", "c", "c "]
    assert (await client.conversations.delete(conversation.id)).deleted


async def test_previous_response_id_continues_or_branches(api, client):
    async def follow(previous, text):
        response = await client.responses.create(model="echo", input=text, previous_response_id=previous.id)
        return response, (await api.transcript(response.conversation.id))[::2]

    root = await client.responses.create(model="echo", input="a")
    b, through_b = await follow(root, "b")
    _, through_c = await follow(root, "c")
    _, through_d = await follow(b, "d")

    assert (through_b, through_c, through_d) == (["a", "b"], ["a", "c"], ["a", "b", "d"])


@pytest.mark.parametrize("follows", [False, True])
async def test_the_sdks_own_retry_under_an_idempotency_key_starts_one_run(api, client, proxy, follows):
    previous = (await client.responses.create(model="echo", input="a")).id if follows else None
    proxy.cut_when = once(b"200 OK")
    options = {"model": "echo", "previous_response_id": previous, "extra_headers": {"Idempotency-Key": "k"}}

    assert (await client.responses.create(input="b", **options)).output_text == "b "

    with pytest.raises(openai.ConflictError) as refusal:
        await client.responses.create(input="other", **options)
    assert refusal.value.code == "command_id_reused"
    assert (proxy.cuts, proxy.count(b"other"), len((await api.get("/v1/runs"))["runs"])) == (1, 1, 1 + follows)


async def test_a_background_stream_resumes_after_a_sequence_number(client, stage):
    seen = []
    async with await client.responses.create(model="puppet", input="go", background=True, stream=True) as stream:
        puppet = await stage.next()
        await puppet.do(lambda run: run.reason("Hmm."))
        await puppet.say("one ")
        async for event in stream:
            seen.append(event)
            if event.type == "response.output_text.delta":
                break
    await puppet.say("two")
    puppet.finish()

    rest = await client.responses.retrieve(puppet.run.id, stream=True, starting_after=seen[-1].sequence_number)
    seen += [event async for event in rest]

    assert seen == [event async for event in await client.responses.retrieve(puppet.run.id, stream=True)]
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    assert seen[-1].response.output_text == "one two"


async def test_a_background_response_is_cancelled_and_keeps_its_text(api, client, stage):
    response = await client.responses.create(model="puppet", input="go", background=True)
    await (await stage.next()).say("so far")
    await api.wait_for(response.id, "part.delta")

    cancelled = await client.responses.cancel(response.id)

    assert (response.status, cancelled.status, cancelled.output_text) == ("in_progress", "cancelled", "so far")


async def test_a_failed_run_is_a_failed_response(client):
    response = await client.responses.create(model="broken", input="go")
    assert (response.status, "ValueError" in response.error.message) == ("failed", True)


@pytest.mark.parametrize(
    "given", [{"temperature": 0}, {"instructions": "Be brief."}, {"store": False}, {"input": [{"role": "assistant"}]}]
)
async def test_a_parameter_that_would_change_the_answer_is_refused_by_name(api, client, given):
    with pytest.raises(openai.BadRequestError) as refusal:
        await client.responses.create(**{"model": "echo", "input": "a", "tools": []} | given)
    assert ([refusal.value.param], (await api.get("/v1/runs"))["runs"]) == (list(given), [])
