// The rows are all one height, so only those near the viewport need be in the page.
import { $, $$, api, coalesced, on, sync } from "./dom.js";
import { cursor, live } from "./live.js";

const ROW = 32;
const MARGIN = 100;
const base = `/ui/sessions/${document.body.dataset.session}`;
const [scroller, sheet, rows, filters] = ["#rows-scroller", "#sheet", "#rows", "#filters"].map((id) => $(id));

let selected = Number(new URLSearchParams(location.search).get("event"));
let shown = { start: 0, end: 0, total: 0 };
let reveal = selected;
let following = false;
let anchor = 0;

const query = (more) => new URLSearchParams([...new FormData(filters), ...Object.entries(more)].filter(([, v]) => v));
const remember = () => history.replaceState(null, "", `?${query({ event: selected })}`.replace(/\?$/, location.pathname));
const inView = () => Math.ceil(scroller.clientHeight / ROW);
const topRow = () => rows.children[Math.ceil(scroller.scrollTop / ROW) - shown.start];

function mark() {
  // Tab stops at one row, and goes on to the inspector.
  const stop = $(`#row-${selected}`) ?? topRow();
  for (const row of rows.children) {
    row.ariaCurrent = Number(row.dataset.seq) === selected ? "true" : null;
    row.tabIndex = row === stop ? 0 : -1;
  }
  const inspected = $("#inspector [data-bar]")?.dataset.bar;
  for (const bar of $$("#timeline [data-seq]")) bar.classList.toggle("selected", bar.dataset.seq === inspected);
}

const loadRows = coalesced(async () => {
  const [around, toEnd] = [reveal || (following ? cursor.after : 0), following && !reveal];
  [reveal, following] = [0, false];
  const start = Math.max(Math.floor(scroller.scrollTop / ROW) - MARGIN, 0);
  shown = await api("GET", `${base}/rows?${query({ start, count: inView() + 2 * MARGIN, around })}`);
  sheet.style.height = `${shown.total * ROW}px`;
  rows.style.top = `${shown.start * ROW}px`;
  sync(rows, shown.html);
  $("#count").textContent = `${shown.total.toLocaleString()} ${shown.total === 1 ? "event" : "events"}`;
  $("#no-rows").hidden = shown.total > 0;
  if (toEnd) scroller.scrollTop = scroller.scrollHeight;
  else if (around) scroller.scrollTop = shown.index * ROW - scroller.clientHeight / 2;
  mark();
});

const loadTimeline = coalesced(async () => {
  const { html, sources, types, turns } = await api("GET", `${base}/timeline?${query({})}`);
  sync($("#timeline"), html);
  filters.elements.turn.max = turns;
  for (const [select, values] of [[filters.elements.source, sources], [filters.elements.type, types]]) {
    const known = new Set([...select.options].map((option) => option.value));
    select.append(...values.filter((value) => !known.has(value)).map((value) => new Option(value)));
  }
  mark();
});

const inspect = coalesced(async () => {
  const { html } = selected ? await api("GET", `${base}/events/${selected}`) : { html: "" };
  const wasInside = $("#inspector").contains(document.activeElement);
  $("#inspector").hidden = !selected;
  sync($("#inspector"), html);
  // On a narrow screen the inspector covers the rows, and the focus must not be lost with them.
  const covers = !rows.checkVisibility({ visibilityProperty: true });
  if ((wasInside || covers) && !$("#inspector").contains(document.activeElement)) $("#inspector").focus();
  mark();
});

function select(seq) {
  selected = seq;
  anchor = 0;
  $("#inspector").scrollTop = 0;
  remember();
  mark();
  inspect();
}

function close() {
  const row = $("[aria-current]", rows);
  select(0);
  $("#inspector").hidden = true;
  row?.focus();
}

on("click", "[data-seq]", (target, event) => {
  if (event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  select(Number(target.dataset.seq));
  if (rows.contains(target)) return;
  reveal = selected;
  loadRows();
});
on("click", "#close-inspector", close);

async function move(way) {
  if (selected && !$(`#row-${selected}`)) {
    reveal = selected;
    await loadRows();
  }
  const isPast = (row) => (row.dataset.seq - selected) * way > 0;
  const next = selected ? [...rows.children][way > 0 ? "find" : "findLast"](isPast) : topRow();
  if (!next) return;
  next.focus({ preventScroll: true });
  next.scrollIntoView({ block: "nearest" });
  select(Number(next.dataset.seq));
}

addEventListener("keydown", (event) => {
  const way = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (event.target.closest("dialog, #sidebar") || $(":popover-open")) return;
  if (event.key === "Escape" && selected && !event.target.matches("[type=search]:not(:placeholder-shown)")) close();
  // These have a use of their own for the arrows.
  if (!way || event.altKey || event.target.matches("select, [type=number], pre")) return;
  event.preventDefault();
  move(way);
});

scroller.onscroll = () => {
  const top = scroller.scrollTop / ROW;
  const nearStart = shown.start > 0 && top < shown.start + MARGIN / 2;
  const nearEnd = shown.end < shown.total && top + inView() > shown.end - MARGIN / 2;
  if (nearStart || nearEnd) loadRows();
  else mark();
};
for (const type of ["wheel", "pointerdown"]) scroller.addEventListener(type, () => (anchor = 0), { passive: true });
filters.onsubmit = (event) => event.preventDefault();
filters.oninput = (event) => {
  // The list keeps its place: at the chosen event, or else at the one that was in the middle before the filter.
  const middle = rows.children[Math.floor((scroller.scrollTop + scroller.clientHeight / 2) / ROW) - shown.start];
  anchor ||= selected || Number((scroller.scrollTop ? middle : topRow())?.dataset.seq ?? 0);
  reveal = anchor;
  remember();
  loadRows();
  if (event.target.name === "turn") loadTimeline();
};

let refresh;
live.addEventListener("update", ({ detail }) => {
  if (!(detail.after > cursor.after)) return;
  refresh ??= setTimeout(() => {
    refresh = undefined;
    following = !selected && scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < ROW;
    loadRows();
    loadTimeline();
    inspect();
  }, 250);
});

await Promise.all([loadRows(), loadTimeline(), inspect()]);
