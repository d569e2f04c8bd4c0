import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH")]
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        yield context.new_page()


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_a_chat_is_shown_as_text_beside_the_measured_costs(page, reciter):
    requested, problems = [], []
    page.on("request", lambda request: requested.append(request.url))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.goto(reciter.url)
    say(page, "<i>Hello</i>")
    expect(page.locator(".speed")).to_contain_text("tokens/s")
    expect(page.locator(".reasoning")).to_have_text("Let me see.")
    expect(page.locator(".content")).to_contain_text("It is <b>bold</b>")
    assert page.locator("#turns b, #turns i").count() == 0
    expect(page.locator("#routes")).to_contain_text("emulate/16")
    expect(page.locator("#shapes")).to_contain_text(" ms")
    assert problems == [] and all(url.startswith(reciter.url) for url in requested)


def test_the_page_asks_for_the_key_and_shows_a_refusal(page, locked):
    page.goto(locked.url)
    expect(page.get_by_role("status")).to_contain_text("API key")
    page.get_by_label("API key").fill("sesame")
    page.keyboard.press("Enter")
    expect(page.locator("#now")).to_contain_text("Running")
    say(page, "long " * 50)
    expect(page.locator(".failure")).to_contain_text("the context holds 64")


def test_stop_cancels_the_answer(page, server):
    page.goto(server.url)
    say(page, "long " * 50_000)
    server.wait_for(running=1)
    page.get_by_role("button", name="Stop").click()
    server.wait_for(running=0)
    expect(page.get_by_role("button", name="Send")).to_be_visible()
