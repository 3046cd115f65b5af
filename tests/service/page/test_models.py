"""Versions, and the actions that change which one is live."""

import shutil

import pytest
from selenium.webdriver import ActionChains, Keys

from tests.helpers.support import wait_until
from tests.service.page.steps import assert_fits_a_phone, assert_only_refusals, run


@pytest.fixture
def stock(page, site, api, tmp_path):
    """Adds a model whose versions are copies of these models, and removes it afterwards."""
    names = []

    def add(name, *sources, damaged=()):
        for version, source in enumerate(sources, 1):
            copy = shutil.copytree(site.root / source / "1", tmp_path / name / str(version))
            if version in damaged:
                (copy / "model.onnx").write_bytes(b"")
        shutil.move(tmp_path / name, site.root)
        names.append(name)
        wait_until(lambda: name in api.get("/models").text, "the model", 30)
        return f"[data-model={name}]"

    yield add
    page.go("try")
    page.wait_for("#try-view h1")
    for name in names:
        api.delete(f"/models/{name}")


def live_version(api, name):
    return api.get(f"/models/{name}").json()["version"]


def test_versions_are_shown_rolled_back_pinned_and_deleted(page, api):
    def versions():
        return api.get("/models/versioned/versions").json()["versions"]

    card = "[data-model=versioned]"
    page.go("models")
    page.click(f"{card} [data-version='2'] summary")
    fidelity = versions()[0]["fidelity"]
    assert fidelity["verdict"] in page.texts(f"{card} dd")
    checks = [f"{x['precision']}: {y['name']}" for x in fidelity["trials"] for y in x["checks"]]
    assert page.texts(f"{card} td:first-child") == checks
    assert_fits_a_phone(page)

    page.find("[aria-label='Roll back: versioned']").send_keys(Keys.ENTER)
    page.wait_for("#models-status", "Version 1 of versioned is live.")
    assert page.texts(f"{card} h3 + .badge") == ["rolled-back", "live"]
    assert [each["state"] for each in versions()] == ["rolled-back", "live"]
    assert page.texts(f"{card} td:first-child") == checks  # the report stayed open
    assert page.has_focus(f"{card} *")

    page.click("[aria-label='Make live: version 2 of versioned']")
    page.wait_for("#models-status", "Version 2 of versioned is live.")
    page.click("[aria-label='Try versioned:1']")
    page.wait_for("#curl", "/models/versioned:1'")
    run(page)
    assert page.text("#answered-by").startswith("versioned, version 1")

    page.go("models")
    page.confirm("[aria-label='Delete: version 1 of versioned']")
    page.wait_for("#models-status", "Deleted version 1")
    assert page.texts(f"{card} h3") == ["Version 2"]
    assert [each["version"] for each in versions()] == [2]


def test_a_busy_model_says_so_and_holds_up_no_other(page, api, stock):
    slow, quick = stock("slow", *["features"] * 3), stock("quick", *["features"] * 2)
    page.go("models")
    with page.holding("slow/rollback"):
        page.click("[aria-label='Roll back: slow']")
        assert page.texts("[aria-busy=true]") == ["Roll back"]
        assert set(page.each(f"{slow} button", "e.ariaDisabled")) == {"true"}
        page.click("[aria-label='Roll back: slow']")
        page.click("[aria-label='Roll back: quick']")
        page.wait_for("#models-status", "Version 1 of quick is live.")
        on_screen = "(box => box.top > 0 && box.bottom < innerHeight)(e.getBoundingClientRect())"
        assert page.each("#models-status", on_screen) == [True]
    page.wait_for("#models-status", "Version 2 of slow is live.")
    assert page.texts(f"{slow} [aria-disabled], {quick} [aria-disabled]") == []
    assert (live_version(api, "slow"), live_version(api, "quick")) == (2, 1)


def test_a_click_counts_though_another_model_changes_under_it(page, api, stock):
    stock("pressed", *["features"] * 2)
    other = stock("redrawn", *["features"] * 2)
    page.go("models")
    button = page.find("[aria-label='Roll back: pressed']")
    page.script("arguments[0].scrollIntoView({block: 'center'})", button)
    ActionChains(page.driver).click_and_hold(button).perform()
    api.post("/models/redrawn/rollback").raise_for_status()
    page.wait_for(f"{other} .badge", "rolled-back")
    ActionChains(page.driver).release().perform()
    page.wait_for("#models-status", "Version 1 of pressed is live.")


def test_a_rollback_from_an_outdated_view_is_refused_and_banners_end(page, api, stock):
    stock("raced", *["features"] * 3)
    page.go("models")
    with page.holding("raced/rollback"):
        page.click("[aria-label='Roll back: raced']")
        api.post("/models/raced/rollback").raise_for_status()
    page.wait_for("#models-error", "version 3 of raced is not live")
    assert live_version(api, "raced") == 2
    assert_only_refusals(page, 409)
    page.click("#dismiss")
    assert page.text("#models-error") == ""

    page.click("[aria-label='Roll back: raced']")
    page.wait_for("#models-status", "Version 1 of raced is live.")
    api.post("/models/raced/rollback", json={"version": 3}).raise_for_status()
    page.wait_for("[data-model=raced] [data-version='3'] h3 + .badge", "live")
    assert page.text("#models-status") == ""


def test_going_over_to_another_task_asks_first(page, api, stock):
    stock("mixed", "features", "fill-mask")
    page.go("models")
    page.click("[aria-label='Make live: version 1 of mixed']")
    question = page.driver.switch_to.alert
    assert "live for fill-mask, and this model is for features" in question.text
    question.dismiss()
    assert live_version(api, "mixed") == 2
    page.confirm("[aria-label='Make live: version 1 of mixed']")
    page.wait_for("#models-status", "Version 1 of mixed is live.")


def test_broken_models_and_versions_are_shown_with_their_cause(page, api, stock):
    partly = stock("partly", "features", "features", damaged=[2])
    wholly = stock("wholly", "features", damaged=[1])
    page.go("models")
    page.wait_for(f"{partly} .badge", "live")
    page.wait_for(wholly, "No version answers.")
    for name, card in [("partly", partly), ("wholly", wholly)]:
        newest = api.get(f"/models/{name}/versions").json()["versions"][0]
        assert page.texts(f"{card} .notice").count(newest["problem"]) == 1
        assert page.texts(f"{card} h3 + .badge")[0] == "broken"
        assert "Make live" not in page.texts(f"{card} button")
    assert_fits_a_phone(page)
