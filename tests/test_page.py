"""The web page in a real browser, against a real server, Redis and worker."""

import json
import os
import shutil
import subprocess

import httpx
import pytest
from selenium.webdriver import Keys

from .browser import DESKTOP, Page, chromium
from .fixtures import write_labelled
from .stack import fine_tuning
from .support import export, wait_until

MARKUP = '<img src="/planted" onerror="alert(1)">'
# Before any span, characters that take two UTF-16 units each.
TEXT = f"😀👩‍👩‍👧 𝒳 Marie Curie left {MARKUP} Warsaw 🎉 for Paris,\nand Darwin wasn't in London."
LONG_TEXT = "Curie left Warsaw for Paris. " * 150
MASKED = "Curie left [MASK] for Paris."


def edit_settings(folder, **changes):
    path = folder / "1" / "manifest.json"
    manifest = json.loads(path.read_text())
    manifest["settings"] |= changes
    path.write_text(json.dumps(manifest))


@pytest.fixture(scope="module")
def site(every_task, checkpoints, base, tmp_path_factory):
    root = shutil.copytree(every_task, tmp_path_factory.mktemp("page") / "repository")
    edit_settings(root / "classification", labels=["bad", MARKUP, "good"])
    edit_settings(root / "qa", null_threshold=1.234)
    # Long enough to stop in the middle, and with beams, so that a stream's text is different.
    defaults = {"min_new_tokens": 200, "max_new_tokens": 250, "num_beams": 3}
    defaults["no_repeat_ngram_size"] = 1  # or these random weights write one token over and over
    edit_settings(root / "generation", defaults=defaults, directions=[["en", "de"], ["de", "en"]])
    for name in ("versioned", "versioned", "trained"):
        export(checkpoints / "regression", root, name, precision="fp32")
    with fine_tuning(root, base) as site:
        yield site


@pytest.fixture(scope="module")
def api(site):
    headers = {"Authorization": f"Bearer {site.admin_key}"}
    with httpx.Client(base_url=site.url, headers=headers, timeout=60) as client:
        yield client


@pytest.fixture(scope="module")
def signed_in(site):
    with chromium() as driver:
        page = Page(driver, site.url)
        page.resize(*DESKTOP)
        page.load()
        enter_key(page, site.admin_key)
        page.wait_for("#model-facts", "version")
        page.new_errors()
        yield page


@pytest.fixture
def page(signed_in, site):
    """Every test also checks that the console stays clean and that no other host is asked."""
    signed_in.new_requests()
    signed_in.load()
    yield signed_in
    assert signed_in.new_errors() == []
    requests = signed_in.new_requests()
    assert f"{site.url}/page/main.js" in requests
    assert [x for x in requests if not x.startswith((f"{site.url}/", "data:", "about:"))] == []
    assert not signed_in.script("return document.querySelector('img')")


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
    page.resize(360, 740)
    try:
        assert page.script("return document.documentElement.scrollWidth") <= 360
        assert max(page.each("button, input, select, a", "e.getBoundingClientRect().right")) <= 360
    finally:
        page.resize(*DESKTOP)


def assert_controls_have_names(page):
    assert page.each("input, select, textarea, progress", "e.labels.length").count(0) == 0


@pytest.mark.parametrize("name", ["classification", "multi-label"])
def test_labels_are_shown_as_the_api_scores_them(page, api, name):
    choose(page, name)
    run(page, text=TEXT)
    assert_bars(page, ask(api, name, TEXT)[0], "label")
    assert page.text("#answered-by").startswith(f"{name}, version 1")

    run(page, text_pair="Gandhi was in Japan.")
    pair = {"text": TEXT, "text_pair": "Gandhi was in Japan."}
    assert_bars(page, ask(api, name, pair)[0], "label")


def test_a_regression_shows_its_number(page, api):
    choose(page, "regression")
    run(page, text=TEXT)
    [[output]] = ask(api, "regression", TEXT)
    assert float(page.text(".quantity b")) == pytest.approx(output["score"], rel=1e-3)


def test_a_cut_text_gets_a_notice(page):
    choose(page, "classification")
    run(page, text=LONG_TEXT)
    assert "truncated" in page.text("#result .notice")
    page.click("[name=windows]")
    run(page)
    assert page.texts("#result .notice") == []


def test_entities_are_marked_in_place_after_emoji(page, api):
    choose(page, "ner")
    run(page, text=TEXT)
    entities = ask(api, "ner", TEXT)
    assert entities[-1]["start"] > TEXT.index("🎉")
    assert_marks(page, TEXT, entities)
    assert page.each("mark", "e.dataset.label") == [each["entity_group"] for each in entities]
    assert_fits_a_phone(page)


