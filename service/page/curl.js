// A request as a command for a POSIX shell.

// Nothing is special between single quotes, except the quote itself.
const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;

/** The key is left to a variable, because commands get pasted into chats and tickets. */
export function curlCommand(url, body, needsKey) {
  const lines = [
    `curl ${body.stream ? "--no-buffer " : ""}${quote(url.href)}`,
    needsKey && '-H "Authorization: Bearer $API_KEY"',
    "-H 'Content-Type: application/json'",
    `-d ${quote(JSON.stringify(body))}`,
  ];
  return lines.filter(Boolean).join(" \\\n  ");
}
