// The page's one stream from the server. It resumes from the last event that the page has.
import { $, api, sync, toast } from "./dom.js";

export const live = new EventTarget();
export const cursor = { after: Number(document.body.dataset.after ?? 0), q: "", count: "" };

const LOST = `The connection is lost. Trying again… If snaffle web now runs on another port than ${location.port}, open the address that it printed.`;

let source;
let retry;

function apply(update) {
  live.dispatchEvent(new CustomEvent("before", { detail: update }));
  for (const [id, html] of Object.entries(update.regions ?? {})) {
    const region = document.getElementById(id);
    if (region) sync(region, html);
  }
  for (const notice of update.notices ?? []) toast(notice.text, notice.level);
  live.dispatchEvent(new CustomEvent("update", { detail: update }));
  cursor.after = update.after ?? cursor.after;
}

function disconnect() {
  source?.close();
  clearTimeout(retry);
}

export function connect() {
  disconnect();
  // A browser allows six connections to a server, so a tab that is not shown gives its own up.
  if (document.hidden) return;
  const { session = "", item = "" } = document.body.dataset;
  const query = new URLSearchParams({ view: document.documentElement.dataset.view, session, item, ...cursor });
  source = new EventSource(`/ui/live?${query}`);
  source.onopen = () => ($("#offline").hidden = true);
  source.onmessage = (message) => apply(JSON.parse(message.data));
  source.onerror = () => {
    disconnect();
    retry = setTimeout(recover, 500);
  };
}

async function recover() {
  try {
    const { session } = document.body.dataset;
    await api("GET", session ? `/api/sessions/${session}` : "/api/approvals");
    // A page that is left while it pairs can cost the browser its credentials. `pair` is in boot.js.
    await pair(false);
    connect();
  } catch (error) {
    if (error.status === 404) return location.assign("/");
    $("#offline").hidden = false;
    $("#offline").textContent = error.status ? error.message : LOST;
    retry = setTimeout(recover, 1500);
  }
}

document.addEventListener("visibilitychange", connect);
addEventListener("pagehide", disconnect);
addEventListener("pageshow", (event) => event.persisted && connect());