def test_the_slider_decides_whether_there_is_an_answer(page, api):
    inputs = {"question": "Who left?", "context": TEXT}
    choose(page, "qa")
    assert "1.23, as saved" in page.text("#task-fields")
    assert "null_threshold" not in page.text("#curl")
    page.fill("#request", **inputs)
    assert_controls_have_names(page)

    page.find("[name=null_threshold]").send_keys(Keys.END)
    answer = ask(api, "qa", inputs, null_threshold=26.23)
    page.wait_for("mark")
    assert '"null_threshold":26.23' in page.text("#curl")
    assert answer["start"] > 0
    assert_marks(page, TEXT, [answer])
    assert_bars(page, [answer], "answer")

    page.press(Keys.HOME)
    page.wait_for(".scores .label", "No answer")
    assert_marks(page, TEXT, [])


def test_choices_are_ranked(page, api):
    inputs = {"context": TEXT, "question": "She left _.", "choices": ["Warsaw", MARKUP, "Chile"]}
    choose(page, "multiple-choice")
    run(page, **inputs | {"choices": "\n".join(inputs["choices"]) + "\n\n"})
    assert_bars(page, ask(api, "multiple-choice", inputs), "choice")


def test_each_mask_is_filled_and_a_refusal_is_shown(page, api):
    choose(page, "fill-mask")
    run(page, text=MASKED)
    assert_bars(page, ask(api, "fill-mask", MASKED), "token_str")
    run(page, text=MASKED * 2)
    first, second = ask(api, "fill-mask", MASKED * 2)
    assert_bars(page, first + second, "token_str")

    page.fill("#request", text="Nothing is hidden.")
    page.click("#run")
    page.wait_for("#request-error", "the text has no mask")
    assert page.text("#result") == ""
    assert_only_refusals(page, 422)


def test_features_show_their_shape_and_numbers(page, api):
    choose(page, "features")
    for pooling in ("none", "mean"):
        run(page, text=TEXT, pooling=pooling)
        reply = ask(api, "features", TEXT, pooling=pooling)
        rows = reply if pooling == "none" else [reply]
        assert page.each("canvas", "[e.height, e.width]") == [[len(rows), len(rows[0])]]
        shown = [float(x) for x in page.texts("#result dd")[1].split(", ")[:-1]]
        assert shown == pytest.approx(rows[0][:6], abs=1e-3)


def test_generation_streams_or_searches_with_beams(page, api):
    [greedy] = ask(api, "generation", LONG_TEXT, num_beams=1, max_new_tokens=20)
    [searched] = ask(api, "generation", LONG_TEXT, max_new_tokens=20)
    assert greedy["generated_text"] != searched["generated_text"]
    choose(page, "generation")
    run(page, text=LONG_TEXT, max_new_tokens=20)
    assert page.text(".passage") == greedy["generated_text"]
    assert "truncated" in page.text("#result .notice")

    page.click("[name=stream]")
    run(page, direction="de to en")
    assert '"src_lang":"de","tgt_lang":"en"' in page.text("#curl")
    assert page.text(".passage") == searched["generated_text"]


def test_a_stream_shows_text_before_it_ends_and_can_be_stopped(page, api):
    [whole] = ask(api, "generation", TEXT, num_beams=1)
    choose(page, "generation")
    page.fill("#request", text=TEXT)
    with page.throttled(3000):
        page.click("#run")
        page.wait_for(".passage", whole["generated_text"][:3])
        page.click("#stop")
        page.wait_for("#answered-by", "Stopped")
    shown = page.text(".passage")
    assert whole["generated_text"].startswith(shown)
    assert 0 < len(shown) < len(whole["generated_text"])
    assert page.has_focus("#run")


def test_the_curl_command_makes_the_same_request(page, api, site):
    text = f"""{TEXT} It's "$HOME", `pwd`, $(pwd), \\n and !!"""
    choose(page, "ner")
    page.fill("#request", text=text)
    command = page.text("#curl")
    assert site.admin_key not in command
    environment = os.environ | {"API_KEY": site.admin_key, "no_proxy": "127.0.0.1"}
    done = subprocess.run(["sh", "-c", command], env=environment, capture_output=True, timeout=60)
    assert json.loads(done.stdout) == ask(api, "ner", text)


