// With `threadline serve` running: npm install && npm run dev. Send a message, and reload the page as it answers.
import { useChat } from "@ai-sdk/react";
import { DefaultChatTransport, generateId } from "ai";
import { createRoot } from "react-dom/client";

const api = `/ai-sdk/${new URLSearchParams(location.search).get("agent") ?? "demo"}`;
const transport = new DefaultChatTransport({ api });

function Chat({ id, history }) {
  const { messages, sendMessage, error } = useChat({ id, messages: history, transport, resume: true });
  return (
    <form action={(form) => void sendMessage({ text: form.get("text") })}>
      {messages.map(({ id, role, parts }) => (
        <p key={id}>
          <b>{role}:</b> {parts.map((part) => part.text).join("")}
        </p>
      ))}
      {error && <div role="alert">{error.message}</div>}
      <input name="text" aria-label="Message" required autoFocus /> <button>Send</button>
    </form>
  );
}

location.hash ||= generateId();
const id = location.hash.slice(1);
const response = await fetch(`${api}/${id}`);
const history = response.status === 404 ? [] : await response.json();
createRoot(document.querySelector("main")).render(<Chat id={id} history={history} />);
