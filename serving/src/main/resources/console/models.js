// The Models page: shows and changes models and their workers through the management routes.

import { call, get } from "./api.js";
import { byId, element, fromTemplate, setText } from "./page.js";

const STATES = { PENDING: "Loading", Healthy: "Ready", Unhealthy: "Recovering", FAILED: "Failed" };

const cards = new Map(); // By route. A card is changed in place, so that it keeps the focus and what has been typed.

const routeOf = ({ modelName, version }) =>
  ["models", modelName, ...(version ? [version] : [])].map(encodeURIComponent).join("/");

export async function refresh() {
  const names = new Set();
  for (let token = "0"; token; ) {
    const page = await get(`models?next_page_token=${token}`);
    page.models.forEach(({ modelName }) => names.add(modelName));
    token = page.nextPageToken;
  }
  // A model that is unloaded between the two calls is left out.
  const found = await Promise.all([...names].map((modelName) => get(routeOf({ modelName })).catch(() => [])));
  const models = new Map(found.flat().map(({ models: [model] }) => [routeOf(model), model]));
  for (const [route, card] of cards) {
    if (!models.has(route) && cards.delete(route)) card.remove();
  }
  models.forEach((model, route) => update(cards.get(route) ?? addCard(route, model), model));
}

function addCard(route, { modelName, version }) {
  const card = fromTemplate("card");
  const label = version ? `${modelName}:${version}` : modelName;
  card.ariaLabel = card.querySelector("h2").textContent = label;
  onSubmit(card.querySelector("form"), (limits) => act(`Scaling ${label}`, "PUT", route, limits));
  card.querySelector(".unload").addEventListener("click", () => {
    const others = version ? "" : ", with any versions that it has";
    if (confirm(`Unload ${label}${others}?`)) act(`Unloading ${label}`, "DELETE", route);
  });
  cards.set(route, card);
  return byId("cards").appendChild(card);
}

function update(card, { status, requestInQueue, modelUrl, workerGroups }) {
  setText(card.querySelector(".state"), STATES[status]);
  setText(card.querySelector(".queue"), `${requestInQueue} queued`);
  setText(card.querySelector(".source"), modelUrl);
  const rows = workerGroups.flatMap(({ device, workers }) => workers.map((worker) => cellsOf(worker, device)));
  if (card.dataset.rows !== JSON.stringify(rows)) {
    card.dataset.rows = JSON.stringify(rows);
    const shown = rows.map((row) => element("tr", "", ...row.map((cell) => element("td", "", cell))));
    card.querySelector("tbody").replaceChildren(...shown);
  }
  const { min_worker: least, max_worker: most } = card.querySelector("form").elements;
  least.defaultValue = workerGroups[0]?.minWorkers ?? "";
  most.defaultValue = workerGroups[0]?.maxWorkers ?? "";
}

function cellsOf({ id, status, answers, node, pid, requests, startTime }, { deviceType, deviceId }) {
  const state = status === "READY" && !answers ? "Silent" : status[0] + status.slice(1).toLowerCase();
  const place = node ?? (deviceType === "gpu" ? `GPU ${deviceId}` : "CPU");
  return [id, state, place, pid ?? "", requests, new Date(startTime).toLocaleTimeString()];
}

/** Calls a management route and shows the outcome. True if the call succeeded. */
async function act(doing, method, route, body) {
  const outcome = Object.assign(byId("outcome"), { className: "", textContent: `${doing}…` });
  try {
    await call(method, route, body);
    Object.assign(outcome, { className: "", textContent: `${doing}: done.` });
    return true;
  } catch (error) {
    Object.assign(outcome, { className: "error", textContent: `${doing}: ${error.message}` });
    return false;
  }
}

function onSubmit(form, action) {
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    const fields = [...new FormData(form)].map(([name, value]) => [name, value.trim()]);
    if (await action(Object.fromEntries(fields))) form.reset();
  });
}

onSubmit(byId("load"), (fields) => act(`Loading ${fields.model_name || fields.url}`, "POST", "models", fields));
