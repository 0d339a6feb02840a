// Helps to build the page. Text only ever enters it as text nodes, never as markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), className ? { className } : {});
  made.append(...children);
  return made;
}

export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);

/** Leaves the same text alone, so that a screen reader does not repeat it. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Takes [label, value] pairs, and keeps the choice if it is still among them. */
export function setOptions(select, pairs) {
  const values = pairs.map(([, value]) => value);
  if (JSON.stringify(values) === JSON.stringify([...select.options].map((each) => each.value))) return;
  const chosen = select.value;
  select.replaceChildren(...pairs.map(([label, value]) => new Option(label, value, false, value === chosen)));
}
