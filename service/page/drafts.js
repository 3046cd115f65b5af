// What the user has typed, which follows them from one model's form to the next.

const typed = new Map();

// One task's text is another's context.
const roleOf = (control) => (control.name === "context" ? "text" : control.name);
const TEXTS = "textarea, [name=question]";

export function rememberText(control) {
  if (control.matches(TEXTS)) typed.set(roleOf(control), control.value);
}

/** A field that was never typed in keeps its task's sample. */
export function restoreTexts(container) {
  for (const control of container.querySelectorAll(TEXTS)) {
    control.value = typed.get(roleOf(control)) ?? control.value;
  }
}
