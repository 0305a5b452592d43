/** The agent picker, and the suggestions that the demo agent comes with. */

/** @import { ThreadView } from "../src/index.js" */
/** @import { Context } from "./chat.js" */

import { byId, fill } from "./dom.js";
import { report } from "./notices.js";
import { client } from "./server.js";

const picker = byId("agent", HTMLSelectElement);
/** @type {{ agents: string[], default: string } | undefined} */
let known;
/** @type {string | undefined} The user's choice, or else the agent that last ran in the thread. */
let wanted;

/** Nothing before the list has come, which leaves the choice to the server. */
export const chosenAgent = () => picker.value || undefined;

export function showAgents() {
  picker.onchange = () => choose(picker.value);
  // A restarted server may have other agents.
  client.onConnection((connection) => connection === "online" && load().catch(report));
}

/**
 * @param {Context} context
 * @returns {(view: ThreadView) => void}
 */
export function showAgentOf({ thread, signal }) {
  let hasAsked = false;

  async function ask() {
    hasAsked = true;
    const { runs } = await client.runs({ threadId: thread.id, limit: 1 });
    if (!signal.aborted) choose(wanted ?? runs[0]?.agent);
  }

  choose(undefined);
  return (view) => void (view.seq && !hasAsked && ask().catch(report));
}

async function load() {
  known = await client.agents();
  fill(picker, ...known.agents.map((name) => new Option(name, name)));
  choose(wanted);
}

/** @param {string | undefined} agent */
function choose(agent) {
  wanted = agent;
  picker.value = (agent && known?.agents.includes(agent) ? agent : known?.default) ?? "";
  picker.hidden = !known;
  byId("suggestions").hidden = picker.value !== "demo";
}
