// The Models page: shows and changes models and their workers through the management routes.

import { call, get } from "./api.js";
import { clearError, showError } from "./errors.js";
import { byId, element, fromTemplate, remember, setText } from "./page.js";

const STATES = { PENDING: "Loading", Healthy: "Ready", Unhealthy: "Recovering", FAILED: "Failed" };
const LABELS = { min: "Min workers", max: "Max workers" };

const cards = new Map(); // By route. A card is changed in place, so that it keeps the focus and what has been typed.

const routeOf = ({ modelName, version }) =>
  ["models", modelName, ...(version ? [version] : [])].map(encodeURIComponent).join("/");

const ifGone = (error) => (error.status === 404 ? [] : Promise.reject(error));

export async function refresh() {
  const names = new Set();
  for (let token = "0"; token; ) {
    const page = await get(`models?next_page_token=${token}`);
    page.models.forEach(({ modelName }) => names.add(modelName));
    token = page.nextPageToken;
  }
  // A model that is unloaded between the two calls is left out.
  const found = await Promise.all([...names].map((modelName) => get(routeOf({ modelName })).catch(ifGone)));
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
  const [outcome, only] = [card.querySelector(".outcome"), { unversioned: !version }];
  onSubmit(card.querySelector("form"), outcome, (limits) => act(outcome, "Scaling", "PUT", route, { ...limits, ...only }));
  card.querySelector(".unload").addEventListener("click", () => {
    if (confirm(`Unload ${label}?`)) act(outcome, "Unloading", "DELETE", route, only);
  });
  cards.set(route, card);
  return byId("cards").appendChild(card);
}

function update(card, { status, requestInQueue, modelUrl, workerGroups }) {
  const isAsleep = status === "Healthy" && workerGroups.every(({ workers }) => !workers.length);
  setText(card.querySelector(".state"), isAsleep ? "Loads at its next request" : STATES[status]);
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
async function act(outcome, doing, method, route, body) {
  clearError(outcome);
  setText(outcome, `${doing}…`);
  try {
    await call(method, route, body);
    clearError(outcome);
    setText(outcome, `${doing}: done.`);
    return true;
  } catch (error) {
    if (error.status) error.message = error.message.replace(/\b(min|max)_worker\b/g, (_, end) => LABELS[end]);
    showError(outcome, error);
    return false;
  }
}

/** A form is emptied once its call succeeds, unless it has been changed meanwhile. */
function onSubmit(form, outcome, action) {
  const read = () => Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, value.trim()]));
  form.addEventListener("input", () => outcome.matches(".error") && clearError(outcome));
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    const fields = read();
    if (!(await action(fields)) || JSON.stringify(read()) !== JSON.stringify(fields)) return;
    form.reset();
    Object.keys(fields).forEach((name) => sessionStorage.removeItem(name));
  });
}

const load = (fields) => act(byId("outcome"), `Loading ${fields.model_name || fields.url}`, "POST", "models", fields);
onSubmit(byId("load"), byId("outcome"), load);
byId("load").querySelectorAll("input").forEach((field) => remember(field, sessionStorage));
