// Ties the controls to the charts and the table.

const runs = JSON.parse(byId("data").textContent);
const worst = byId("run").querySelector("[selected]").value;
colourRuns(runs, Number(worst));
const table = new PromptTable(runs);
const selectors = document.querySelectorAll("select.run");

/** Shows a run in the details and in the table of prompts, each of which has a selector. */
function showRun(number) {
  for (const selector of selectors) selector.value = number;
  for (const section of document.querySelectorAll("[data-run]")) section.hidden = section.dataset.run !== number;
  table.show(runs[number]);
  return drawDetails(runs[number]);
}

const showVerdict = () => drawVerdict(runs, JSON.parse(byId("picture").textContent));
const showOverlays = () => drawOverlays(runs, byId("axis").value);

for (const selector of selectors) {
  selector.addEventListener("input", () => {
    // What stands above a selector differs in height from run to run, and the selector must stay under the hand.
    const top = selector.getBoundingClientRect().top;
    showRun(selector.value);
    scrollBy(0, selector.getBoundingClientRect().top - top);
  });
}
byId("axis").addEventListener("input", showOverlays);
byId("axis").disabled = !runs.some(trainingOf);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
  showVerdict();
  showOverlays();
  drawDetails(runs[byId("run").value]);
  if (dialog.open) drawDialog();
});

// A phone draws no scroll bar, so a table that is wider than the screen says so.
const widths = new ResizeObserver((entries) => {
  for (const { target } of entries) {
    const overflows = target.scrollWidth > target.clientWidth + 1;
    // The hint changes the box's height, which must not happen while its size is being reported.
    requestAnimationFrame(() => target.classList.toggle("overflows", overflows));
  }
});
for (const box of document.querySelectorAll(".scroll")) widths.observe(box);

Promise.all([showVerdict(), showOverlays(), showRun(worst)]).then(() => document.body.classList.add("drawn"));
