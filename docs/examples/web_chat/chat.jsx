import { useChat } from "@ai-sdk/react";
import { useEffect } from "react";
import { createRoot } from "react-dom/client";

const id = (localStorage.chat ??= crypto.randomUUID());
const load = async () => (await fetch(`/api/chat/${id}`)).json();

function Chat({ stored }) {
  const chat = useChat({ id, messages: stored.messages, resume: stored.isRunning });
  const busy = chat.status === "submitted" || chat.status === "streaming";

  // While idle, look for what came meanwhile: a follow-up, or the rest of a reply that was cut off.
  useEffect(() => {
    let idle = !busy;
    const timer = setInterval(async () => {
      const now = idle && (await load().catch(() => null));
      if (!now || !idle) return;
      if (chat.error instanceof TypeError) chat.clearError(); // The network is back.
      chat.setMessages(now.messages);
      if (now.isRunning) chat.resumeStream();
    }, 2000);
    return () => { idle = false; clearInterval(timer); };
  }, [busy, chat.error]);

  async function decide(part, approved) {
    await chat.addToolApprovalResponse({ id: part.approval.id, approved });
    chat.sendMessage();
  }
  function edit(message) {
    const text = prompt("Your message");
    if (text) chat.sendMessage({ text, messageId: message.id });
  }

  return <main>
    {chat.messages.map((message) => <article key={message.id} className={message.role}>
      {message.parts.map((part, at) =>
        part.type === "text" ? <p key={at}>{part.text}</p>
        : part.state === "approval-requested" ? <p key={at}>
            {part.type.slice(5)} {JSON.stringify(part.input)}
            <button onClick={() => decide(part, true)}>Approve</button>
            <button onClick={() => decide(part, false)}>Deny</button></p>
        : part.toolCallId && <small key={at}>{part.type.slice(5)} {part.output}</small>)}
      {message.role === "user" && <button onClick={() => edit(message)}>Edit</button>}
    </article>)}
    {chat.error && <p role="alert">{chat.error.message}</p>}
    <form action={(form) => void chat.sendMessage({ text: form.get("text") })}>
      <input name="text" aria-label="Message" required autoFocus />
      <button disabled={busy}>Send</button>
      <button type="button" onClick={() => fetch(`/api/chat/${id}/stop`, { method: "POST" })}>Stop</button>
      <button type="button" onClick={() => chat.regenerate()}>Regenerate</button>
    </form>
  </main>;
}

load().then((stored) => createRoot(document.body).render(<Chat stored={stored} />));
