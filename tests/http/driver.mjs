// Runs each line of stdin, a JSON string, as the body of an async function, and prints its result.
import { createInterface } from "node:readline";
import { Chat } from "@ai-sdk/react";
import { DefaultChatTransport, validateUIMessages } from "ai";
import OpenAI from "openai";

Object.assign(globalThis, {
  OpenAI,
  // As a page does when it loads: the stored history first, checked by the SDK's own rules.
  async openChat(origin, token) {
    const [api, headers] = [`${origin}/api/chat`, { authorization: `Bearer ${token}` }];
    const { messages } = await (await fetch(`${api}/Chat1`, { headers })).json();
    if (messages.length) await validateUIMessages({ messages });
    const transport = new DefaultChatTransport({ api, headers });
    const chat = new Chat({ id: "Chat1", messages, transport });
    chat.stopRun = () => fetch(`${api}/Chat1/stop`, { method: "POST", headers });
    return chat;
  },
  async until(holds) {
    while (!holds()) await new Promise((resolve) => setTimeout(resolve, 5));
  },
  texts: (chat) => chat.messages.map(({ parts }) => parts.map((part) => part.text ?? "").join("")),
});

for await (const line of createInterface({ input: process.stdin })) {
  const run = new (async () => {}).constructor(JSON.parse(line));
  const answer = await run().then((value) => ({ value }), (error) => ({ error: error.stack }));
  console.log(JSON.stringify(answer));
}
