import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.plugins.web.browser.test_ui import expect, press, ready, say

pytestmark = pytest.mark.browser


def test_a_page_on_another_port_can_do_nothing_and_its_link_still_signs_in(open_ui, tmp_path, request):
    page = open_ui()
    origin = page.url.partition("/#")[0].rstrip("/")
    (tmp_path / "index.html").write_text(f'<a href="{page.sign_in_url}">Open</a>')
    site = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    request.addfinalizer(site.server_close)
    threading.Thread(target=site.serve_forever, daemon=True).start()
    request.addfinalizer(site.shutdown)
    for host in ("127.0.0.1", "localhost"):
        other = page.context.new_page()
        other.goto(f"http://{host}:{site.server_port}")
        attempt = (
            "(url) => fetch(url, {method: 'POST', mode: 'no-cors', credentials: 'include'}).catch(String)"
        )
        other.evaluate(attempt, f"{origin}/api/sessions")
        read = "(url) => fetch(url, {credentials: 'include'}).then(() => 'read', () => 'refused')"
        assert other.evaluate(read, f"{origin}/api/sessions") == "refused"
    assert page.evaluate("fetch('/api/sessions').then((it) => it.json())") == []
    page.context.clear_cookies()
    other.get_by_role("link").click()
    expect(other.get_by_label("Message", exact=True)).to_be_visible()


def test_the_cookie_that_other_ports_are_sent_reads_nothing(open_ui, model):
    model.script.append("Private.")
    page = open_ui()
    say(page, "Hi.")
    expect(page.locator(".reply")).to_have_text("Private.")
    page.wait_for_function("() => localStorage.paired")
    (cookie,) = page.context.cookies()
    assert cookie["httpOnly"] and cookie["sameSite"] == "Strict"
    assert page.request.get(page.url).status == 401  # It has the browser's cookies, and nothing else.
    page.context.clear_cookies()
    page.reload()
    expect(page.locator(".reply")).to_have_text("Private.")


def test_a_first_message_that_is_refused_does_not_settle_the_workspace(open_ui, model, tmp_path):
    model.script.append("Here.")
    (tmp_path / "other").mkdir()
    page = open_ui()
    ready(page)
    page.locator("#message").fill("/nothing")
    page.keyboard.press("Enter")
    expect(page.locator(".toast")).to_contain_text("There is no command")
    expect(page.locator("#composer")).not_to_have_attribute("aria-busy", "true")
    page.locator("#workspace").fill("other")
    say(page, "Hi.")
    listed = page.evaluate("fetch('/api/sessions').then((it) => it.json())")
    assert [session["workspace"] for session in listed] == [str(tmp_path / "other")]


def test_an_unreadable_session_can_be_deleted_once_that_is_confirmed(open_ui, home):
    (home / "sessions").mkdir()
    (log := home / "sessions/broken.jsonl").write_text("junk\n")
    page = open_ui()
    page.get_by_role("link", name="Unreadable session").click()
    expect(page.locator("main")).to_contain_text("is damaged at line 1")
    ready(page)
    page.once("dialog", lambda dialog: dialog.dismiss())
    press(page, "Delete this session")
    page.reload()
    ready(page)
    assert log.exists()
    page.once("dialog", lambda dialog: dialog.accept())
    press(page, "Delete this session")
    expect(page.locator("#composer")).to_be_visible()
    assert not log.exists()
