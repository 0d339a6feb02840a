// Renders a request as curl or Python code. The API key comes from the environment, so that a snippet can be shared.

import { urlOf } from "./api.js";

const NON_OPENAI_PARAMS = ["top_k", "min_p", "repetition_penalty"];

const shellQuote = (text) => `'${text.replaceAll("'", "'\\''")}'`;

const withoutImageData = (name, value) => (name === "url" ? value.replace(/,.*/, ",...") : value);

/** JSON, with a line for each message. The result is also valid Python, except for `true`. */
function literal(value, indent) {
  if (!Array.isArray(value) || typeof value[0] !== "object") return JSON.stringify(value);
  const rows = value.map(({ role, content }) => `${indent}${indent}{"role": "${role}", "content": ${JSON.stringify(content, withoutImageData)}}`);
  return `[\n${rows.join(",\n")}\n${indent}]`;
}

function curl(body, hasKey) {
  const fields = Object.entries(body).map(([name, value]) => `  "${name}": ${literal(value, "  ")}`);
  return [
    `curl -N ${shellQuote(urlOf("v1/chat/completions"))}`,
    ...(hasKey ? ['-H "Authorization: Bearer $HEADRACE_API_KEY"'] : []),
    "-H 'Content-Type: application/json'",
    `-d ${shellQuote(`{\n${fields.join(",\n")}\n}`)}`,
  ].join(" \\\n  ");
}

function python(body, hasKey) {
  const entries = Object.entries(body);
  const extras = entries.filter(([name]) => NON_OPENAI_PARAMS.includes(name));
  const standard = entries.filter((entry) => !extras.includes(entry));
  const keywords = [...standard, ...(extras.length ? [["extra_body", Object.fromEntries(extras)]] : [])];
  return `${hasKey ? "import os\n" : ""}from openai import OpenAI

client = OpenAI(
    base_url=${literal(urlOf("v1"))},
    api_key=${hasKey ? 'os.environ["HEADRACE_API_KEY"]' : '"unused"'},
)
stream = client.chat.completions.create(
${keywords.map(([name, value]) => `    ${name}=${value === true ? "True" : literal(value, "    ")},`).join("\n")}
)
for event in stream:
    print(event.choices[0].delta.content or "", end="", flush=True)`;
}

export const SNIPPETS = { curl, Python: python };
