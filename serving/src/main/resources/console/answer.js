// Shows one answer as it streams, with each token's probability.

import { byId, element, setText } from "./page.js";

const LEVELS = [0.8, 0.5, 0.2, 0.05, -1]; // The probability thresholds in the legend.

const percent = (logprob) => `${(100 * Math.exp(logprob)).toPrecision(3)}%`;

export class Answer {
  node = Object.assign(element("p"), { tabIndex: 0 });
  footer = element("div", "quiet");
  text = "";
  hasBegun = false;
  #start = performance.now();
  #firstMillis;
  #pending = []; // Tokens that have given no text yet, such as the first bytes of a character.
  #descriptions = new Map();

  constructor() {
    this.node.addEventListener("pointerover", (event) => this.#choose(event.target));
    this.node.addEventListener("keydown", (event) => {
      const tokens = [...this.#descriptions.keys()];
      const index = tokens.findIndex((span) => span.classList.contains("chosen"));
      const next = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: tokens.length - 1 }[event.key];
      if (!tokens[next]) return;
      event.preventDefault();
      this.#choose(tokens[next]);
      tokens[next].scrollIntoView({ block: "nearest" });
    });
  }

  add({ choices: [choice], usage }) {
    const millis = performance.now() - this.#start;
    this.hasBegun = true;
    this.#firstMillis ??= millis;
    if (usage) {
      const rate = ((1000 * usage.completion_tokens) / millis).toFixed(1);
      const first = Math.round(this.#firstMillis);
      this.footer.textContent = `${usage.completion_tokens} tokens, ${rate} a second, the first after ${first} ms`;
    }
    this.#pending.push(...(choice?.logprobs?.content ?? []));
    this.#write(choice?.delta.reasoning_content, "reasoning");
    this.#write(choice?.delta.content, "");
    this.text += choice?.delta.content ?? "";
  }

  #write(text, kind) {
    if (!text) return;
    const [span, tokens] = [element("span", kind, text), this.#pending.splice(0)];
    this.node.append(span);
    if (!tokens.length) return;
    const logprob = tokens.reduce((sum, token) => sum + token.logprob, 0);
    span.classList.add(`p${LEVELS.findIndex((threshold) => Math.exp(logprob) > threshold)}`);
    const topLogprobs = tokens[0].top_logprobs.map((top) => `${JSON.stringify(top.token)} ${percent(top.logprob)}`);
    this.#descriptions.set(span, `${JSON.stringify(text)} ${percent(logprob)}.  Likeliest: ${topLogprobs.join(", ")}`);
  }

  #choose(span) {
    if (!this.#descriptions.has(span)) return;
    document.querySelector(".chosen")?.classList.remove("chosen");
    span.classList.add("chosen");
    setText(byId("token"), this.#descriptions.get(span));
  }
}
