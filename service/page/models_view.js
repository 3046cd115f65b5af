// The models, their versions, and the actions that change which one is live.

import { explain, explainForAdmin, fetchJson, modelPath } from "./api.js";
import { byId, element, redraw, setText } from "./dom.js";
import { fidelityReport } from "./fidelity.js";
import { dotted, modelFacts, moment, scoreList } from "./format.js";
import { Poller } from "./poller.js";
import { badge, hint, notice } from "./widgets.js";

const POLL_MS = 5000;

const poller = new Poller(refresh, (error) => setText(byId("models-problem"), explain(error)));
let isActing = false;

export function show() {
  setText(byId("models-status"), "");
  setText(byId("models-error"), "");
  poller.restart();
}

export const hide = () => poller.stop();

async function refresh(signal) {
  const { models, broken = [] } = await fetchJson("models", { signal });
  const names = [...new Set([...models, ...broken].map((each) => each.name))].sort();
  let refusal;
  const cards = [];
  for (const name of names) {
    const card = {
      name,
      served: models.find((each) => each.name === name),
      failure: broken.find((each) => each.name === name),
    };
    try {
      if (!refusal)
        card.versions = (await fetchJson(`${modelPath(name)}/versions`, { signal })).versions;
    } catch (error) {
      if (signal.aborted) throw error;
      refusal = error; // without the admin key, what is being served is still worth showing
    }
    cards.push(card);
  }
  const problem = refusal ? `Versions are hidden: ${explainForAdmin(refusal)}` : "";
  setText(byId("models-problem"), names.length ? problem : "There are no models yet.");
  redraw(byId("model-cards"), cards, () => cards.map(modelCard));
  return POLL_MS;
}

function modelCard({ name, served, failure, versions }) {
  const heading = element("h2", { tabindex: -1, "data-key": name }, name);
  const canRollBack = versions?.some((each) => each.state === "earlier");
  const actions = [
    served && tryLink(name),
    canRollBack && button("Roll back", name, () => makeLive(name)),
    versions && button("Delete", name, () => remove(name), "danger"),
  ];
  return element(
    "article",
    { class: "card", "data-model": name },
    element(
      "div",
      { class: "heading" },
      element("div", {}, heading, served && hint(dotted(modelFacts(served), served.runner))),
      element("div", { class: "actions" }, actions),
    ),
    served?.problem && notice(served.problem, "bad"),
    failure && notice(`Version ${failure.version} did not load: ${failure.problem}`, "bad"),
    versions &&
      element(
        "ul",
        { class: "versions" },
        versions.map((each) => versionRow(name, each)),
      ),
  );
}

function versionRow(name, entry) {
  const { version, state, problem, origin, fidelity } = entry;
  const subject = `version ${version} of ${name}`;
  const actions = state !== "live" && [
    !problem && tryLink(name, version),
    !problem && button("Make live", subject, () => makeLive(name, version)),
    button("Delete", subject, () => remove(name, version), "danger"),
  ];
  const summary =
    origin && dotted(entry.precision, scoreList(entry.scores), moment(origin.exported_at));
  return element(
    "li",
    { "data-version": version },
    element(
      "div",
      { class: "heading" },
      element(
        "div",
        { class: "actions" },
        element("h3", {}, `Version ${version}`),
        badge(state),
        summary && hint(summary),
      ),
      element("div", { class: "actions" }, actions),
    ),
    problem && notice(problem, "bad"),
    fidelity &&
      element(
        "details",
        { "data-key": `report on ${subject}` },
        element("summary", { "data-key": `summary of ${subject}` }, "Fidelity report"),
        fidelityReport(entry),
      ),
  );
}

function tryLink(name, version) {
  const subject = version ? `${name}:${version}` : name;
  const label = `Try ${subject}`;
  const attributes = { class: "button small", "aria-label": label, "data-key": label };
  return element("a", { href: `#try/${subject}`, ...attributes }, "Try");
}

function button(text, subject, action, tone = "") {
  const label = `${text}: ${subject}`;
  const onclick = (event) => event.detail > 1 || action(); // a double click would roll back twice
  const attributes = { class: `small ${tone}`, "aria-label": label, "data-key": label, onclick };
  return element("button", attributes, text);
}

function makeLive(name, version) {
  act(name, async () => {
    const options = { method: "POST", json: version && { version } };
    const { versions } = await fetchJson(`${modelPath(name)}/rollback`, options);
    return `Version ${versions.find((each) => each.state === "live").version} of ${name} is live.`;
  });
}

function remove(name, version) {
  const subject = version ? `version ${version} of ${name}` : `${name} and all its versions`;
  if (!confirm(`Delete ${subject}? This cannot be undone.`)) return;
  act(name, async () => {
    await fetchJson(modelPath(name, version), { method: "DELETE" });
    return `Deleted ${subject}.`;
  });
}

/** `change` gives the words that report it. */
async function act(name, change) {
  if (isActing) return;
  isActing = true;
  poller.stop(); // it could ask for what is being deleted
  let [outcome, problem] = ["", ""];
  try {
    outcome = await change();
  } catch (error) {
    problem = explainForAdmin(error);
  }
  if (!byId("models-view").hidden) await poller.restart();
  isActing = false;
  setText(byId("models-status"), outcome);
  setText(byId("models-error"), problem);
  if (problem) byId("models-error").scrollIntoView({ block: "nearest" });
  if (document.activeElement === document.body) {
    // The button that was pressed is gone.
    const heading = byId("model-cards").querySelector(`[data-model="${CSS.escape(name)}"] h2`);
    (heading ?? byId("models-view").querySelector("h1")).focus();
  }
}
