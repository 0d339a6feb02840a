// Calls the server that served this page.

import { byId } from "./page.js";

export const urlOf = (path) => new URL(`../${path}`, location.href).href;
export const key = () => byId("key").value.trim();

/** Throws an Error with the server's message and the HTTP `status` if the request fails. */
export async function call(method, path, body, signal) {
  // A header value is bytes, and the server compares them with the key's UTF-8 encoding.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key()));
  const headers = { "content-type": "application/json", ...(bytes && { authorization: `Bearer ${bytes}` }) };
  const response = await fetch(urlOf(path), { method, headers, signal, body: body && JSON.stringify(body) });
  if (response.ok) return response;
  const answer = await response.json().catch(() => ({}));
  const message = answer.error?.message ?? answer.error ?? answer.message ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status, isNoRoute: /^There is no such route/.test(message) });
}

export const get = async (path) => (await call("GET", path)).json();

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
