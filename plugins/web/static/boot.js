// Runs before the page is drawn: takes the token out of the address, and applies the chosen theme.
if (location.hash.startsWith("#token=")) {
  localStorage.token = location.hash.slice("#token=".length);
  history.replaceState(null, "", location.pathname);
  // A link from another site arrives without the strict cookie. Asking again from here sends it.
  if (document.documentElement.dataset.view === "locked") location.replace(location.pathname);
}
if (localStorage.theme) document.documentElement.dataset.theme = localStorage.theme;