def test_a_model_is_tried_with_the_keyboard_alone(page, api):
    def tab_to(selector):
        for _ in range(15):
            page.press(Keys.TAB)
            if page.has_focus(selector):
                return
        pytest.fail(f"Tab does not reach {selector}")

    page.wait_for("#model-facts", "version")
    tab_to("#model")
    page.press("ner")
    page.wait_for("#curl", "/models/ner'")
    tab_to("[name=text]")
    page.press(Keys.CONTROL, "a")
    page.press("Curie left Warsaw.")
    tab_to("#run")
    page.press(Keys.ENTER)
    page.wait_for("#answered-by", " ms")
    assert_marks(page, "Curie left Warsaw.", ask(api, "ner", "Curie left Warsaw."))


def test_a_wrong_key_is_explained_and_the_right_one_recovers(page, site):
    page.go("fine-tunes")
    page.wait_for("#upload")
    try:
        enter_key(page, "wrong")
        page.wait_for("#fine-tunes-problem", "That key was refused: this needs the admin key.")
        assert page.texts("#upload") == []
    finally:
        enter_key(page, site.admin_key)
    page.wait_for("#upload")
    assert page.text("#fine-tunes-problem") == ""
    assert page.script("return localStorage.length + document.cookie.length") == 0
    assert_only_refusals(page, 401)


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


def upload(page, site, path, deploy, **settings):
    page.click("#workshop a.button[href='#fine-tunes']")
    page.fill("#upload", deploy=deploy, model=site.base_model)
    page.find("[name=train]").send_keys(str(path))
    if not page.texts("[name=epochs]"):
        page.click("#upload summary")
    page.fill("#upload", **settings)
    assert_controls_have_names(page)
    page.click("#upload button")


def test_a_file_becomes_a_model(page, api, site, tmp_path):
    """The name's live version is for another task, so this one has to be promoted by hand."""
    data = write_labelled(tmp_path / "<b>train.jsonl", "classification", 300)
    data.write_text(data.read_text().replace('"person"', json.dumps(MARKUP)))
    page.go("fine-tunes")
    upload(page, site, data, "trained", epochs=3, learning_rate=3e-3)
    page.wait_for("#job-title", "trained")
    [job] = api.get("/fine-tunes").json()["fine_tunes"]

    # The worker is busy, so a second job waits.
    upload(page, site, data, "unwanted", epochs=1000)
    page.wait_for("#job-title", "unwanted")
    page.click("#cancel-job")
    page.wait_for("#job-status", "cancelled")
    page.confirm("#delete-job")
    wait_until(lambda: page.texts("#job-list b") == ["trained"], "the job to leave the list", 30)

    page.click("#job-list a")
    page.click("#log-details summary")
    page.wait_for("#job-status", "succeeded", seconds=300)
    job = api.get(f"/fine-tunes/{job['id']}").json()
    assert page.text("#job-outcome") == f"Not promoted: {job['promotion']['reason']}"
    assert page.has_focus("#log-details summary")
    page.wait_for("#log", api.get(f"/fine-tunes/{job['id']}/log").text)
    assert data.name in page.text("#job-facts")

    [heights] = page.each("polyline", "[...e.points].map(point => 100 - point.y)")
    losses = [loss for _, loss in job["losses"]]
    assert len(losses) > 3
    assert heights == pytest.approx([100 * loss / max(losses) for loss in losses], abs=0.01)
    column = page.texts("#job-scores th").index("accuracy") + 1
    accuracies = [each["accuracy"] for each in (*job["dev_scores"], job["scores"])]
    shown = page.each(f"#job-scores td:nth-child({column})", "Number(e.textContent)")
    assert shown == pytest.approx(accuracies, abs=0.006)

    page.click("#report-details summary")
    frame = page.find("#report iframe[sandbox='']")
    assert_fits_a_phone(page)
    page.driver.switch_to.frame(frame)
    try:
        page.wait_for("th", MARKUP)
    finally:
        page.driver.switch_to.default_content()

    page.click("#promote-job")
    page.wait_for("#job-outcome", "Went live as version 2")
    page.click("#try-job")
    page.wait_for("#curl", "/models/trained:2'")
    run(page, text="the Curie of")
    assert_bars(page, ask(api, "trained", "the Curie of")[0], "label")


def test_a_file_that_cannot_be_read_is_refused_in_the_form(page, site, tmp_path):
    data = tmp_path / "train.csv"
    data.write_text("text,label\nA fine film.,good\nA dull film.,bad\n")
    page.go("fine-tunes")
    upload(page, site, data, "unread", label_column="stars")
    page.wait_for("#upload-error", "stars")
    assert_fits_a_phone(page)
    assert_only_refusals(page, 422)
