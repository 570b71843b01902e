// Runs before the page is drawn: takes the token out of the address, signs in, and applies the chosen theme.
if (location.hash.startsWith("#token=")) {
  localStorage.token = location.hash.slice("#token=".length);
  delete localStorage.paired;
  history.replaceState(null, "", location.pathname);
  const wanted = JSON.parse(localStorage.wanted ?? "{}");
  if (Date.now() < wanted.until) location.replace(wanted.address);
}
if (localStorage.theme) document.documentElement.dataset.theme = localStorage.theme;

// Gives the browser the token as HTTP credentials, which it then sends with each request to this port.
async function pair(locked) {
  const { token } = localStorage;
  // With a wrong one, the browser would ask the user for a password.
  if (!(await fetch("/api/approvals", { headers: { authorization: `Bearer ${token}` } })).ok) return;
  const request = new XMLHttpRequest();
  request.open("GET", "/pair", true, "snaffle", token);
  request.onload = () => {
    if (request.status === 204) localStorage.paired = "yes";
    // A link from another site arrives without the strict cookie, and a restarted browser has none.
    if (!locked || Date.now() - sessionStorage.retried < 5000) return;
    sessionStorage.retried = Date.now();
    location.replace(location.origin + location.pathname + location.search);
  };
  request.send();
}

const locked = document.documentElement.dataset.view === "locked";
if (!locked) delete sessionStorage.retried, delete localStorage.wanted;
// Signing in leads back to the address that was refused, and a refused tab lets itself in once another has.
if (locked && location.pathname !== "/") {
  localStorage.wanted = JSON.stringify({ address: location.href, until: Date.now() + 600_000 });
  addEventListener("storage", ({ key, newValue }) => key === "paired" && newValue && location.reload());
}
if (localStorage.token && (locked || !localStorage.paired)) pair(locked).catch(() => {});
