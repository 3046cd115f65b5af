// Asking before a name goes over to a model for another task.

/** What to add to the request's body, or null if the user declines. */
export function agreeTaskChange(name, liveTask, task) {
  if (!liveTask || !task || liveTask === task) return {};
  const question =
    `${name} is live for ${liveTask}, and this model is for ${task}. ` +
    `Programs that call ${name} will get other answers, or errors. Go ahead?`;
  return confirm(question) ? { change_task: true } : null;
}
