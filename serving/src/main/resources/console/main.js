// Switches between the pages, and keeps the visible page up to date.

import * as charts from "./charts.js";
import * as chat from "./chat.js";
import * as models from "./models.js";
import { byId, setText } from "./page.js";

const PAGES = { chat, models, charts };
const REFRESH_MILLIS = 1000;

const current = () => (Object.hasOwn(PAGES, location.hash.slice(1)) ? location.hash.slice(1) : "chat");

function explain(error) {
  if (error.status === 401) return `${error.message.split(".")[0]}. Enter it under API key.`;
  if (error.isNoRoute) return "The server has its inference and its management on two addresses. Open this page on the other.";
  return error instanceof TypeError ? "The server does not answer." : error.message;
}

async function refresh() {
  const problem = await PAGES[current()].refresh().then(() => "", explain);
  setText(byId("connection"), problem);
}

function show() {
  for (const name of Object.keys(PAGES)) {
    byId(`${name}-page`).hidden = name !== current();
    document.querySelector(`nav a[href="#${name}"]`).ariaCurrent = name === current() ? "page" : null;
  }
  refresh();
}

/** Persists an input field in the browser's storage. */
function remember(id, storage, onChange) {
  byId(id).value = storage.getItem(id) ?? "";
  byId(id).addEventListener("input", () => {
    storage.setItem(id, byId(id).value);
    onChange();
  });
}

const applyTheme = () => (document.documentElement.dataset.theme = byId("theme").value);

remember("key", sessionStorage, refresh);
remember("theme", localStorage, applyTheme);
applyTheme();
addEventListener("hashchange", show);
show();
for (;;) {
  if (current() !== "charts") await charts.refresh().catch(() => {}); // Collects history while hidden.
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MILLIS));
  await refresh();
}
