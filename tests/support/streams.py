"""Writing and reading a stream of JSON messages over plain HTTP."""

JSON = {"content-type": "application/json"}


def producer(seq, name="p", epoch=0):
    return {"producer-id": name, "producer-epoch": str(epoch), "producer-seq": str(seq)}


async def read_all(api, path, offset="-1"):
    messages = []
    while True:
        response = await api.http.get(path, params={"offset": offset})
        assert response.status_code == 200, response.text
        messages += response.json()
        offset = response.headers["stream-next-offset"]
        if response.headers.get("stream-up-to-date"):
            return messages
