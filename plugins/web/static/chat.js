// The transcript and the composer.
import { $, $$, api, complain, on, parse } from "./dom.js";
import { cursor, live } from "./live.js";

const form = $("#composer");
const input = $("#message");
const scroller = $("#scroller");
let session = document.body.dataset.session;
const unsent = `unsent ${session}`;

function setText(text) {
  sessionStorage[unsent] = input.value = text;
  hint();
}

const giveBack = (texts) => setText([...texts, input.value].filter(Boolean).join("\n\n"));

function hint() {
  const typed = /^\/\S*$/.test(input.value) ? input.value : null;
  for (const command of $$("#commands button")) command.hidden = !command.value.startsWith(typed);
  $("#commands").hidden = !$("#commands button:not([hidden])");
}

async function send(steer) {
  const text = input.value;
  if (!text.trim() || form.ariaBusy === "true") return;
  const model = $("#model").value.trim() || null;
  form.ariaBusy = "true";
  try {
    session ||= (await api("POST", "/api/sessions", { workspace: $("#workspace").value || null, model })).id;
    const answer = await api("POST", `/ui/sessions/${session}/say`, { text, model, steer });
    setText(input.value.startsWith(text) ? input.value.slice(text.length) : input.value);
    if (!document.body.dataset.session) {
      sessionStorage.output = answer.output ?? "";
      return location.assign(`/sessions/${session}`);
    }
    $("#model").value = answer.model;
    showOutput(answer.output);
    toEnd();
  } catch (error) {
    complain(error);
    if (session && !document.body.dataset.session) {
      // The next try may name another workspace. If the message did get through, its session stays.
      if (error.status) await api("DELETE", `/api/sessions/${session}`).catch(() => {});
      session = undefined;
    }
  } finally {
    form.ariaBusy = null;
  }
}

function showOutput(text) {
  $("#output").hidden = !text;
  $("#output pre").textContent = text ?? "";
}

const stop = () => api("POST", `/api/sessions/${session}/stop`).then(({ unsent }) => giveBack(unsent), complain);
const toEnd = () => (scroller.scrollTop = scroller.scrollHeight);
const atEnd = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 60;

form.onsubmit = (event) => {
  event.preventDefault();
  send(event.submitter?.value !== "queue");
  input.focus();
};
input.oninput = () => setText(input.value);
input.onkeydown = (event) => {
  // Safari ends the composition before the Enter that confirms it, and tells only by this key code.
  if (event.isComposing || event.keyCode === 229) return;
  if (event.key === "Enter" && !event.shiftKey && !matchMedia("(pointer: coarse)").matches) {
    event.preventDefault();
    send(!event.altKey);
  } else if (event.key === "Escape" && form.classList.contains("busy")) {
    stop();
  } else if (event.key === "Tab" && !event.shiftKey && !$("#commands").hidden) {
    event.preventDefault();
    $("#commands button:not([hidden])").click();
  }
};
on("keydown", "#composer", (_, event) => {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!step || event.isComposing || $("#commands").hidden) return;
  event.preventDefault();
  const stops = [...$$("#commands button:not([hidden])"), input];
  stops.at((stops.indexOf(event.target) + step) % stops.length).focus();
});
on("click", "#commands button", (command) => {
  setText(`${command.value} `);
  input.focus();
});
on("click", "#stop", stop);
on("click", "#output button", () => showOutput(""));
on("answered", ".queued button", (button, { detail }) => giveBack(detail.unsent));
on("answered", ".approval", () => input.focus());
setText(sessionStorage[unsent] ?? "");

if (session) {
  const transcript = $("#transcript");
  let following = true;
  let tail = [];
  let model = $("#model").value;

  live.addEventListener("before", () => (following = atEnd()));
  live.addEventListener("update", ({ detail: { items, state, draft } }) => {
    for (const item of parse(items ?? "")) {
      const shown = document.getElementById(item.id);
      if (shown) shown.replaceWith(item);
      else if (Number(item.dataset.seq) > cursor.after) transcript.append(item);
    }
    if (draft) {
      const preview = $("#draft");
      for (const element of draft.reset ? [...preview.children] : tail) element.remove();
      tail = parse(draft.tail);
      preview.append(...parse(draft.settled), ...tail);
      if (draft.reasoning) $(".thinking p", preview).append(draft.reasoning);
    }
    if (state) {
      form.classList.toggle("busy", state.busy);
      input.placeholder = state.busy ? "Steer this turn, or queue the next" : "Message";
      if (state.model !== model) model = $("#model").value = state.model;
    }
    if (following) toEnd();
    pinned = $("#latest").hidden = atEnd();
  });
  // The end stays in view when the composer grows, a keyboard comes up or the window changes.
  let pinned = true;
  let size = "";
  const measure = () => `${scroller.clientWidth} ${scroller.clientHeight}`;
  scroller.onscroll = () => {
    if (size === measure()) pinned = $("#latest").hidden = atEnd();
  };
  new ResizeObserver(() => {
    size = measure();
    if (pinned) toEnd();
  }).observe(scroller);
  $("#latest").onclick = toEnd;

  const earlier = new IntersectionObserver(
    async (entries) => {
      const { target, isIntersecting } = entries.at(-1);
      if (!isIntersecting) return;
      earlier.unobserve(target);
      const { html } = await api("GET", target.dataset.earlier).catch(() => ({}));
      if (html === undefined) return setTimeout(watchEarlier, 2000);
      const fromEnd = scroller.scrollHeight - scroller.scrollTop;
      target.replaceWith(...parse(html));
      scroller.scrollTop = scroller.scrollHeight - fromEnd;
      watchEarlier();
    },
    { root: scroller, rootMargin: "1200px" },
  );
  const watchEarlier = () => $$("[data-earlier]").forEach((marker) => earlier.observe(marker));

  showOutput(sessionStorage.output);
  delete sessionStorage.output;
  toEnd();
  watchEarlier();
}
