// Draws the server's metrics as they change.

import { poll } from "./api.js";
import { byId, element, fromTemplate, setOptions } from "./page.js";

const SPAN_MILLIS = 120_000;
const MEAN_MILLIS = 5000; // The averaging window: too few requests end in one second.
const [LEFT, RIGHT, TOP, BOTTOM] = [48, 516, 10, 160]; // The plot area of the SVG template in index.html.
const LINE = /^headrace_(\w+)\{model="((?:[^"\\]|\\.)*)"\} (\S+)$/gm;

// A series is computed from a sample's metrics (`now`) and their increase over MEAN_MILLIS (`grown`).
// NaN leaves a gap.
const CHARTS = [
  { title: "Throughput", series: { "tokens/s": (_, grown) => grown("generated_tokens_total") / grown("seconds") } },
  {
    title: "Time to first token",
    series: {
      "ms, mean": (_, grown) =>
        (1000 * grown("time_to_first_token_seconds_sum")) / grown("time_to_first_token_seconds_count"),
    },
  },
  { title: "Queue", series: { queued: (now) => now("queued_requests"), running: (now) => now("running_requests") } },
  {
    title: "Cache",
    series: {
      "% of blocks in use": (now) => (100 * now("kv_used_blocks")) / now("kv_blocks"),
      "% of prompts cached": (_, grown) => (100 * grown("cached_tokens_total")) / grown("prompt_tokens_total"),
    },
  },
];

const figures = CHARTS.map(({ title }) => {
  const figure = byId("figures").appendChild(fromTemplate("figure"));
  figure.querySelector("svg").ariaLabel = figure.querySelector("h2").textContent = title;
  return figure;
});
let samples = [];

export async function refresh() {
  const sample = { time: Date.now(), values: null }; // Null if the server did not answer.
  try {
    const lines = (await (await poll("metrics")).text()).matchAll(LINE);
    sample.values = [...lines].map(([, name, model, value]) => [name, model.replace(/\\(.)/g, "$1"), +value]);
    const models = [...new Set(sample.values.map(([, model]) => model))];
    setOptions(byId("charted"), [["All models", ""], ...models.map((model) => [model, model])]);
  } finally {
    sample.time = Date.now();
    samples = [...samples.filter(({ time }) => sample.time - time < SPAN_MILLIS), sample];
    draw();
  }
}

/** A metric's value for each model that is shown. */
function byModel({ values }, name) {
  const chosen = byId("charted").value;
  const matching = values.filter(([metric, model]) => metric === name && (!chosen || model === chosen));
  return new Map(matching.map(([, model, value]) => [model, value]));
}

const sum = (numbers) => [...numbers].reduce((total, number) => total + number, 0);

/** Model by model, so that one which is unloaded takes nothing from the others. A counter that fell began anew. */
function increase(before, after, name) {
  if (name === "seconds") return (after.time - before.time) / 1000;
  const old = byModel(before, name);
  return sum([...byModel(after, name)].map(([model, value]) => value - (old.get(model) <= value ? old.get(model) : 0)));
}

function pointsOf(figureOf) {
  let first = 0; // The oldest sample of the averaging window, which never reaches back over an outage.
  return samples.map((sample, index) => {
    if (!sample.values) first = index + 1;
    if (!sample.values) return [sample.time, NaN];
    while (sample.time - samples[first].time > MEAN_MILLIS) first++;
    const grown = (name) => increase(samples[first], sample, name);
    return [sample.time, figureOf((name) => sum(byModel(sample, name).values()), grown)];
  });
}

/** Rounds an axis maximum up to 2, 4, 6, 8, 10, 20 and so on, so that the middle tick is round too. */
function roundUp(value) {
  const step = 2 * 10 ** Math.max(0, Math.ceil(Math.log10(value || 1)) - 1);
  return Math.max(step, step * Math.ceil(value / step));
}

function pathOf(points, top) {
  const end = samples.at(-1).time;
  const moves = points.map(([time, value], index) => {
    const [x, y] = [RIGHT - ((RIGHT - LEFT) * (end - time)) / SPAN_MILLIS, BOTTOM - ((BOTTOM - TOP) * value) / top];
    return Number.isFinite(value) ? `${Number.isFinite(points[index - 1]?.[1]) ? "L" : "M"}${x} ${y}h0` : "";
  });
  return moves.join("");
}

function draw() {
  if (byId("charts-page").hidden || !samples.length) return;
  CHARTS.forEach(({ series }, number) => {
    const [figure, lines] = [figures[number], Object.values(series).map(pointsOf)];
    const top = roundUp(Math.max(0, ...lines.flat().map(([, value]) => value).filter(Number.isFinite)));
    const times = [1, 0.5, 0].map((share) => new Date(samples.at(-1).time - share * SPAN_MILLIS).toLocaleTimeString());
    const ticks = [top.toLocaleString(), (top / 2).toLocaleString(), "0", ...times];
    figure.querySelectorAll("text").forEach((label, index) => (label.textContent = ticks[index]));
    const readings = Object.keys(series).map((unit, index) => {
      figure.querySelectorAll(".line")[index].setAttribute("d", pathOf(lines[index], top));
      const value = lines[index].at(-1)[1];
      const shown = Number.isFinite(value) ? value.toLocaleString(undefined, { maximumSignificantDigits: 3 }) : "–";
      return element("span", index ? "second" : "first", element("strong", "", shown), ` ${unit}`);
    });
    figure.querySelector(".readings").replaceChildren(...readings);
  });
}

byId("charted").addEventListener("change", draw);
