// Switches between the pages, and keeps the visible page up to date.

import { explain, isSilence } from "./api.js";
import * as charts from "./charts.js";
import * as chat from "./chat.js";
import { clearPassingErrors } from "./errors.js";
import * as models from "./models.js";
import { byId, remember, setText } from "./page.js";

const PAGES = { chat, models, charts };
const REFRESH_MILLIS = 1000;

const current = () => (Object.hasOwn(PAGES, location.hash.slice(1)) ? location.hash.slice(1) : "chat");

let lastRefresh = 0;

async function refresh() {
  const number = ++lastRefresh;
  const error = await PAGES[current()].refresh().then(() => null, (error) => error);
  if (number < lastRefresh) return; // An older call's time-out must not hide a newer answer.
  setText(byId("connection"), error ? explain(error) : "");
  document.body.classList.toggle("silent", Boolean(error) && isSilence(error));
  if (!error) clearPassingErrors();
}

function show() {
  for (const name of Object.keys(PAGES)) {
    byId(`${name}-page`).hidden = name !== current();
    document.querySelector(`nav a[href="#${name}"]`).ariaCurrent = name === current() ? "page" : null;
  }
  refresh();
}

const applyTheme = () => (document.documentElement.dataset.theme = byId("theme").value);

remember(byId("key"), sessionStorage, refresh);
remember(byId("theme"), localStorage, applyTheme);
applyTheme();
addEventListener("hashchange", show);
show();
for (;;) {
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MILLIS));
  const collecting = current() !== "charts" && charts.refresh().catch(() => {}); // Its history grows while hidden.
  await Promise.all([refresh(), collecting]);
}
