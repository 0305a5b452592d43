/** Two components on one thread, in real React with its strict mode's double mounting. */

import { StrictMode, createElement } from "react";
import { createRoot } from "react-dom/client";
import { useThread } from "../../js/src/react.js";

function Chat({ id }) {
  return `${window.transcript(useThread(window.client.thread(id)))};`;
}

const root = createRoot(document.body.appendChild(document.createElement("div")));
window.mount = (id) => {
  const chat = createElement(Chat, { id });
  root.render(createElement(StrictMode, null, chat, chat));
};
