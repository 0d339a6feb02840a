// The images that go with the next message: chosen, pasted or dropped.

import { showError } from "./errors.js";
import { byId, element } from "./page.js";

let urls = [];

export const hasImages = () => urls.length > 0;

export const thumbnail = (url) => Object.assign(element("img", "thumbnail"), { src: url, alt: "Your image" });

/** Returns the images' data URLs, and clears them. */
export function takeImages() {
  const taken = urls;
  setImages([]);
  return taken;
}

export function setImages(given) {
  urls = given;
  byId("attached").replaceChildren(...urls.map((url, number) => {
    const button = Object.assign(element("button", "", thumbnail(url), "Remove"), { type: "button" });
    button.addEventListener("click", () => setImages(urls.toSpliced(number, 1)));
    return button;
  }));
}

async function add(files) {
  try {
    for (const file of files) {
      const url = await new Promise((resolve, reject) => {
        const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
        reader.readAsDataURL(file);
      });
      setImages([...urls, url]);
    }
  } catch {
    showError(byId("chat-error"), new Error("That file could not be read."));
  }
}

function addFrom(transfer, event) {
  const files = [...transfer.files].filter((file) => file.type.startsWith("image/"));
  if (files.length) event.preventDefault();
  add(files);
}

byId("attach").addEventListener("click", () => byId("files").click());
byId("files").addEventListener("change", ({ target }) => add([...target.files]).then(() => (target.value = "")));
byId("draft").addEventListener("paste", (event) => addFrom(event.clipboardData, event));
byId("draft").addEventListener("drop", (event) => addFrom(event.dataTransfer, event));
