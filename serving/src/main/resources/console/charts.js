// Draws the server's metrics as they change.

import { call } from "./api.js";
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
  const text = await (await call("GET", "metrics")).text();
  const values = [...text.matchAll(LINE)].map(([, name, model, value]) => [name, model.replace(/\\(.)/g, "$1"), +value]);
  const time = performance.now();
  samples = [...samples.filter((sample) => time - sample.time < SPAN_MILLIS), { time, values }];
  const models = [...new Set(values.map(([, model]) => model))];
  setOptions(byId("charted"), [["All models", ""], ...models.map((model) => [model, model])]);
  draw();
}

function valueOf({ time, values }, name) {
  const chosen = byId("charted").value;
  const matching = values.filter(([metric, model]) => metric === name && (!chosen || model === chosen));
  return name === "seconds" ? time / 1000 : matching.reduce((sum, [, , value]) => sum + value, 0);
}

function pointsOf(figureOf) {
  return samples.map((sample) => {
    const before = samples.find((earlier) => sample.time - earlier.time <= MEAN_MILLIS);
    const grown = (name) => Math.max(0, valueOf(sample, name) - valueOf(before, name));
    return [sample.time, figureOf((name) => valueOf(sample, name), grown)];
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
  if (byId("charts-page").hidden) return;
  CHARTS.forEach(({ series }, number) => {
    const [figure, lines] = [figures[number], Object.values(series).map(pointsOf)];
    const top = roundUp(Math.max(0, ...lines.flat().map(([, value]) => value).filter(Number.isFinite)));
    [top, top / 2].forEach((tick, index) => (figure.querySelectorAll("text")[index].textContent = tick.toLocaleString()));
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
