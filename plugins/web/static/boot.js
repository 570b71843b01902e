// Runs before the page is drawn: takes the token out of the address, signs in, and applies the chosen theme.
if (location.hash.startsWith("#token=")) {
  localStorage.token = location.hash.slice("#token=".length);
  delete localStorage.paired;
  history.replaceState(null, "", location.pathname);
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
    location.replace(location.pathname + location.search);
  };
  request.send();
}

const locked = document.documentElement.dataset.view === "locked";
if (!locked) delete sessionStorage.retried;
if (localStorage.token && (locked || !localStorage.paired)) pair(locked).catch(() => {});
