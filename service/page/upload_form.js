// The form that starts a fine-tune.

import { ApiError, explainForAdmin, fetchJson } from "./api.js";
import { byId, redraw, setText } from "./dom.js";
import { byteSize } from "./format.js";

const form = byId("upload");
let mostBytes = Infinity;
let isSending = false;

export function offerChoices({ fine_tunes: jobs, base_models: allowed, max_upload_bytes: limit }) {
  mostBytes = limit;
  const earlier = jobs.filter((job) => job.status === "succeeded");
  const choices = [
    ...allowed.map((id) => ["", id]),
    ...earlier.map((job) => [`the fine-tune of ${job.deploy}`, job.id]),
  ];
  redraw(byId("starting-points"), choices, () => choices.map((each) => new Option(...each)));
  const bases = allowed.length ? allowed.join(", ") : "A Hugging Face Hub id";
  setText(byId("allowed-models"), `${bases}, or the id of an earlier fine-tune.`);
  setText(byId("upload-limit"), `Up to ${byteSize(limit)} in all.`);
  if (allowed.length) form.elements.model.placeholder = allowed[0];
}

function filledFields() {
  const fields = new FormData();
  let bytes = 0;
  for (const [name, value] of new FormData(form)) {
    const isFile = value instanceof File;
    if (isFile ? value.name : value.trim()) fields.append(name, isFile ? value : value.trim());
    if (isFile) bytes += value.size;
  }
  // The server would close the connection in mid-upload, and browsers then hide its reason.
  if (bytes > mostBytes) {
    throw new ApiError(
      `the files have ${byteSize(bytes)}, and the limit is ${byteSize(mostBytes)}`,
    );
  }
  return fields;
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (isSending) return;
  isSending = true;
  setText(byId("upload-error"), "");
  setText(byId("upload-status"), "Uploading and checking the files…");
  try {
    const job = await fetchJson("fine-tunes", { method: "POST", body: filledFields() });
    if (!byId("fine-tunes-view").hidden) location.hash = `fine-tunes/${job.id}`;
  } catch (error) {
    setText(byId("upload-error"), explainForAdmin(error));
  }
  setText(byId("upload-status"), "");
  isSending = false;
});

// A browser cannot point at a wrong value that is folded away.
const unfold = ({ target }) => target.closest("details")?.setAttribute("open", "");
form.addEventListener("invalid", unfold, { capture: true });
