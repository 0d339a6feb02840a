// DOM helpers. Text only ever enters the page as text nodes, never as markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), className ? { className } : {});
  made.append(...children);
  return made;
}

export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);

/** Skips the update if the text is unchanged, so that a screen reader does not repeat the text. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Takes [label, value] pairs, and keeps the selected value if it is still an option. */
export function setOptions(select, pairs, chosen = select.value) {
  const values = pairs.map(([, value]) => value);
  if (JSON.stringify(values) === JSON.stringify([...select.options].map((option) => option.value))) return;
  select.replaceChildren(...pairs.map(([label, value]) => new Option(label, value, false, value === chosen)));
}

/** Keeps a field's value in the browser's storage. */
export function remember(field, storage, onChange = () => {}) {
  const [name, property] = [field.id || field.name, field.type === "checkbox" ? "checked" : "value"];
  const stored = storage.getItem(name);
  if (stored !== null) field[property] = property === "checked" ? stored === "true" : stored;
  field.addEventListener("input", () => {
    storage.setItem(name, field[property]);
    onChange();
  });
}
