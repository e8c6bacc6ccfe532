// The table of prompts, and the dialog of one. A user's text enters the page only as text nodes.

const PAGE_SIZE = 20;
const TAGS = {
  forgotten: "forgotten",
  late: "late",
  gradual: "gradual",
  sudden: "sudden",
  recovered: "recovered",
  protected: "protected",
  unanchored: "protected, never solved",
  pooled: "pooled",
  "never solved": "never solved",
  "too few samples": "too few samples",
};

const byId = (id) => document.getElementById(id);
const count = (number) => number.toLocaleString("en");
const percent = (rate) => (rate === null ? "" : `${Math.round(100 * rate)}%`);

function element(name, className, ...children) {
  const made = document.createElement(name);
  made.className = className;
  made.append(...children);
  return made;
}

function tally(values) {
  const counts = new Map();
  for (const value of values) counts.set(value, (counts.get(value) ?? 0) + 1);
  return counts;
}

function tagsOf(row) {
  const implied = row.tags.includes("unanchored") ? ["protected", "never solved"] : [];
  return row.tags.filter((tag) => !implied.includes(tag)).map((tag) => element("span", `tag ${tag}`, TAGS[tag]));
}

/** The lines that over half of some rows share: a chat template, a system message or an instruction. */
function sharedLines(rows) {
  const sample = rows.slice(0, 200);
  const counts = tally(sample.flatMap((row) => [...new Set(row.text.split("\n"))]));
  return new Set([...counts.keys()].filter((line) => counts.get(line) > Math.max(2, sample.length / 2)));
}

/** Both ends of what is particular to a prompt. */
function preview(text, shared) {
  const own = text.split("\n").filter((line) => !shared.has(line)).join(" ").trim();
  const flat = (own || text).replace(/\s+/g, " ").trim() || "(no text was recorded)";
  return flat.length > 170 ? `${flat.slice(0, 50)} … ${flat.slice(-115)}` : flat;
}

// `value` is what a column sorts by, and `show` gives its cell's content. Wide columns are hidden on a phone.
const COLUMNS = [
  { name: "Prompt", style: "text", value: (row) => row.text, show: (row, shared) => [element("button", "", preview(row.text, shared))] },
  { name: "Source", style: "text wide", value: (row) => row.source, show: (row) => [row.source.slice(0, 80)] },
  { name: "Sampled in", style: "text wide", value: (row) => row.set },
  { name: "Verdict", style: "text", value: (row) => row.tags.join() || null, show: tagsOf },
  { name: "Before", style: "", value: (row) => row.before, show: (row) => [percent(row.before)] },
  { name: "After", style: "", value: (row) => row.after, show: (row) => [percent(row.after)] },
  { name: "p", style: "wide", value: (row) => row.p, show: (row) => [row.p < 0.01 ? row.p.toExponential(0) : row.p.toFixed(2)] },
  { name: "Visits", style: "wide", value: (row) => row.step.length },
  { name: "Slip", style: "wide", value: (row) => row.slip?.at(-1) ?? null, show: (row) => [row.slip?.at(-1)?.toFixed(3) ?? ""] },
];

class PromptTable {
  constructor() {
    for (const id of ["search", "tag", "source", "set"]) byId(id).addEventListener("input", () => this.select());
    byId("previous").addEventListener("click", () => this.turnTo(this.page - 1));
    byId("next").addEventListener("click", () => this.turnTo(this.page + 1));
    byId("csv").addEventListener("click", () => exportCsv(this.run, this.selection));
  }

  show(run) {
    this.run = run;
    this.order = null;
    this.shared = sharedLines(run.rows);
    const hasSlip = run.rows.some((row) => row.slip);
    this.columns = COLUMNS.filter((column) => column.name !== "Slip" || hasSlip);
    byId("prompts").tHead.rows[0].replaceChildren(...this.columns.map((column) => this.heading(column)));
    this.offer("tag", "Any verdict", (row) => row.tags, (tag) => TAGS[tag]);
    this.offer("source", "Any source", (row) => [row.source]);
    this.offer("set", "Sampled anywhere", (row) => [row.set]);
    this.select();
  }

