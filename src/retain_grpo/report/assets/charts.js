"use strict";
// The charts. `runs` and their `sets` are as page.py writes them, and a set's curves as curves.py does.

const COLOURS = [
  "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9",
  "#8f6bd2", "#858585", "#a8705f", "#a3a314", "#17becf", "#e0457b",
];
const DASHES = ["solid", "dash", "dot"];
const BORDERS = { dash: "dashed", dot: "dotted" };
const PERCENT = { tickformat: ".0%", hoverformat: ".1%", range: [-0.03, 1.03] };
// On a touch screen, dragging must scroll the page.
const ZOOMS = !matchMedia("(pointer: coarse)").matches;
// A picture cannot hold the page's legend, so it gets Plotly's.
const SAVE = {
  name: "Save as a picture",
  icon: Plotly.Icons.camera,
  click: ({ data, layout }) => Plotly.downloadImage({ data, layout: { ...layout, showlegend: true } }, { width: 900, height: 520 }),
};
const CONFIG = {
  responsive: true,
  displaylogo: false,
  displayModeBar: ZOOMS && "hover",
  modeBarButtons: [["resetScale2d", SAVE]],
};

const colour = (number) => COLOURS[number % COLOURS.length];
const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const trainingOf = (run) => run.sets.find((set) => set.name === "training");
const heldOutOf = (run) => run.sets.filter((set) => set.name !== "training");

/** Gives each run its `colour`. The red one goes to the worst run, if that forgot. */
function colourRuns(runs, worst) {
  const numbers = runs.map((run, number) => number);
  if (runs[worst].alarming) [numbers[1], numbers[worst]] = [worst, 1];
  runs.forEach((run, number) => (run.colour = colour(numbers[number])));
}

