// The list of sweeps, and one sweep's report.
import { href } from "../address.js";
import { request } from "../api.js";
import { fill, h, update } from "../dom.js";
import { date, short } from "../format.js";
import { liveList } from "../list.js";
import { keepFresh } from "../live.js";
import { actions, bar, cancelButton, deleteButton, download, facts, formLink, idLink, link, muted, report, status } from "../widgets.js";

const progress = (sweep) => `${sweep.ended_jobs} of ${sweep.jobs} jobs ended`;
const modelsOf = ({ request: { spec, models, grid } }) => spec.model ?? (grid.model ?? models).join(", ");
const varied = ({ cells }) => Object.keys(cells[0].values).join(", ").replace(/\bxi\b/, "ξ").replace("scored_on", "the model scored") || "the seed";

export async function sweepsPage(page) {
  const list = await liveList(page, {
    path: "sweeps",
    headings: ["Sweep", "Status", "Model and images", "Varies"],
    cells: (sweep) => [
      [idLink("sweep", sweep.id), muted(date(sweep.created_at))],
      [status(sweep.status), muted(progress(sweep))],
      [modelsOf(sweep), muted(sweep.request.spec.dataset)],
      varied(sweep),
    ],
    empty: "No sweeps yet. A sweep runs many jobs at one budget, and compares them.",
    tools: formLink("Start a sweep", "new-sweep", {}, true),
  });
  return [h("h1", {}, "Sweeps"), list];
}

export async function sweepPage(page) {
  const [top, body] = [h("div"), h("div")];
  let drawn;
  await keepFresh(page, 2, async () => {
    const sweep = await request(`sweeps/${encodeURIComponent(page.id)}`, { signal: page.signal });
    const { id } = sweep;
    const ended = sweep.ended_jobs === sweep.jobs;
    const state = `${sweep.status} ${sweep.ended_jobs}`;
    const isRead = body.querySelector("details[open]") || !getSelection().isCollapsed;
    if (state !== drawn && (ended || !isRead)) {
      fill(body, await report(`sweeps/${id}`, page.signal));
      drawn = state;
    }
    const about = facts(modelsOf(sweep), date(sweep.created_at), progress(sweep), link(href("jobs", "", { sweep: id }), "Its jobs"));
    const change = ended ? deleteButton("sweep", id) : cancelButton("sweep", id, "Its finished jobs keep their results.");
    const file = download("Report (HTML)", `sweeps/${id}/report`, `sweep-${short(id)}-report.html`);
    update(top, h("h1", {}, `Sweep ${short(id)} `, status(sweep.status)), about, actions(file, change), !ended && bar(sweep.ended_jobs / sweep.jobs));
    return ended;
  });
  return [top, body];
}