  heading(column) {
    const cell = element("th", column.style, element("button", "", column.name));
    cell.addEventListener("click", () => {
      const ascending = cell.ariaSort !== "ascending";
      for (const each of cell.parentElement.cells) each.ariaSort = null;
      cell.ariaSort = ascending ? "ascending" : "descending";
      this.order = { column, sign: ascending ? 1 : -1 };
      this.select();
    });
    return cell;
  }

  /** Fills a filter with the values that the rows have, and how many have each. */
  offer(id, any, valuesOf, nameOf = (value) => value) {
    const counts = tally(this.run.rows.flatMap(valuesOf));
    const options = [...counts].map(([value, rows]) => new Option(`${nameOf(value)} (${count(rows)})`, value));
    byId(id).replaceChildren(new Option(any, ""), ...options);
  }

  select() {
    const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
    const [tag, source, set] = ["tag", "source", "set"].map((id) => byId(id).value);
    const holds = (row, word) => (row.searched ??= `${row.text}\n${row.source}`.toLowerCase()).includes(word);
    this.selection = this.run.rows.filter(
      (row) =>
        (!tag || row.tags.includes(tag)) &&
        (!source || row.source === source) &&
        (!set || row.set === set) &&
        words.every((word) => holds(row, word) || row.key.toLowerCase() === word),
    );
    if (this.order) {
      const { column, sign } = this.order;
      this.selection.sort((one, other) => {
        const [a, b] = [column.value(one), column.value(other)];
        if (a === null || b === null) return (a === null) - (b === null); // empty cells come last either way
        return sign * ((a > b) - (a < b));
      });
    }
    byId("csv").disabled = !this.selection.length;
    this.turnTo(0);
  }

  turnTo(page) {
    this.page = page;
    const start = page * PAGE_SIZE;
    const rows = this.selection.slice(start, start + PAGE_SIZE);
    byId("prompts").tBodies[0].replaceChildren(...rows.map((row) => this.line(row)));
    const range = `${count(start + 1)} to ${count(start + rows.length)} of ${count(this.selection.length)}`;
    byId("shown").textContent = rows.length ? range : "No prompt matches.";
    byId("previous").disabled = page === 0;
    byId("next").disabled = start + PAGE_SIZE >= this.selection.length;
  }

  line(row) {
    const cells = this.columns.map(({ style, value, show }) => element("td", style, ...(show?.(row, this.shared) ?? [value(row)])));
    const made = element("tr", "", ...cells);
    made.addEventListener("click", () => openPrompt(row));
    return made;
  }
}

function describeWindow(row, [start, stop]) {
  const sum = (values) => values.slice(start, stop).reduce((total, value) => total + value, 0);
  const steps = stop - start > 1 ? `steps ${row.step[start]} to ${row.step[stop - 1]}` : `step ${row.step[start]}`;
  return stop > start ? [`${sum(row.successes)} of ${sum(row.count)} right at ${steps}`] : [];
}

function openPrompt(row) {
  const windows = [row.high, row.low].flatMap((each) => describeWindow(row, each));
  byId("prompt-title").replaceChildren(`${windows.join(", then ") || "Not sampled in this run"} `, ...tagsOf(row));
  byId("prompt-facts").textContent = `${row.source} · ${row.set} · ${row.key}`;
  const texts = [element("h3", "", "Prompt"), element("pre", "", row.text)];
  for (const [when, { step, right, text }] of Object.entries(row.responses ?? {})) {
    texts.push(element("h3", "", `${when}: a ${right ? "right" : "wrong"} response at step ${step}`), element("pre", "", text));
  }
  if (!Object.keys(row.responses ?? {}).length) {
    const where = "Responses come from verl's dumps (trainer.rollout_data_dir and validation_data_dir).";
    texts.push(element("p", "fine", `The page holds no response to this prompt. ${where}`));
  }
  byId("prompt-texts").replaceChildren(...texts);
  byId("prompt").showModal();
  drawPrompt(byId("prompt").querySelector(".plot"), row);
}
