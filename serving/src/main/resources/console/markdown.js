// Builds elements from Markdown. `marked` only parses: its HTML is never used, so a model's text stays text.

import { Lexer } from "./marked.js";
import { element } from "./page.js";

const TAGS = { paragraph: "p", strong: "strong", em: "em", del: "del", blockquote: "blockquote", list_item: "li" };

/** `show` makes the nodes for a piece of plain text. It gets the pieces in order. */
export function renderMarkdown(source, show) {
  const all = (tokens) => tokens.flatMap(one);
  const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", ...all(cell.tokens))));

  function one(token) {
    switch (token.type) {
      case "space":
      case "def":
        return [];
      case "br":
      case "hr":
        return element(token.type);
      case "heading":
        return element(`h${Math.min(6, token.depth + 2)}`, "", ...all(token.tokens));
      case "code":
        return element("pre", "", element("code", "", ...show(token.text)));
      case "codespan":
        return element("code", "", ...show(token.text));
      case "list":
        return Object.assign(element(token.ordered ? "ol" : "ul", "", ...all(token.items)), { start: token.start });
      case "table":
        return element("table", "", row("th", token.header), ...token.rows.map((cells) => row("td", cells)));
      case "link":
        return /^(https?|mailto):/i.test(token.href) ? link(token.href, all(token.tokens)) : show(token.raw);
      case "escape":
        return show(token.text);
      case "text":
        return token.tokens ? all(token.tokens) : show(token.raw);
      default: // HTML and images are shown as they were written.
        if (TAGS[token.type]) return element(TAGS[token.type], "", ...all(token.tokens));
        return token.block ? element("p", "", ...show(token.raw)) : show(token.raw);
    }
  }

  return all(Lexer.lex(source));
}

const link = (href, children) =>
  Object.assign(element("a", "", ...children), { href, title: href, target: "_blank", rel: "noreferrer" });
