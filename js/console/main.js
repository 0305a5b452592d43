/** Starts the console, and opens the thread that the URL's hash names. */

import { showAgents } from "./agents.js";
import { showChat } from "./chat.js";
import { showConnection, showFaultSwitch } from "./connection.js";
import { byId } from "./dom.js";
import { drawStaticIcons } from "./icons.js";
import { client, storageKey } from "./server.js";
import { showSidebar } from "./sidebar.js";
import { showSignIn } from "./sign-in.js";

const THEME_KEY = storageKey("theme");
let visit = new AbortController();

function route() {
  const thread = client.thread(location.hash.slice(1) || undefined);
  history.replaceState(null, "", `#${thread.id}`);
  visit.abort();
  visit = new AbortController();
  showChat(thread, visit.signal);
  // On a phone, the focus would raise a keyboard over the conversation.
  if (matchMedia("(pointer: fine)").matches) byId("draft").focus();
}

function showThemeSwitch() {
  const { dataset } = document.documentElement;
  dataset.theme = localStorage.getItem(THEME_KEY) ?? "";
  byId("theme").onclick = () => {
    const other = matchMedia("(prefers-color-scheme: dark)").matches ? "light" : "dark";
    // Switching back is to follow the system again.
    dataset.theme = dataset.theme === other ? "" : other;
    localStorage.setItem(THEME_KEY, dataset.theme);
  };
}

showThemeSwitch();
drawStaticIcons();
showConnection();
showFaultSwitch();
showSignIn();
showAgents();
showSidebar();
addEventListener("hashchange", route);
route();
