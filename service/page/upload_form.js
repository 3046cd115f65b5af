// The form that starts a fine-tune.

import { ApiError, explainForAdmin, fetchJson } from "./api.js";
import { byId, redraw, replaceContent, setText } from "./dom.js";
import { controlsNamedIn, inFormWords } from "./field_names.js";
import { byteSize } from "./format.js";
import { preview } from "./preview.js";

const MAX_UNASKED_BYTES = 5 << 20; // a larger upload is previewed only at the press of the button
const READING = ["upload-error", "preview"];

const form = byId("upload");
const fileInputs = [...form.querySelectorAll("[type=file]")];
let mostBytes = Infinity;
let isSending = false;
let previewing = null;

export function offerChoices({ fine_tunes: jobs, base_models: allowed, max_upload_bytes: limit }) {
  mostBytes = limit;
  const earlier = jobs.filter((job) => job.status === "succeeded" && job.has_model);
  const choices = [
    ...allowed.map((id) => ["", id]),
    ...earlier.map((job) => [`the fine-tune of ${job.deploy}`, job.id]),
  ];
  redraw(byId("starting-points"), choices, () => choices.map((each) => new Option(...each)));
  const bases = allowed.length ? allowed.join(", ") : "A Hugging Face Hub id";
  setText(byId("allowed-models"), `${bases}, or the id of an earlier fine-tune.`);
  setText(byId("upload-limit"), `Up to ${byteSize(limit)} in all.`);
}

/** Only the fields that this kind of job takes are shown, and sent. */
function showKind() {
  const { kind, task, model } = form.elements;
  for (const part of form.querySelectorAll("[data-kinds]")) {
    part.hidden = !part.dataset.kinds.split(" ").includes(kind.value);
  }
  for (const control of form.querySelectorAll("input, select, option")) {
    control.disabled = Boolean(control.closest("[data-kinds][hidden]"));
  }
  if (task.selectedOptions[0].disabled) task.selectedIndex = 0;
  model.required = kind.value === "shrink";
}
form.elements.kind.addEventListener("change", showKind);
showKind();

const sentInputs = () => fileInputs.filter((input) => !input.disabled);
const chosenBytes = () => sentInputs().reduce((sum, input) => sum + (input.files[0]?.size ?? 0), 0);

/** A browser will not send a file that has changed since it was chosen, and gives no reason. */
async function checkUnchanged(input) {
  const [file] = input.files;
  try {
    await file?.slice(0, 1).arrayBuffer();
  } catch {
    input.value = ""; // or choosing the same file would count as no change
    input.focus();
    throw new ApiError(`${file.name} has changed or moved since you chose it; choose it again`);
  }
}

async function filledFields() {
  await Promise.all(sentInputs().map(checkUnchanged));
  // The server would close the connection in mid-upload, and browsers then hide its reason.
  if (chosenBytes() > mostBytes) {
    throw new ApiError(
      `the files have ${byteSize(chosenBytes())}, and the limit is ${byteSize(mostBytes)}`,
    );
  }
  const fields = new FormData();
  for (const [name, value] of new FormData(form)) {
    const isFile = value instanceof File;
    const given = isFile || name === "separator" ? value : value.trim(); // a tab is one
    if (isFile ? value.name : given) fields.append(name, given);
  }
  return fields;
}

/** The server's last word on the files: a preview, an error, or nothing. */
function showReading({ read, error }) {
  const message = error ? explainForAdmin(error) : "";
  replaceContent(byId("preview"), read && preview(read));
  setText(byId("upload-error"), inFormWords(message));
  for (const id of READING) byId(id).classList.remove("stale");
  for (const control of form.elements) control.ariaInvalid = null;
  for (const control of controlsNamedIn(message)) {
    control.ariaInvalid = "true";
    unfold(control);
  }
}

/** Faded, not removed: this can come between a button's press and release, and would move it. */
function outdateReading() {
  previewing?.abort();
  for (const id of READING) byId(id).classList.add("stale");
  setText(byId("upload-status"), "");
}

async function showPreview() {
  outdateReading();
  const { signal } = (previewing = new AbortController());
  setText(byId("upload-status"), "Reading the files…");
  try {
    const options = { method: "POST", body: await filledFields(), signal };
    showReading({ read: await fetchJson("fine-tunes/preview", options) });
  } catch (error) {
    if (signal.aborted) return;
    showReading({ error });
  }
  setText(byId("upload-status"), "");
}

function revealReading() {
  const shown = READING.map(byId).find((each) => each.firstChild);
  shown?.scrollIntoView({ block: "nearest" });
}

function setSending(value) {
  isSending = value;
  for (const button of form.querySelectorAll("button")) button.ariaDisabled = value || null;
  setText(byId("upload-status"), value ? "Uploading and checking the files…" : "");
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (isSending) return;
  outdateReading();
  setSending(true);
  try {
    const job = await fetchJson("fine-tunes", { method: "POST", body: await filledFields() });
    form.reset();
    showKind();
    showReading({});
    if (!byId("fine-tunes-view").hidden) location.hash = `fine-tunes/${job.id}`;
  } catch (error) {
    showReading({ error });
    revealReading();
  }
  setSending(false);
});

form.addEventListener("change", ({ target }) => {
  if (isSending || !target.matches("[name=kind], [name=task], [type=file], #reading *")) return;
  outdateReading();
  if (form.elements.train.files.length && chosenBytes() <= MAX_UNASKED_BYTES) showPreview();
});
byId("show-preview").addEventListener("click", () => {
  if (!isSending && form.elements.train.reportValidity()) showPreview().then(revealReading);
});

// A browser cannot point at a wrong value that is folded away.
const unfold = (control) => control.closest("details")?.setAttribute("open", "");
form.addEventListener("invalid", ({ target }) => unfold(target), { capture: true });
