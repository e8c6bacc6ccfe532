// The table of prompts. A user's text enters the page only as text nodes.

const PAGE_SIZE = 20;
const TAGS = {
  forgotten: "forgotten",
  late: "late",
  gradual: "gradual",
  sudden: "sudden",
  recovered: "recovered",
  "cut off": "cut off",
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

/** A run's row of the same prompt as `row`. The page holds it in every run if any run forgot it. */
function twinIn(run, row) {
  const idOf = (each) => `${each.set}\n${each.key}`;
  run.rowsById ??= new Map(run.rows.map((each) => [idOf(each), each]));
  return run.rowsById.get(idOf(row));
}

function tagsOf(row) {
  const implied = row.tags.includes("unanchored") ? ["protected", "never solved"] : [];
  const text = (tag) => (tag === "recovered" ? `recovered from ${percent(row.dip)}` : TAGS[tag]);
  return row.tags.filter((tag) => !implied.includes(tag)).map((tag) => element("span", `tag ${tag}`, text(tag)));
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
  { name: "Sampled in", style: "text", value: (row) => row.set },
  { name: "Verdict", style: "text", value: (row) => row.tags.join() || null, show: tagsOf },
  { name: "Before", style: "", value: (row) => row.before, show: (row) => [percent(row.before)] },
  { name: "After", style: "", value: (row) => row.after, show: (row) => [percent(row.after)] },
  { name: "p", style: "wide", value: (row) => row.p, show: (row) => [row.p < 0.01 ? row.p.toExponential(0) : row.p.toFixed(2)] },
  { name: "Visits", style: "wide", value: (row) => row.step.length },
  { name: "Slip", style: "wide", value: (row) => row.slip?.at(-1) ?? null, show: (row) => [row.slip?.at(-1)?.toFixed(3) ?? ""] },
];

class PromptTable {
  constructor(runs) {
    this.runs = runs;
    this.chosen = { tag: "", source: "", set: "", versus: "" };
    for (const id in this.chosen) {
      byId(id).addEventListener("input", () => {
        this.chosen[id] = byId(id).value;
        this.select();
      });
    }
    byId("search").addEventListener("input", () => this.select());
    byId("previous").addEventListener("click", () => this.turnBy(-1));
    byId("next").addEventListener("click", () => this.turnBy(1));
    byId("csv").addEventListener("click", () => exportCsv(this.run, this.selection));
  }

  /** Shows a run's prompts, under the filters and the order that are already set. */
  show(run) {
    const previous = this.run;
    this.run = run;
    this.shared = sharedLines(run.rows);
    const hasSlip = run.rows.some((row) => row.slip);
    this.columns = COLUMNS.filter((column) => column.name !== "Slip" || hasSlip);
    if (!this.columns.includes(this.order?.column)) this.order = null;
    byId("prompts").tHead.rows[0].replaceChildren(...this.columns.map((column) => this.heading(column)));
    const unmatched = run.unmatched.map((number) => this.runs[number].name);
    byId("unmatched").hidden = !unmatched.length;
    byId("unmatched").querySelector("span").textContent = unmatched.join(" or ");
    this.filters = this.filtersOf(run);
    byId("versus").hidden = !this.filters.versus.choices.size;
    // Having switched to the run that was compared with, the reader is shown the comparison from its side.
    const [side, other] = this.chosen.versus.split(" ");
    const versus = `${side} ${this.runs[other] === run ? this.runs.indexOf(previous) : other}`;
    this.chosen.versus = this.filters.versus.choices.has(versus) ? versus : "";
    this.select();
  }

  heading(column) {
    const cell = element("th", column.style, element("button", "", column.name));
    if (this.order?.column === column) cell.ariaSort = this.order.sign > 0 ? "ascending" : "descending";
    cell.addEventListener("click", () => {
      const ascending = cell.ariaSort !== "ascending";
      for (const each of cell.parentElement.cells) each.ariaSort = null;
      cell.ariaSort = ascending ? "ascending" : "descending";
      this.order = { column, sign: ascending ? 1 : -1 };
      this.select();
    });
    return cell;
  }

  /** Each filter's text for no choice, its `choices` as a map of value to text, and the values that a row has. */
  filtersOf(run) {
    const filter = (any, valuesOf, nameOf = (value) => value) => {
      const choices = new Map(run.rows.flatMap(valuesOf).map((value) => [value, nameOf(value)]));
      return { any, valuesOf, nameOf, choices };
    };
    return {
      tag: filter("Any verdict", (row) => row.tags, (tag) => TAGS[tag]),
      source: filter("Any source", (row) => [row.source]),
      set: filter("Sampled anywhere", (row) => [row.set]),
      versus: this.comparisonsOf(run),
    };
  }

  /** The filter of where a prompt was forgotten: "here N" or "there N", where N is the number of another run. */
  comparisonsOf(run) {
    const own = this.runs.indexOf(run);
    const others = [...this.runs.keys()].filter((number) => number !== own && !run.unmatched.includes(number));
    const choices = others.flatMap((number) => [
      [`here ${number}`, `Forgotten here, kept in ${this.runs[number].name}`],
      [`there ${number}`, `Forgotten in ${this.runs[number].name}, kept here`],
    ]);
    const valuesOf = (row) => [
      ...(row.kept_in ?? []).map((number) => `here ${number}`),
      ...others.filter((number) => twinIn(this.runs[number], row)?.kept_in?.includes(own)).map((number) => `there ${number}`),
    ];
    return { any: "Whatever other runs did", valuesOf, choices: new Map(choices) };
  }

  /** Those of `rows` that pass every filter, or every one `but` that. */
  passing(rows, but) {
    const active = Object.entries(this.chosen).filter(([id, value]) => value && id !== but);
    return rows.filter((row) => active.every(([id, value]) => this.filters[id].valuesOf(row).includes(value)));
  }

  /** Fills a filter with its choices, and how many of `rows` each would show. A choice made in another run stays. */
  offer(id, rows) {
    const { any, valuesOf, nameOf, choices } = this.filters[id];
    const chosen = this.chosen[id];
    const counts = tally(this.passing(rows, id).flatMap(valuesOf));
    const offered = !chosen || choices.has(chosen) ? [...choices] : [...choices, [chosen, nameOf(chosen)]];
    const options = offered.map(([value, text]) => new Option(`${text} (${count(counts.get(value) ?? 0)})`, value));
    byId(id).replaceChildren(new Option(any, ""), ...options);
    byId(id).value = chosen;
  }

  select() {
    const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
    const holds = (row, word) => (row.searched ??= `${row.text}\n${row.source}`.toLowerCase()).includes(word);
    const found = this.run.rows.filter((row) => words.every((word) => holds(row, word) || row.key.toLowerCase() === word));
    for (const id in this.filters) this.offer(id, found);
    this.selection = this.passing(found);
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

  /** Turns the page, and takes the view and the focus to its first row. */
  turnBy(pages) {
    this.turnTo(this.page + pages);
    byId("prompts").scrollIntoView();
    byId("prompts").tBodies[0].querySelector("button").focus({ preventScroll: true });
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
    made.addEventListener("click", () => openPrompt(this.runs, this.run, row));
    return made;
  }
}
