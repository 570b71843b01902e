// What is typed or attached stays in this browser until it is sent, whatever becomes of the tab.
// A field takes part by having `data-keep="NAME"`.
import { $$, on } from "./dom.js";

const prefix = `draft ${document.body.dataset.session} `;

// Two tabs may each have a draft of their own. A tab with none takes the latest of any tab.
export const recall = (name) => sessionStorage.getItem(prefix + name) ?? localStorage.getItem(prefix + name);

export function remember(name, text) {
  const key = prefix + name;
  if (localStorage.getItem(key) === sessionStorage.getItem(key)) localStorage.removeItem(key);
  sessionStorage.removeItem(key);
  try {
    if (text !== null) for (const storage of [sessionStorage, localStorage]) storage.setItem(key, text);
  } catch {
    // The storage is full. The text is still in its field, and can be sent.
  }
}

export function fill(field, text) {
  if (field.value !== text) field.value = text;
  remember(field.dataset.keep, text === field.defaultValue ? null : text);
}

const restored = new WeakSet();

// Gives each field that is new to the page its draft.
export function restore() {
  for (const field of $$("[data-keep]").filter((field) => !restored.has(field))) {
    restored.add(field);
    const text = recall(field.dataset.keep) ?? field.value;
    if (text !== field.defaultValue) fill(field, text);
  }
}

// Files are too large for local storage.
const shelf = () => caches.open("drafts");
const address = `/files/${document.body.dataset.session}`;
export const recallFiles = async () => (await (await shelf()).match(address))?.json() ?? [];
export const rememberFiles = async (files) =>
  files.length ? (await shelf()).put(address, Response.json(files)) : (await shelf()).delete(address);

on("input", "[data-keep]", (field) => fill(field, field.value));
on("answered", "#delete", () => {
  for (const storage of [sessionStorage, localStorage]) {
    for (const key of Object.keys(storage)) if (key.startsWith(prefix)) storage.removeItem(key);
  }
  rememberFiles([]);
});
addEventListener("pageshow", ({ persisted }) => {
  if (!persisted) return;
  for (const field of $$("[data-keep]")) field.value = recall(field.dataset.keep) ?? field.defaultValue;
});
restore();
