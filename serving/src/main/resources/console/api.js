// Calls the server that served this page.

import { byId } from "./page.js";

export const urlOf = (path) => new URL(`../${path}`, location.href).href;
export const key = () => byId("key").value.trim();

const POLL_TIMEOUT_MILLIS = 3000;

/** Throws an Error with the server's message and the HTTP `status` if the request fails. */
export async function call(method, path, body, signal) {
  // A header value is bytes, and the server compares them with the key's UTF-8 encoding.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key()));
  const headers = { "content-type": "application/json", ...(bytes && { authorization: `Bearer ${bytes}` }) };
  const response = await fetch(urlOf(path), { method, headers, signal, body: body && JSON.stringify(body) });
  if (response.ok) return response;
  const answer = await response.json().catch(() => ({}));
  const message = answer.error?.message ?? answer.error ?? answer.message ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status, param: answer.error?.param });
}

/** For what the frontend answers at once, so that a silent server is noticed. */
export const poll = (path) => call("GET", path, undefined, AbortSignal.timeout(POLL_TIMEOUT_MILLIS));

export const get = async (path) => (await poll(path)).json();

/** True for the browser's own errors, whose messages mean little to a person. */
export const isSilence = (error) => error instanceof TypeError || error instanceof DOMException;

/** True if the cause is not in the request, and is gone once the server answers a poll. */
export const isPassing = (error) => isSilence(error) || error.status === 401;

export function explain(error) {
  if (isSilence(error)) return "The server does not answer.";
  if (error.status === 401) return `${error.message.split(".")[0]}. Enter it under API key.`;
  if (!error.message.startsWith("There is no such route")) return error.message;
  return "The server has its inference and its management on two addresses. Open this page on the other.";
}

export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((text) => text.startsWith("data: {"))) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}
