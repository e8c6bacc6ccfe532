// The CSV file of the table's selection, made in the browser from the data in the page.

const CSV_COLUMNS = {
  run: (row, run) => run.name,
  sampled_in: (row) => row.set,
  key: (row) => row.key,
  source: (row) => row.source,
  verdict: (row) => row.tags.join("; "),
  before: (row) => row.before,
  dip: (row) => row.dip,
  after: (row) => row.after,
  p_value: (row) => row.p,
  slip: (row) => row.slip?.at(-1),
  history: (row) => row.step.map((step, visit) => `step ${step}: ${row.successes[visit]} of ${row.count[visit]}`).join("; "),
  prompt: (row) => row.text,
  response_before: (row) => row.responses?.before?.text,
  response_in_dip: (row) => row.responses?.dip?.text,
  response_after: (row) => row.responses?.after?.text,
};

/** A spreadsheet runs a cell that begins like a formula, even in quotes. An apostrophe makes it text. */
function csvCell(value) {
  if (typeof value !== "string") return value ?? "";
  const text = /^[\t\r\n]|^[\s\0]*[=+\-@＝＋－＠]/.test(value) ? `'${value}` : value;
  return `"${text.replaceAll('"', '""')}"`;
}

function download(name, type, text) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([text], { type }));
  link.download = name;
  link.click();
}

function exportCsv(run, rows) {
  const lines = rows.map((row) => Object.values(CSV_COLUMNS).map((column) => csvCell(column(row, run))));
  // Excel needs the byte order mark to read UTF-8.
  download("prompts.csv", "text/csv", `\ufeff${[Object.keys(CSV_COLUMNS), ...lines].join("\r\n")}\r\n`);
}