/** Plotly reads tags in a name, so a user's text is escaped. A long one would push its label out of the chart. */
function label(text) {
  const short = text.length > 40 ? `${text.slice(0, 19)}…${text.slice(-20)}` : text;
  return short.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

function line(name, x, y, style, more = {}) {
  const few = y.filter((value) => value !== null).length <= 15;
  const mode = few ? "lines+markers" : "lines";
  const look = { mode, connectgaps: true, line: { width: 2, ...style }, marker: { size: 5 } };
  return { name: label(name), meta: name, x, y, ...look, ...more };
}

/** An entry of a chart's legend, which hides or shows its lines at a click. Plotly's own legend scrolls when long. */
function legendEntry(box, traces, trace) {
  const sample = element("i", "");
  sample.style.borderTop = `3px ${BORDERS[trace.line.dash] ?? "solid"} ${trace.line.color}`;
  const entry = element("button", "", sample, trace.meta);
  const isOwn = (each) => each === trace || (trace.legendgroup && each.legendgroup === trace.legendgroup);
  entry.ariaPressed = true;
  entry.addEventListener("click", () => {
    const visible = entry.ariaPressed === "false";
    entry.ariaPressed = visible;
    Plotly.restyle(box, { visible }, [...traces.keys()].filter((number) => isOwn(traces[number])));
  });
  return entry;
}

function plot(figure, traces, { x = "step", yaxis = PERCENT, shapes = [] } = {}) {
  const grid = { gridcolor: themed("line"), zeroline: false, automargin: true };
  const along = traces.flatMap((trace) => trace.x ?? []);
  const wholeTicks = along.length && Math.max(...along) - Math.min(...along) < 8 ? { dtick: 1 } : {};
  const layout = {
    margin: { l: 40, r: 8, t: 12, b: 30 },
    font: { family: "system-ui, sans-serif", size: 11, color: themed("faint") },
    paper_bgcolor: themed("paper"),
    plot_bgcolor: themed("paper"),
    xaxis: { ...grid, ...wholeTicks, title: { text: x, standoff: 4 } },
    yaxis: { ...grid, ...yaxis },
    showlegend: false,
    hoverlabel: { namelength: -1 },
    dragmode: ZOOMS && "zoom",
    shapes,
  };
  const box = figure.querySelector(".plot");
  const named = traces.filter((trace) => trace.line && trace.showlegend !== false);
  figure.querySelector(".legend").replaceChildren(...named.map((trace) => legendEntry(box, traces, trace)));
  return Plotly.react(box, traces, layout, CONFIG);
}

/** Draws `charts`, a map of name to [traces, options], and hides the figures that have no trace. */
function drawAll(charts) {
  const entries = Object.entries(charts).map(([name, chart]) => [document.querySelector(`[data-chart=${name}]`), chart]);
  // All first, since a figure's width depends on how many are shown.
  for (const [figure, [traces]] of entries) figure.hidden = !traces.length;
  const shown = entries.filter(([figure]) => !figure.hidden);
  return Promise.all(shown.map(([figure, chart]) => plot(figure, ...chart)));
}

/** The rollouts that training had spent by each of `steps`. A run with no record of training has none. */
function rolloutsAt(run, steps) {
  const training = trainingOf(run);
  if (!training) return [];
  return steps.map((step) => {
    const next = training.steps.findIndex((each) => each >= step);
    if (next < 0) return null;
    if (training.steps[next] === step) return training.rollouts[next];
    const [fromStep, spent] = next ? [training.steps[next - 1], training.rollouts[next - 1]] : [0, 0];
    return spent + ((training.rollouts[next] - spent) * (step - fromStep)) / (training.steps[next] - fromStep);
  });
}

/** The picture of the worst run's verdict, from the lines that picture.py chose. */
function drawVerdict(runs, lines) {
  const traces = lines.map(({ run, name, steps, rates, minor }) =>
    line(name, steps, rates, { color: runs[run].colour, ...(minor ? { dash: "dot" } : { width: 3 }) }),
  );
  return drawAll({ verdict: [traces] });
}

/** Whether the chart of all runs has a line for each source of a set. It tells them apart by their dashes. */
const fitsOverlay = (run, set) => set.sources.length < 2 || set.sources.length * heldOutOf(run).length <= DASHES.length;

function drawOverlays(runs, axis) {
  const traces = { training: [], validation: [], memory: [] };
  const kinds = [];
  runs.forEach((run, number) => {
    const color = run.colour;
    const along = (set) => (axis === "steps" ? set.steps : rolloutsAt(run, set.steps));
    const minor = { showlegend: false, legendgroup: `${number}`, mode: "lines" };
    const major = { legendgroup: `${number}` };
    const training = trainingOf(run);
    if (training) {
      const x = along(training);
      traces.training.push(
        line(`${run.name}: batch`, x, training.batch_pass_rate, { color, width: 1 }, { ...minor, opacity: 0.3 }),
        line(run.name, x, training.pass_rate, { color }, major),
      );
      if (training.bank_mean) {
        traces.memory.push(
          line(`${run.name}: bank mean`, x, training.bank_mean, { color, dash: "dot" }, minor),
          line(run.name, x, training.mastered_share, { color }, major),
        );
      }
    }
    for (const set of heldOutOf(run)) {
      // A mean would hide that one source fell as another rose.
      const bySource = set.sources.length > 1 && fitsOverlay(run, set);
      const where = heldOutOf(run).length > 1 ? `${set.name}, ` : "";
      const parts = bySource ? set.sources.map((each) => [where + each.source, each.pass_rate]) : [[set.name, set.batch_pass_rate]];
      for (const [name, rates] of parts) {
        // One source, or one set, has the same dash in every run.
        const kind = !bySource && set.sources.length === 1 ? where + set.sources[0].source : name;
        if (!kinds.includes(kind)) kinds.push(kind);
        const dash = DASHES[kinds.indexOf(kind) % DASHES.length];
        traces.validation.push(line(`${run.name}: ${name}`, along(set), rates, { color, dash }));
      }
    }
  });
  const options = { x: axis === "steps" ? "step" : "training rollouts" };
  return drawAll(Object.fromEntries(Object.entries(traces).map(([name, each]) => [name, [each, options]])));
}

function sourceLines(set, curve) {
  return set.sources.flatMap((source, number) => {
    const name = source.protected ? `${source.source} (protected)` : source.source;
    const style = { color: colour(number), dash: source.protected ? "dash" : "solid" };
    return source[curve] ? [line(name, set.steps, source[curve], style)] : [];
  });
}

function heldOutLines(run) {
  const sets = heldOutOf(run);
  if (sets.every((set) => fitsOverlay(run, set))) return [];
  const names = [...new Set(sets.flatMap((set) => set.sources.map((source) => source.source)))];
  return sets.flatMap((set, place) =>
    set.sources.map(({ source, protected: isProtected, pass_rate }) => {
      const style = { color: colour(names.indexOf(source)), dash: DASHES[place % DASHES.length] };
      const name = isProtected ? `${source} (protected)` : source;
      return line(sets.length > 1 ? `${set.name}: ${name}` : name, set.steps, pass_rate, style);
    }),
  );
}

function heatMap(run) {
  const width = run.mapped_visits / run.heat_map[0].length;
  const trace = {
    type: "heatmap", z: run.heat_map, x0: 0.5 + width / 2, dx: width, zmin: 0, zmax: 1, colorscale: "Viridis",
    colorbar: { thickness: 8, tickformat: ".0%", outlinewidth: 0, xpad: 4 },
    hovertemplate: "visit %{x:.0f}: %{z:.0%}<extra></extra>",
  };
  return [[trace], { x: "visit", yaxis: { autorange: "reversed", visible: false } }];
}

function drawDetails(run) {
  const training = trainingOf(run);
  const shapes = run.stage_starts.map((step) => ({
    type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, line: { color: themed("faint"), width: 1, dash: "dot" },
  }));
  const area = (name, curve, color) =>
    line(name, training.steps, curve, { color, width: 1 }, { mode: "lines", stackgroup: "all", stackgaps: "interpolate" });
  const sources = training?.sources.length > 1 || shapes.length ? sourceLines(training, "pass_rate") : [];
  const signal = run.ties_are_idle ? [area("all right", training.all_right, colour(2)), area("all wrong", training.all_wrong, colour(7))] : [];
  const fromZero = { shapes, yaxis: { rangemode: "tozero" } };
  return drawAll({
    sources: [sources, { shapes }],
    "held-out": [heldOutLines(run), { shapes }],
    slip: [training ? sourceLines(training, "slip") : [], fromZero],
    signal: [signal, { shapes }],
    map: heatMap(run),
  });
}

/** One prompt's visits in each run that has it. In `row`, the one that was opened, the compared windows are shaded. */
function drawPrompt(figure, row, twins) {
  const traces = twins.map(({ run, row: twin }) => {
    const rates = twin.successes.map((right, visit) => right / twin.count[visit]);
    const text = twin.successes.map((right, visit) => `${right} of ${twin.count[visit]}`);
    const more = { text, hovertemplate: "step %{x}: %{text}<extra></extra>", mode: "lines+markers" };
    return line(twins.length > 1 ? run.name : "pass rate", twin.step, rates, { color: run.colour }, more);
  });
  if (row.slip) traces.push(line("slip", row.slip_step, row.slip, { color: colour(7), dash: "dot" }));
  const margin = (row.step.at(-1) - row.step[0]) / Math.max(1, row.step.length - 1) / 3;
  const shade = ([start, stop], fillcolor) => ({
    type: "rect", x0: row.step[start] - margin, x1: row.step[stop - 1] + margin, yref: "paper", y0: 0, y1: 1,
    fillcolor, opacity: 0.13, line: { width: 0 }, layer: "below",
  });
  const { before, dip, after } = row.windows;
  const [high, low] = [colour(2), colour(1)];
  if (dip) return plot(figure, traces, { shapes: [shade(before, high), shade(dip, low), shade(after, high)] });
  const fell = row.tags.includes("forgotten") || row.tags.includes("cut off");
  return plot(figure, traces, { shapes: fell ? [shade(before, high), shade(after, low)] : [] });
}
