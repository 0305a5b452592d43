/** Asks for a bearer token whenever the server refuses the one that it has. */

import { byId } from "./dom.js";
import { OUTBOX_NAME, TOKEN_KEY, client, outboxName, storageKey } from "./server.js";

export function showSignIn() {
  const dialog = byId("sign-in", HTMLDialogElement);
  const field = byId("token", HTMLInputElement);
  const hasToken = () => sessionStorage.getItem(TOKEN_KEY) !== null;

  client.onConnection((connection) => {
    byId("sign-out").hidden = !hasToken();
    if (connection === "online") dialog.close();
    if (connection !== "blocked") return;
    byId("token-refused").hidden = !hasToken();
    dialog.showModal();
    field.select();
  });
  dialog.onclose = () => {
    field.value = "";
    if (client.connection === "blocked") dialog.showModal();
  };
  byId("sign-in-form").onsubmit = (event) => {
    event.preventDefault();
    byId("token-refused").hidden = true;
    sessionStorage.setItem(TOKEN_KEY, field.value.trim());
    if (outboxName() === OUTBOX_NAME) client.reconnect();
    else location.reload();
  };
  byId("sign-out").onclick = signOut;
}

/** Drafts and unsent commands go too, or the next person would read them, and send them under their own name. */
function signOut() {
  client.close();
  for (const key of Object.keys(sessionStorage)) if (key.startsWith(storageKey(""))) sessionStorage.removeItem(key);
  const deletion = indexedDB.deleteDatabase(OUTBOX_NAME);
  deletion.onsuccess = deletion.onerror = () => location.replace(location.pathname);
}
