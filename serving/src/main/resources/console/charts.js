// Draws the server's metrics as they change.

import { call } from "./api.js";
import { byId, element, fromTemplate, setOptions } from "./page.js";

const SPAN_MILLIS = 120_000;
const MEAN_MILLIS = 5000; // Requests end too seldom for a figure every second.
const [LEFT, RIGHT, TOP, BOTTOM] = [48, 516, 10, 160]; // The template's.
const LINE = /^headrace_(\w+)\{model="((?:[^"\\]|\\.)*)"\} (\S+)$/gm;

// A series gets a sample's values, and their growth over the last seconds. NaN leaves a gap.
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
  samples = [...samples.filter((each) => time - each.time < SPAN_MILLIS), { time, values }];
  const models = [...new Set(values.map(([, model]) => model))];
  setOptions(byId("charted"), [["All models", ""], ...models.map((each) => [each, each])]);
  draw();
}

function valueOf({ time, values }, name) {
  const chosen = byId("charted").value;
  const own = values.filter(([each, model]) => each === name && (!chosen || model === chosen));
  return name === "seconds" ? time / 1000 : own.reduce((sum, [, , value]) => sum + value, 0);
}

function pointsOf(figureOf) {
  return samples.map((sample) => {
    const before = samples.find((each) => sample.time - each.time <= MEAN_MILLIS);
    const grown = (name) => Math.max(0, valueOf(sample, name) - valueOf(before, name));
    return [sample.time, figureOf((name) => valueOf(sample, name), grown)];
  });
}

/** The next of 2, 4, 6, 8, 10, 20 and so on, so that its half is round too. */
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
    [top, top / 2].forEach((each, index) => (figure.querySelectorAll("text")[index].textContent = each.toLocaleString()));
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
