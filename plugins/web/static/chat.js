// The transcript: new items, the streaming reply, its clocks, and keeping the reader's place.
import "./composer.js";
import { $, $$, api, on, parse } from "./dom.js";
import { cursor, live } from "./live.js";

const scroller = $("#scroller");
const fromEnd = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;
const measure = () => `${scroller.clientWidth} ${scroller.clientHeight}`;
let following = true;
let place = 0;
let size = "";

function toEnd() {
  scroller.scrollTop = scroller.scrollHeight;
  place = scroller.scrollTop;
  following = $("#latest").hidden = true;
}

// Any move up lets go of the end, however small, and coming back near the end takes hold of it again.
function noticeScroll() {
  if (size === measure() && scroller.scrollTop !== place) {
    following = $("#latest").hidden = fromEnd() < (scroller.scrollTop < place ? 2 : 60);
  }
  place = scroller.scrollTop;
}

// An output that is being read stays as it is, until its reader is back at its end. That end is scrollTop 0.
const withheld = new WeakMap();

function replace(shown, item) {
  const read = $$(".tail", shown).find((tail) => tail.scrollTop < -2);
  if (!read) return shown.replaceWith(item);
  withheld.set(shown, item);
  shown.className = `${item.className} behind`;
  $("summary", shown).replaceWith($("summary", item).cloneNode(true));
  read.onscroll = () => read.scrollTop >= -2 && catchUp(shown);
}

function catchUp(shown) {
  shown.replaceWith(withheld.get(shown));
  if (following) toEnd();
}
on("click", ".behind .newer", (button) => catchUp(button.closest(".behind")));

const skew = Number(document.body.dataset.now) - Date.now() / 1000;

function tick() {
  const now = Date.now() / 1000 + skew;
  for (const part of $$("[data-from][hidden]").filter(({ dataset }) => now >= dataset.from)) {
    part.replaceChildren($("template", part).content);
    part.hidden = false;
  }
  for (const part of $$("[data-until]")) part.hidden = now > part.dataset.until;
  for (const time of $$("time[data-at]")) {
    const seconds = Math.round(Math.abs(now - time.dataset.at));
    time.textContent = seconds < 60 ? `${seconds} s` : `${Math.floor(seconds / 60)} min ${seconds % 60} s`;
  }
  if (following) toEnd();
}

let tail = [];
live.addEventListener("before", noticeScroll);
live.addEventListener("update", ({ detail: { transcript, items, draft } }) => {
  if (transcript !== undefined) {
    $("#transcript").replaceChildren(...parse(transcript));
    watchEarlier();
  }
  for (const item of parse(items ?? "")) {
    const shown = document.getElementById(item.id);
    if (shown) replace(shown, item);
    else if (Number(item.dataset.seq) > cursor.after) $("#transcript").append(item);
  }
  if (draft) {
    const preview = $("#draft");
    for (const element of draft.reset ? [...preview.children] : tail) element.remove();
    tail = parse(draft.tail);
    preview.append(...parse(draft.settled), ...tail);
    if (draft.reasoning) $(".thinking p", preview).append(draft.reasoning);
  }
  tick();
});
setInterval(() => {
  noticeScroll();
  if ($("time[data-at], [data-from]")) tick();
}, 1000);

scroller.onscroll = noticeScroll;
// The end stays in view when the composer grows, a keyboard comes up or the window changes.
new ResizeObserver(() => {
  size = measure();
  if (following) toEnd();
}).observe(scroller);
$("#latest").onclick = toEnd;
$("#composer").addEventListener("sent", toEnd);
// Opening a fold is reading it, so the page must not move on from there.
on("click", "#transcript details:not([open]) > summary", () => {
  requestAnimationFrame(() => (following = $("#latest").hidden = fromEnd() < 60));
});

const earlier = new IntersectionObserver(
  async (entries) => {
    const { target, isIntersecting } = entries.at(-1);
    if (!isIntersecting) return;
    earlier.unobserve(target);
    const { html } = await api("GET", target.dataset.earlier).catch(() => ({}));
    if (html === undefined) return setTimeout(watchEarlier, 2000);
    const below = scroller.scrollHeight - scroller.scrollTop;
    target.replaceWith(...parse(html));
    scroller.scrollTop = scroller.scrollHeight - below;
    watchEarlier();
  },
  { root: scroller, rootMargin: "1200px" },
);
const watchEarlier = () => $$("[data-earlier]").forEach((marker) => earlier.observe(marker));

tick();
watchEarlier();
