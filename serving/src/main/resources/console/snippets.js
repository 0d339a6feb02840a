// Writes a request as a program. The key is left to the environment, so that a snippet can be shared.

import { urlOf } from "./api.js";

const NOT_OPENAIS = ["top_k", "min_p", "repetition_penalty"];

const inShell = (text) => `'${text.replaceAll("'", "'\\''")}'`;

/** JSON, with a line for each message. It is Python too, but for `true`. */
function literal(value, indent) {
  if (!Array.isArray(value) || typeof value[0] !== "object") return JSON.stringify(value);
  const rows = value.map(({ role, content }) => `${indent}${indent}{"role": "${role}", "content": ${literal(content)}}`);
  return `[\n${rows.join(",\n")}\n${indent}]`;
}

function curl(body, hasKey) {
  const fields = Object.entries(body).map(([name, value]) => `  "${name}": ${literal(value, "  ")}`);
  return [
    `curl -N ${inShell(urlOf("v1/chat/completions"))}`,
    ...(hasKey ? ['-H "Authorization: Bearer $HEADRACE_API_KEY"'] : []),
    "-H 'Content-Type: application/json'",
    `-d ${inShell(`{\n${fields.join(",\n")}\n}`)}`,
  ].join(" \\\n  ");
}

function python(body, hasKey) {
  const entries = Object.entries(body);
  const extras = entries.filter(([name]) => NOT_OPENAIS.includes(name));
  const usual = entries.filter((each) => !extras.includes(each));
  const keywords = [...usual, ...(extras.length ? [["extra_body", Object.fromEntries(extras)]] : [])];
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
