// Shows an error beside the control that it is about, until its cause is gone.

import { explain, isPassing } from "./api.js";
import { setText } from "./page.js";

export function showError(node, error) {
  node.classList.add("error");
  node.classList.toggle("passing", isPassing(error));
  setText(node, explain(error));
}

export function clearError(node) {
  node.classList.remove("error", "passing");
  setText(node, "");
}

/** For when the server answers again. */
export const clearPassingErrors = () => document.querySelectorAll(".passing").forEach(clearError);
