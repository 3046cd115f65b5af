"""What the tests of several views do and check."""

import pytest
from selenium.webdriver import Keys

from tests.helpers.browser import DESKTOP, PHONE

MARKUP = '<img src="/planted" onerror="alert(1)">'
# Before any span, characters that take two UTF-16 units each.
TEXT = f"😀👩‍👩‍👧 𝒳 Marie Curie left {MARKUP} Warsaw 🎉 for Paris,\nand Darwin wasn't in London."
LONG_TEXT = "Curie left Warsaw for Paris. " * 150
MASKED = "Curie left [MASK] for Paris."


def enter_key(page, key):
    page.find("#key").clear()
    page.find("#key").send_keys(key, Keys.ENTER)


def ask(api, name, inputs, **parameters):
    reply = api.post(f"/models/{name}", json={"inputs": inputs, "parameters": parameters})
    return reply.raise_for_status().json()


def choose(page, name):
    page.go(f"try/{name}")
    page.wait_for("#curl", f"/models/{name}'")


def run(page, **fields):
    page.fill("#request", **fields)
    page.click("#run")
    page.wait_for("#answered-by", " ms")


def assert_bars(page, ranked, key):
    assert page.texts(".scores .label") == [each[key] for each in ranked]
    percents = pytest.approx([100 * each["score"] for each in ranked], abs=0.06)
    assert page.each(".scores .value", "parseFloat(e.textContent)") == percents
    assert page.each(".meter span", "parseFloat(e.style.width)") == percents


def assert_marks(page, text, spans):
    """Each mark holds its span's text, and has all that comes before the span before it."""
    assert page.text(".passage") == text
    before = "(r => (r.setStart(e.parentNode, 0), r.setEndBefore(e), `${r}`))(new Range)"
    expected = [[text[: x["start"]], text[x["start"] : x["end"]]] for x in spans]
    assert page.each("mark", f"[{before}, e.textContent]") == expected


def assert_only_refusals(page, status):
    errors = page.new_errors()
    assert errors
    assert all(f"status of {status}" in each for each in errors), errors


def assert_fits_a_phone(page):
    page.resize(*PHONE)
    try:
        assert page.script("return document.documentElement.scrollWidth") <= PHONE[0]
        assert (
            max(page.each("button, input, select, a", "e.getBoundingClientRect().right"))
            <= PHONE[0]
        )
    finally:
        page.resize(*DESKTOP)


def assert_controls_have_names(page):
    assert page.each("input, select, textarea, progress", "e.labels.length").count(0) == 0
