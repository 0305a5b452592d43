/** Someone else's program. It is checked against the packed declarations, and then run on the packed sources. */

import { Client, ThreadlineError, type ClientOptions, type ThreadView } from "threadline";
import type { useThread } from "threadline/react";
import { WebSocket } from "ws";

// @ts-expect-error The declarations must not have decayed to `any`.
export const wrong: ReturnType<typeof useThread>["seq"] = "one";

const url = process.argv[2];
// Waits hang on abort signals, which Node holds weakly.
const collector = setInterval(() => gc?.(), 50);

async function converse(options: ClientOptions) {
  const client = new Client({ url, ...options });
  const thread = client.thread();
  const answered = new Promise<ThreadView>((resolve) =>
    thread.watch((view) => view.messages[1]?.status === "completed" && resolve(view)),
  );
  await client.agents();
  gc?.();
  client.reconnect();
  await thread.send("Hello there", { agent: "echo", files: [new File(["notes"], "notes.txt")] });
  const { messages } = await answered;
  const refusal = await thread.send("Hi", { agent: "nobody" }).catch((error: ThreadlineError) => error.code);
  const attachment = await client.download(messages[0].parts[1].sha256 ?? "");
  client.close();
  return [messages[1].parts[0].text, refusal, await attachment.text()];
}

console.log(JSON.stringify([await converse({}), await converse({ transport: "socket", WebSocket })]));
clearInterval(collector);
