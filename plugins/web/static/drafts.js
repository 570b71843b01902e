// What is typed or attached stays in this browser until it is sent, whatever becomes of the tab.
// A field takes part by having `data-keep="NAME"`.
import { $$, on } from "./dom.js";

const prefix = `draft ${document.body.dataset.session} `;

export const recall = (name) => localStorage.getItem(prefix + name);

export function remember(name, text) {
  localStorage.removeItem(prefix + name);
  try {
    if (text !== null) localStorage.setItem(prefix + name, text);
  } catch {
    // The storage is full. The text is still in its field, and can be sent.
  }
}

export function fill(field, text) {
  if (field.value !== text) field.value = text;
  remember(field.dataset.keep, text === field.defaultValue ? null : text);
}

// Fills the fields that have a draft. With `all`, the others go back to their defaults.
export function restore(all) {
  for (const field of $$("[data-keep]")) {
    const text = recall(field.dataset.keep) ?? (all ? field.defaultValue : field.value);
    if (field.value !== text) field.value = text;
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
  for (const key of Object.keys(localStorage)) if (key.startsWith(prefix)) localStorage.removeItem(key);
  rememberFiles([]);
});
addEventListener("storage", ({ key }) => key?.startsWith(prefix) && restore(true));
addEventListener("pageshow", ({ persisted }) => persisted && restore(true));
restore();
