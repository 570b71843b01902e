// The list of sessions. Its search, its length and its place last from page to page of a tab.
import { $, on } from "./dom.js";
import { connect, cursor, live } from "./live.js";

const list = $("#sessions");
const { q = "", count = "", top = 0 } = JSON.parse(sessionStorage.sidebar ?? "{}");
Object.assign(cursor, { q, count });
$("#search").value = q;
list.scrollTop = top;
// The page comes with the plain list. Any other arrives on the stream.
let arriving = Boolean(q || count);
if (q) list.ariaBusy = "true";

addEventListener("pagehide", () => {
  sessionStorage.sidebar = JSON.stringify({ q: cursor.q, count: cursor.count, top: arriving ? top : list.scrollTop });
});

let searching;
on("input", "#search", (input) => {
  clearTimeout(searching);
  searching = setTimeout(() => {
    cursor.q = input.value.trim();
    list.ariaBusy = "true";
    connect();
  }, 200);
});
on("click", "#older", (button) => {
  cursor.count = button.value;
  connect();
});

live.addEventListener("update", ({ detail }) => {
  if (detail.regions?.sessions === undefined) return;
  list.ariaBusy = null;
  if (arriving) list.scrollTop = top;
  arriving = false;
});
