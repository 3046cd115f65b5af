// The models, their versions, and the actions that change which one is live.

import { explain, explainForAdmin, fetchJson, modelPath } from "./api.js";
import { byId, element, redraw, setText } from "./dom.js";
import { modelCard } from "./model_card.js";
import { Poller } from "./poller.js";
import { agreeTaskChange } from "./task_change.js";

const POLL_MS = 5000;
const LOADING_POLL_MS = 1000;
const SUCCESS_SHOWN_MS = 8000;

const poller = new Poller(refresh, (error) => setText(byId("models-problem"), explain(error)));
const busy = new Map(); // by model, the label of the button that was pressed
let cards = new Map();
let bannerIsOver = () => false;

export function show() {
  showBanner();
  poller.restart();
}

export const hide = () => poller.stop();

async function refresh(signal) {
  const { models, broken = [] } = await fetchJson("models", { signal });
  const names = [...new Set([...models, ...broken].map((each) => each.name))].sort();
  let refusal;

  async function describe(name) {
    const served = models.find((each) => each.name === name);
    const failures = broken.filter((each) => each.name === name).map((each) => each.problem);
    const card = { name, served, failures };
    if (refusal) return card; // without the admin key, what is being served is still worth showing
    if (busy.get(name) === `Delete: ${name}`) return cards.get(name) ?? card;
    try {
      return { ...card, ...(await fetchJson(`${modelPath(name)}/versions`, { signal })) };
    } catch (error) {
      if (signal.aborted || !error.status) throw error;
      if (error.status !== 401 && error.status !== 404) return { ...card, problem: error.message };
      refusal = error;
      return card;
    }
  }

  // One first, as a key that is refused for it is refused for all.
  const described = await Promise.all(names.slice(0, 1).map(describe));
  described.push(...(await Promise.all(names.slice(1).map(describe))));
  signal.throwIfAborted();
  cards = new Map(described.map((card) => [card.name, card]));
  const problem = refusal ? `Versions are hidden: ${explainForAdmin(refusal)}` : "";
  setText(byId("models-problem"), names.length ? problem : "There are no models yet.");
  draw();
  if (bannerIsOver()) showBanner();
  const isLoading = described.some((card) => card.versions?.some((x) => x.state === "loading"));
  return isLoading ? LOADING_POLL_MS : POLL_MS;
}

/** Each card by itself, since a click is lost if its button is replaced while it is down. */
function draw() {
  const list = byId("model-cards");
  for (const node of [...list.children]) if (!cards.has(node.dataset.model)) node.remove();
  [...cards.values()].forEach((card, index) => {
    if (list.children[index]?.dataset.model !== card.name) {
      const node = element("article", { class: "card", "data-model": card.name });
      list.insertBefore(node, list.children[index] ?? null);
    }
    const data = [card, busy.get(card.name)];
    redraw(list.children[index], data, () => modelCard(...data, { makeLive, remove }));
  });
}

function showBanner({ outcome = "", problem = "", isOver = () => false } = {}) {
  setText(byId("models-status"), outcome);
  setText(byId("models-error"), problem);
  bannerIsOver = isOver;
}

/** Without `target`, the version before the live one. */
function makeLive(label, { name, versions }, target) {
  const live = versions.find((each) => each.state === "live");
  const next = target ?? versions.find((each) => each.state === "earlier" && !each.problem);
  const consent = agreeTaskChange(name, live?.task, next.task);
  if (!consent) return;
  act(label, name, async () => {
    const json = { version: target?.version, expected: live?.version, ...consent };
    const reply = await fetchJson(`${modelPath(name)}/rollback`, { method: "POST", json });
    const now = reply.versions.find((each) => each.state === "live");
    return now ? `Version ${now.version} of ${name} is live.` : `${name} is loading.`;
  });
}

function remove(label, name, version) {
  const subject = version ? `version ${version} of ${name}` : `${name} and all its versions`;
  if (!confirm(`Delete ${subject}? This cannot be undone.`)) return;
  act(label, name, async () => {
    await fetchJson(modelPath(name, version), { method: "DELETE" });
    return `Deleted ${subject}.`;
  });
}

/** `change` gives the words that report it. Other models can be acted on meanwhile. */
async function act(label, name, change) {
  busy.set(name, label);
  showBanner();
  draw();
  poller.stop(); // it could be asking for what is about to be deleted
  let outcome, error;
  try {
    outcome = await change();
  } catch (caught) {
    error = caught;
  }
  if (!byId("models-view").hidden) await poller.restart();
  busy.delete(name);
  draw();
  report(name, outcome, error);
  if (document.activeElement === document.body) {
    // The button that was pressed is gone.
    const heading = byId("model-cards").querySelector(`[data-model="${CSS.escape(name)}"] h2`);
    (heading ?? byId("models-view").querySelector("h1")).focus({ preventScroll: true });
  }
}

/** A banner goes when its model changes again, or the server that was away is back. */
function report(name, outcome, error) {
  if (outcome && byId("models-error").textContent) return; // another action's failure matters more
  const states = () => JSON.stringify(cards.get(name)?.versions?.map((x) => [x.version, x.state]));
  const [then, ends] = [states(), performance.now() + SUCCESS_SHOWN_MS];
  const hasPassed = () => (error ? !error.status : performance.now() > ends);
  const problem = error && explainForAdmin(error);
  showBanner({ outcome, problem, isOver: () => states() !== then || hasPassed() });
}

byId("dismiss").addEventListener("click", () => showBanner());
