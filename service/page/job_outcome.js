// How a fine-tune ended, and what has become of its model since.

import { inFormWords } from "./field_names.js";
import { notice } from "./widgets.js";

const FATES = {
  live: (version) => [`Live as version ${version}.`, "good"],
  earlier: (version) => [`It was live as version ${version}.`, ""],
  "rolled-back": (version) => [`Its version ${version} has been rolled back.`, "warning"],
  deleted: () => ["Its version has been deleted.", "warning"],
  "not-loaded": (version) => [`Its version ${version} has not loaded yet; see Models.`, "warning"],
};

export function outcome([error, promotion, state, live]) {
  if (error) return notice(inFormWords(error), "bad");
  if (!promotion) return null;
  if (!promotion.promoted) return notice(`Not promoted: ${promotion.reason}`, "warning");
  const [fate, tone] = FATES[state ?? "not-loaded"](promotion.version);
  const other = state !== "live" && live ? ` Version ${live.version} is live.` : "";
  return notice(`${fate}${other}\nWhen it was published: ${promotion.reason}`, tone);
}
