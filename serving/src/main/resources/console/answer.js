// Shows one answer as it streams: its reasoning apart, its Markdown, and each token's probability.

import { renderMarkdown } from "./markdown.js";
import { byId, element, setText } from "./page.js";

const LEVELS = [0.8, 0.5, 0.2, 0.05, -1]; // The probability thresholds in the legend.

const percent = (logprob) => `${(100 * Math.exp(logprob)).toPrecision(3)}%`;

/** The reasoning or the content, as pieces that each came with their tokens. */
class Part {
  text = "";
  node = element("div", "markdown");
  #pieces = [];

  add(text, tokens) {
    const logprob = tokens.reduce((sum, token) => sum + token.logprob, 0);
    const rivals = tokens[0]?.top_logprobs.map((top) => `${JSON.stringify(top.token)} ${percent(top.logprob)}`);
    this.text += text;
    this.#pieces.push({
      end: this.text.length,
      className: rivals && `p${LEVELS.findIndex((threshold) => Math.exp(logprob) > threshold)}`,
      description: rivals && `${JSON.stringify(text)} ${percent(logprob)}.  Likeliest: ${rivals.join(", ")}`,
    });
  }

  /** Finds each rendered line in the source, to colour it. Blocks that are unchanged stay, with their selection. */
  draw() {
    let [cursor, number] = [0, 0];
    const colour = (line) => {
      const spans = [];
      let start = this.text.indexOf(line, cursor);
      if (start < 0) return [line];
      for (cursor = start + line.length; start < cursor; start = this.#pieces[number].end) {
        while (this.#pieces[number].end <= start) number++;
        const { end, className, description } = this.#pieces[number];
        spans.push(element("span", className, this.text.slice(start, Math.min(end, cursor))));
        if (description) spans.at(-1).dataset.description = description;
      }
      return spans;
    };
    const blocks = renderMarkdown(this.text, (text) => text.split(/(\n)/).flatMap(colour));
    const old = [...this.node.childNodes];
    const numKept = old.findIndex((block, index) => !block.isEqualNode(blocks[index] ?? null));
    old.slice(numKept < 0 ? old.length : numKept).forEach((block) => block.remove());
    this.node.append(...blocks.slice(this.node.childNodes.length));
  }
}

export class Answer {
  #reasoning = new Part();
  #content = new Part();
  #thoughts = element("details", "reasoning", element("summary", "", "Reasoning"), this.#reasoning.node);
  #start = performance.now();
  #firstMillis;
  #pending = []; // Tokens that have given no text yet, such as the first bytes of a character.
  node = Object.assign(element("div", "answer", this.#content.node), { tabIndex: 0 });
  cut = element("div", "cut");
  footer = element("div", "quiet");
  finishReason = null;

  constructor() {
    this.#thoughts.open = true;
    this.node.addEventListener("pointerover", (event) => choose(event.target));
    this.node.addEventListener("keydown", (event) => {
      const tokens = [...this.node.querySelectorAll("[data-description]")];
      const index = tokens.findIndex((span) => span.classList.contains("chosen"));
      const next = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: tokens.length - 1 }[event.key];
      if (!tokens[next]) return;
      event.preventDefault();
      choose(tokens[next]);
      tokens[next].scrollIntoView({ block: "nearest" });
    });
  }

  get text() {
    return this.#content.text;
  }

  get isEmpty() {
    return !this.#content.text && !this.#reasoning.text;
  }

  /** It is shown at the next `draw`. */
  add({ choices: [choice], usage }) {
    const millis = performance.now() - this.#start;
    this.#pending.push(...(choice?.logprobs?.content ?? []));
    if (choice?.delta.reasoning_content) this.#reasoning.add(choice.delta.reasoning_content, this.#pending.splice(0));
    if (choice?.delta.content) this.#content.add(choice.delta.content, this.#pending.splice(0));
    if (!this.isEmpty) this.#firstMillis ??= millis;
    this.finishReason ??= choice?.finish_reason;
    if (usage) {
      const rate = ((1000 * usage.completion_tokens) / millis).toFixed(1);
      const first = Math.round(this.#firstMillis ?? millis);
      this.footer.textContent = `${usage.completion_tokens} tokens, ${rate} a second, the first after ${first} ms`;
    }
  }

  draw() {
    if (this.#reasoning.text && !this.#thoughts.parentNode) this.node.prepend(this.#thoughts);
    this.#reasoning.draw();
    this.#content.draw();
  }
}

function choose(span) {
  if (!span.dataset.description) return;
  document.querySelector(".chosen")?.classList.remove("chosen");
  span.classList.add("chosen");
  setText(byId("token"), span.dataset.description);
}
