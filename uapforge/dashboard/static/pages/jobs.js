// The list of jobs with the workers, and several jobs' curves together.
import { address, href, queryOf, remember } from "../address.js";
import { request, SLOW } from "../api.js";
import { chart } from "../chart.js";
import { h, update } from "../dom.js";
import { date, percent, short } from "../format.js";
import { field, input, select } from "../forms/form.js";
import { liveList } from "../list.js";
import { keepFresh } from "../live.js";
import { bar, formLink, idLink, link, muted, status, table } from "../widgets.js";
import { kindOf, tagsOf } from "./job.js";

const HEADINGS = ["Job", "Status", "Model and images", "Threat and tags", "Fooled"];
const MOST_COMPARED = 10;

function outcome({ status: state, progress, spec, result }) {
  if (!result) return state === "running" && bar(progress?.fraction ?? 0);
  const { fooling_rate: fooled, targeted_success: sent, diagnostics } = result.before ?? result;
  const hardened = result.hardened ? result.after.fooling_rate : result.hardened_rate;
  const codes = diagnostics.map((each) => (each.code ?? each).replaceAll("_", " ")).join(", ");
  const remark = spec.harden ? (hardened == null ? "not hardened" : `${percent(hardened)} once hardened`) : sent == null ? codes : `${percent(sent)} to the target`;
  return [percent(fooled), h("div", { class: "muted one-line", title: remark }, remark)];
}

function cells(job) {
  const { model, dataset } = job.spec;
  return [[idLink("job", job.id), muted(date(job.created_at))], [status(job.status), muted(kindOf(job))], [model, muted(dataset)], [job.threat, muted(tagsOf(job))], outcome(job)];
}

async function workers(page) {
  const list = h("div");
  await keepFresh(page, 3, async () => {
    const { items } = await request("workers", { signal: page.signal });
    const row = (each) => [each.id, each.id, each.device, each.job_id ? idLink("job", each.job_id) : each.busy ? "another project's job" : "idle"];
    update(list, items.length ? table(["Worker", "Device", "Running"], items.map(row)) : h("p", { class: "empty" }, "None is running."));
  });
  return [h("h2", {}, "Workers"), list];
}

export async function jobsPage(page) {
  const ticked = () => (address().params.get("ticked") ?? "").split(".").filter(Boolean);
  const compare = h("button", { type: "button", onclick: () => (location.hash = href("compare", ticked().join("_"))) });
  const label = () => {
    const { length } = ticked();
    compare.disabled = length < 2 || length > MOST_COMPARED;
    compare.textContent = length > MOST_COMPARED ? `Tick ${MOST_COMPARED} at most` : "Compare curves";
  };
  const tick = (id) => {
    const onchange = ({ target }) => {
      remember({ ticked: [...ticked().filter((other) => other !== id), ...(target.checked ? [id] : [])].join(".") });
      label();
    };
    return h("input", { type: "checkbox", checked: ticked().includes(id), onchange, "aria-label": `Compare ${id}` });
  };
  label();
  const fixed = ["sweep", "gate", "model"];
  const scope = fixed.filter((name) => page.params.has(name)).map((name) => {
    const value = page.params.get(name);
    return h("p", {}, `Of the ${name} `, link(href(name, value), name === "model" ? value : short(value)), ". ", link(href("jobs"), "Show all"));
  });
  const list = liveList(page, {
    path: "jobs",
    headings: ["", ...HEADINGS],
    cells: (job) => [tick(short(job.id)), ...cells(job)],
    empty: "No jobs yet.",
    filters: [
      field("Search", input("search", { type: "search", maxlength: 500 }), "Part of a name, tag or id"),
      field("Status", select("status", [["", "any"], "queued", "running", "succeeded", "failed", "cancelled"])),
    ],
    fixed,
    tools: [formLink("Attack a model", "new", {}, true), formLink("Fit a patch", "patch"), formLink("Harden", "harden"), compare],
  });
  return [h("h1", {}, "Jobs"), scope, await Promise.all([list, workers(page)])];
}

export async function comparePage(page) {
  const ids = page.id.split("_");
  const [list, charts] = [h("div"), { passes: chart({ lines: [] }), seconds: chart({ lines: [] }) }];
  await keepFresh(page, 2, async () => {
    const jobs = await Promise.all(ids.map((id) => request(`jobs/${encodeURIComponent(id)}`, { signal: page.signal })));
    update(list, table(HEADINGS, jobs.map((job) => [job.id, ...cells(job)]), { class: "list" }));
    for (const [against, drawing] of Object.entries(charts)) {
      const path = `curves${queryOf({ against, format: "json" })}${jobs.map(({ id }) => `&job=${id}`).join("")}`;
      drawing.show(await request(path, { ...SLOW, signal: page.signal }));
    }
    return jobs.every((job) => job.finished_at);
  });
  return [h("h1", {}, "Curves"), h("div", { class: "columns" }, Object.values(charts)), list];
}
