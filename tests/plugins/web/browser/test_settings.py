"""The Models and Plugins views."""

import re
import shutil
import subprocess

import pytest

from tests.model_server import Hold, ModelServer, Reply
from tests.plugins.web.browser.test_inspect import visit
from tests.plugins.web.browser.test_ui import expect, press, ready, say
from tests.plugins.web.rig import EXAMPLES, GREET
from tests.plugins.web.test_keys import KEY, OTHER_KEY, checking, keys_at

pytestmark = pytest.mark.browser


def save(page, name, button="Save", *, fresh=True, refused=None, **typed):
    if fresh:
        visit(page, f"/settings/models?provider={name}")
    form = page.get_by_role("form", name=name, exact=True)
    for field, text in typed.items():
        form.locator(f"[name={field}]").fill(text)
    if refused:
        form.get_by_role("button", name=button, exact=True).click()
        expect(form.locator(".outcome")).to_contain_text(refused)
        assert not re.search("snaffle auth|--base-url|patch.yml", form.locator(".outcome").text_content())
    else:
        with page.expect_navigation():
            form.get_by_role("button", name=button, exact=True).click()
        ready(page)


def test_providers_are_saved_as_meant_and_a_reply_goes_on(open_ui):
    hold = Hold()

    def answer(received):
        return Reply(["Half", hold, " and half."]) if "Hi." in received.user_texts else checking(received)

    with ModelServer(checking) as first, ModelServer(answer) as moved:
        page = open_ui(with_model=False)
        save(page, "compatible", "Save and test", refused="base URL", model="m")
        save(page, "openrouter", "Use as default", refused="Type an API key", model="typo")
        save(page, "openrouter", base_url=first.url, key=KEY)
        old = page.context.new_page()
        visit(old, "/settings/models?provider=openrouter")
        save(page, "openrouter", base_url=moved.url, key=KEY)
        save(old, "openrouter", fresh=False, model="right")
        expect(old.get_by_role("heading", name="New sessions use openrouter/right")).to_be_visible()

        visit(old, "/")
        say(old, "Hi.")
        expect(old.locator("#draft")).to_contain_text("Half")
        save(page, "deepseek", base_url=first.url, key=OTHER_KEY)
        save(
            page, "openrouter", "Save and test", refused="key is missing or wrong", key="sk-wrong-0123456789"
        )
        save(page, "openrouter", refused="http://", base_url="nowhere")
        expect(page.get_by_role("heading", name="New sessions use openrouter/right")).to_be_visible()
        hold.release()
        expect(old.locator(".reply")).to_have_text("Half and half.")
        save(page, "openrouter", "Save and test")
        assert keys_at(moved) == [KEY, "sk-wrong-0123456789", KEY] and not first.requests
        assert moved.requests[0].body["model"] == "right"


def test_plugins_say_what_they_do_and_change_beside_a_broken_one(open_ui, tmp_path):
    shutil.copy(EXAMPLES / "greet/configurable.py", tmp_path / "greet.py")
    (other := tmp_path / "other.py").write_text('"""Does <b>nothing</b>."""\ndef apply(): ...\n')
    (tmp_path / "apart.py").write_text('"""Keeps apart."""\ndef apply(): ...\n')
    rows = "[{id: other, name: ./other.py}, {id: apart, name: ./apart.py, process: true}]"
    (more := tmp_path / "more.yml").write_text(f"- insert: {rows}")
    page = open_ui(shutil.copy(GREET, tmp_path), more)
    visit(page, "/plugins")
    expect(page.locator(".catalogue tr", has_text="apart")).to_contain_text(
        "Keeps apart. In its own process."
    )
    expect(page.locator(".catalogue")).to_contain_text("Does <b>nothing</b>.")
    assert all(page.locator(".catalogue td + td").all_inner_texts())

    def configure(text):
        page.get_by_label("Config").fill(text)
        with page.expect_navigation():
            page.keyboard.press("Control+Enter")
        ready(page)
        return expect(page.locator("#toasts"))

    visit(page, "/plugins/greet")
    expect(page.locator("#detail")).to_contain_text("In Snaffle's process, on trio")
    other.write_text("def apply(:\n")
    expect(page.locator("#failure")).to_contain_text("SyntaxError")
    configure("greeting: Ahoy").to_have_text("Saved and applied.")
    press(page, "Reload")
    expect(page.locator("#toasts")).to_contain_text("eloaded")
    press(page, "Disable")
    expect(page.locator("#detail .badge")).to_have_text("disabled")
    configure("greeting: Hi").to_contain_text("not applied or checked until greet is enabled")
    expect(page.locator("#failure")).to_contain_text("SyntaxError")
    visit(page, "/plugins/other")
    press(page, "Disable")
    expect(page.locator("#failure")).to_have_text("")

    asked = []
    page.on("dialog", lambda dialog: (asked.append(dialog.message), dialog.dismiss()))
    for id in ("permissions", "secrets"):
        visit(page, f"/plugins/{id}")
        press(page, "Disable")
        assert asked.pop().startswith(f"{id} is a policy.")
        expect(page.locator("#detail .badge")).to_have_text("active")

    page.server.terminate()
    expect(page.locator("#offline")).to_contain_text("another port")
    listed = subprocess.run(
        [*page.server.args[:3], "tools", "--patch", GREET], capture_output=True, text=True
    )
    assert listed.returncode == 0 and "greet" in listed.stdout, listed.stderr
