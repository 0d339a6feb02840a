// The playground: a conversation, and the settings of its next request.

import { Answer } from "./answer.js";
import { call, events, get, isSilence, key } from "./api.js";
import { clearError, showError } from "./errors.js";
import { hasImages, setImages, takeImages, thumbnail } from "./images.js";
import { byId, element, remember, setOptions, setText } from "./page.js";
import { SNIPPETS } from "./snippets.js";

const NUM_TOP_LOGPROBS = 5;

const [form, draft, log, settingError] = ["sampling", "draft", "messages", "setting-error"].map(byId);
const clearErrors = () => [settingError, byId("chat-error")].forEach(clearError);
let history = [];
let running = null;

export async function refresh() {
  const { data } = await get("v1/models");
  const ids = data.filter(({ chats }) => chats).map(({ id }) => id);
  const stored = sessionStorage.getItem("model");
  setOptions(form.elements.model, ids.map((id) => [id, id]), ids.includes(stored) ? stored : undefined);
  showSnippet();
  setText(byId("no-model"), ids.length ? "" : "No model that chats is loaded. Load one under Models.");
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
  if (running || !(draft.value.trim() || hasImages()) || !form.elements.model.value || !form.reportValidity()) return;
  const [turns, text, images, answer] = [history, draft.value, takeImages(), new Answer()];
  const parts = [...images.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }];
  turns.push({ role: "user", content: images.length ? parts : text });
  const body = { ...request(turns), stream_options: { include_usage: true } };
  const question = addMessage("You", ...images.map(thumbnail), element("p", "", text));
  const shown = [question, addMessage(body.model, answer.node, answer.cut, answer.footer)];
  setDraft("");
  setRunning(new AbortController());
  const error = await stream(body, answer).then(() => null, (error) => error);
  const isStopped = running.signal.aborted;
  if (!answer.isEmpty || answer.finishReason) {
    if (answer.text) turns.push({ role: "assistant", content: answer.text });
    setText(answer.cut, whyCut(answer.finishReason, isStopped, error));
  } else if (turns === history) { // Put the message back in the input box, for another try.
    turns.pop();
    shown.forEach((node) => node.remove());
    setDraft([text, draft.value].filter(Boolean).join("\n"));
    setImages([...images, ...takeImages()]);
    if (!isStopped) showRefusal(error ?? new Error("The server ended the answer before it began."));
  }
  setRunning(null);
}

/** Draws at most once a frame, since each drawing parses the whole answer. */
async function stream(body, answer) {
  let frame = 0;
  const draw = () => {
    const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 60;
    frame = 0;
    answer.draw();
    if (isAtEnd) log.scrollTop = log.scrollHeight;
  };
  try {
    for await (const event of events(await call("POST", "v1/chat/completions", body, running.signal))) {
      answer.add(event);
      frame ||= requestAnimationFrame(draw);
    }
  } finally {
    draw();
  }
}

function whyCut(finishReason, isStopped, error) {
  if (finishReason) return finishReason === "length" ? "Cut off at Max tokens, or at the end of the context." : "";
  if (isStopped) return "Cut off: you stopped it.";
  return `Cut off: ${error && !isSilence(error) ? error.message : "the connection was lost."}`;
}

/** Under the setting that the server names, or else above the message box. */
function showRefusal(error) {
  const field = error.param && form.elements.namedItem(error.param);
  if (field) field.parentNode.after(settingError);
  showError(field ? settingError : byId("chat-error"), error);
  if (field) settingError.scrollIntoView({ block: "nearest" });
}

function setDraft(text) {
  draft.value = text;
  sessionStorage.setItem(draft.id, text);
}

function setRunning(controller) {
  running = controller;
  log.ariaBusy = String(Boolean(running));
  setText(byId("send"), running ? "Stop" : "Send");
  if (running) clearErrors();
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
  clearErrors();
  showSnippet();
});
byId("copy").addEventListener("click", () => {
  getSelection().selectAllChildren(byId("snippet")); // A page without HTTPS has no clipboard, except on localhost.
  navigator.clipboard?.writeText(byId("snippet").textContent);
});
byId("chat-page").addEventListener("input", showSnippet);
form.addEventListener("input", clearErrors);
draft.addEventListener("input", () => clearError(byId("chat-error")));
[...form.elements, draft, byId("language")].forEach((field) => remember(field, sessionStorage));
