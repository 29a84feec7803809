// The list of gates, and one gate: its attacks while it runs, then its record.
import { href } from "../address.js";
import { request } from "../api.js";
import { fill, h, update } from "../dom.js";
import { date, percent, short } from "../format.js";
import { field, flattened, select } from "../forms/form.js";
import { gateValues } from "../forms/gate.js";
import { liveList } from "../list.js";
import { keepFresh } from "../live.js";
import { actions, bar, cancelButton, deleteButton, download, facts, formLink, idLink, link, muted, note, report, status, table } from "../widgets.js";
import { doing } from "./job.js";

export async function gatesPage(page) {
  const list = await liveList(page, {
    path: "gates",
    headings: ["Gate", "Status", "Model", "Finding"],
    cells: (gate) => [[idLink("gate", gate.id), muted(date(gate.created_at))], status(gate.status), gate.model, h("div", { class: "two-lines", title: gate.finding }, gate.finding)],
    empty: "No gates yet. A gate attacks a model, and says whether it stays within your limits.",
    filters: [field("Status", select("status", [["", "any"], "running", "passed", "failed", "inconclusive", "cancelled", "error"]))],
    tools: formLink("Gate a model", "new-gate", {}, true),
  });
  return [h("h1", {}, "Gates"), list];
}

async function attacks(gate, signal) {
  const { items } = await request(`jobs?gate=${gate.id}&limit=500`, { signal });
  const latest = gate.jobs.length > 0 && (await request(`jobs/${gate.jobs.at(-1).id}`, { signal }));
  const row = ({ id, name }) => {
    const { threat, result, status: state } = items.find((job) => job.id === id);
    return [id, link(href("job", id), name), threat, status(state), result && percent(result.targeted_success ?? result.fooling_rate)];
  };
  const now = gate.status === "running" && [h("p", {}, latest && !latest.finished_at ? doing(latest) : "Choosing the next attack."), bar(latest.progress?.fraction ?? 0)];
  return [h("div", {}, now), table(["Attack", "Threat", "Status", "Rate"], gate.jobs.map(row))];
}

async function record(gate, signal) {
  const path = `gates/${gate.id}`;
  const name = `${gate.model}-gate-${short(gate.id)}`;
  const [article, hardening] = await Promise.all([report(path, signal), request(`${path}/hardening`, { signal })]);
  const files = [["Record (HTML)", "/report", "html"], ["Markdown", "/report?format=md", "md"], ["JUnit", "/report?format=junit", "xml"], ["JSON", "", "json"]];
  const first = [hardening && formLink("Harden this model", "harden", flattened(hardening), true), files.map(([text, tail, suffix]) => download(text, path + tail, `${name}.${suffix}`))];
  return [first, article];
}

export async function gatePage(page) {
  const [top, body] = [h("div"), h("div")];
  await keepFresh(page, 1, async () => {
    const gate = await request(`gates/${encodeURIComponent(page.id)}`, { signal: page.signal });
    const [first, article] = gate.decision ? await record(gate, page.signal) : [];
    const ended = gate.status !== "running";
    const change = ended ? [formLink("Change it and gate again", "new-gate", gateValues(gate.request)), deleteButton("gate", gate.id)] : cancelButton("gate", gate.id, "It will have no verdict.");
    const about = facts(link(href("model", gate.model), gate.model), date(gate.created_at), link(href("jobs", "", { gate: gate.id }), "Its jobs"));
    const rest = article ?? [gate.error && note(gate.error.message, "failed"), !ended && muted("The server runs it to its end, so you may close this page."), await attacks(gate, page.signal)];
    update(top, h("h1", {}, `Gate ${short(gate.id)} `, status(gate.status)), about, actions(first, change));
    (ended ? fill : update)(body, rest);
    return ended;
  });
  return [top, body];
}
