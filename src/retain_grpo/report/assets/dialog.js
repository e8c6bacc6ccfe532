// The dialog of one prompt, with what each run made of it.

const WINDOWS = { before: "Before", dip: "In the dip", after: "After" };

const dialog = byId("prompt");
let drawDialog = null; // draws the chart of the prompt that was opened last

function describeWindows(row) {
  const windows = Object.entries(row.windows).filter(([, [start, stop]]) => stop > start);
  const described = windows.map(([name, [start, stop]]) => {
    const sum = (values) => values.slice(start, stop).reduce((total, value) => total + value, 0);
    const steps = stop - start > 1 ? `steps ${row.step[start]} to ${row.step[stop - 1]}` : `step ${row.step[start]}`;
    const back = name === "after" && row.windows.dip ? "back to " : "";
    return `${back}${sum(row.successes)} of ${sum(row.count)} right at ${steps}`;
  });
  if (row.before !== null && row.after === null) described.push("not sampled again");
  return described.join(", then ") || "Not sampled in this run";
}

function whyNoResponses(row) {
  if (row.responses === null) return "The page had no room for this prompt's responses.";
  if (row.responses) return "The dumps hold no response that is surely to this prompt.";
  return "These files hold no responses. verl dumps them under trainer.rollout_data_dir and validation_data_dir.";
}

function responsesOf(row) {
  const shown = Object.entries(row.responses ?? {}).flatMap(([when, { step, right, score, text }]) => [
    element("h4", "", `${WINDOWS[when]}: a ${right ? "right" : "wrong"} response at step ${step}, with a score of ${score}`),
    element("pre", "", text),
  ]);
  return shown.length ? shown : [element("p", "fine", whyNoResponses(row))];
}

function openPrompt(runs, ownRun, row) {
  const inAll = runs.map((run) => ({ run, row: run === ownRun ? row : twinIn(run, row) }));
  const twins = inAll.filter((twin) => twin.row).sort((one, other) => (other.row === row) - (one.row === row));
  byId("prompt-title").replaceChildren(`${describeWindows(row)} `, ...tagsOf(row));
  byId("prompt-facts").textContent = `${row.source} · ${row.set} · ${row.key}`;
  const gold = twins.map((twin) => twin.row.gold).find((each) => each !== undefined);
  byId("prompt-texts").replaceChildren(
    element("h3", "", "Prompt"),
    element("pre", "", row.text),
    ...(gold === undefined ? [] : [element("h3", "", "Gold answer"), element("pre", "gold", gold)]),
  );
  const sections = twins.map((twin) => {
    const outcome = element("p", "fine", `${describeWindows(twin.row)} `, ...tagsOf(twin.row));
    const heading = twins.length > 1 ? [element("h3", "", twin.run.name), outcome] : [element("h3", "", "Responses")];
    return element("section", "", ...heading, ...responsesOf(twin.row));
  });
  byId("prompt-runs").replaceChildren(...sections);
  drawDialog = () => drawPrompt(dialog.querySelector("figure"), row, twins);
  history.pushState("prompt", "");
  followHistory();
}

/** An open prompt is an entry in the browser's history, so that Back closes it, and Forward opens it again. */
function followHistory() {
  if (!history.state) {
    dialog.close();
  } else if (drawDialog) {
    dialog.showModal();
    drawDialog();
  } else {
    history.back(); // the page was reloaded, and no longer knows the prompt
  }
}

addEventListener("popstate", followHistory);
dialog.addEventListener("close", () => history.state && !dialog.open && history.back());
followHistory();
