// The playground: a conversation, and the settings of its next request.

import { Answer } from "./answer.js";
import { call, events, get, key } from "./api.js";
import { hasImages, setImages, takeImages, thumbnail } from "./images.js";
import { byId, element, setOptions, setText } from "./page.js";
import { SNIPPETS } from "./snippets.js";

const NUM_TOP_LOGPROBS = 5;

const [form, draft, log] = ["sampling", "draft", "messages"].map(byId);
let history = [];
let running = null;

export async function refresh() {
  const { data } = await get("v1/models");
  data.sort((a, b) => !a.max_model_len - !b.max_model_len); // Text generation models first.
  setOptions(form.elements.model, data.map(({ id }) => [id, id]));
  showSnippet();
  if (!data.length) throw new Error("No model is loaded. Load one under Models.");
}

function request(messages) {
  const { model, system, stop, logprobs } = form.elements;
  const numbers = [...form.querySelectorAll("[type=number]")].filter((input) => input.value !== "");
  return {
    model: model.value,
    messages: [...(system.value ? [{ role: "system", content: system.value }] : []), ...messages],
    ...Object.fromEntries(numbers.map((input) => [input.name, input.valueAsNumber])),
    ...(stop.value && { stop: [stop.value] }),
    ...(logprobs.checked && { logprobs: true, top_logprobs: NUM_TOP_LOGPROBS }),
    stream: true,
  };
}

/** The request that Send would make, or the last request while the input box is empty. */
function showSnippet() {
  const asked = history.slice(0, history.findLastIndex((message) => message.role === "user") + 1);
  const messages = draft.value || !asked.length ? [...history, { role: "user", content: draft.value || "Hello" }] : asked;
  setText(byId("snippet"), SNIPPETS[byId("language").value](request(messages), Boolean(key())));
}

function addMessage(speaker, ...parts) {
  const message = element("div", "message", element("h2", "", speaker), ...parts);
  log.append(message);
  log.scrollTop = log.scrollHeight;
  return message;
}

async function send() {
  if (running || !(draft.value.trim() || hasImages()) || !form.reportValidity()) return;
  const [turns, text, images, answer] = [history, draft.value, takeImages(), new Answer()];
  const parts = [...images.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }];
  turns.push({ role: "user", content: images.length ? parts : text });
  const body = { ...request(turns), stream_options: { include_usage: true } };
  const question = addMessage("You", ...images.map(thumbnail), element("p", "", text));
  const shown = [question, addMessage(body.model, answer.node, answer.footer)];
  draft.value = "";
  setRunning(new AbortController());
  try {
    for await (const event of events(await call("POST", "v1/chat/completions", body, running.signal))) {
      const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
      answer.add(event);
      if (isAtEnd) log.scrollTop = log.scrollHeight;
    }
  } catch (error) {
    if (error.name !== "AbortError") setText(byId("chat-error"), error.message);
  }
  if (answer.hasBegun) {
    turns.push({ role: "assistant", content: answer.text });
  } else if (turns === history) { // Put the message back in the input box, for another try.
    turns.pop();
    shown.forEach((node) => node.remove());
    draft.value ||= text;
    if (!hasImages()) setImages(images);
  }
  setRunning(null);
}

function setRunning(controller) {
  running = controller;
  log.ariaBusy = String(Boolean(running));
  setText(byId("send"), running ? "Stop" : "Send");
  if (running) setText(byId("chat-error"), "");
  showSnippet();
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (running) running.abort();
  else send();
});
draft.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    send();
  }
});
addEventListener("keydown", (event) => event.key === "Escape" && running?.abort());
byId("clear").addEventListener("click", () => {
  running?.abort();
  history = [];
  setImages([]);
  log.replaceChildren();
  setText(byId("chat-error"), "");
  showSnippet();
});
byId("copy").addEventListener("click", () => {
  getSelection().selectAllChildren(byId("snippet")); // A page without HTTPS has no clipboard, except on localhost.
  navigator.clipboard?.writeText(byId("snippet").textContent);
});
byId("chat-page").addEventListener("input", showSnippet);
