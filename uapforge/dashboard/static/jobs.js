// The list of jobs with the workers, and several jobs' curves together.
import { get, keepFresh, showImage } from "./api.js";
import { field, fill, h, link, options, percent, status, table } from "./dom.js";

const HEADINGS = ["Job", "Status", "Model", "Images", "Prior", "Tags", "Fooled"];

function columns(job) {
  const { model, dataset, prior, tags } = job.spec;
  const words = Array.isArray(tags) ? tags : Object.entries(tags).map((pair) => pair.join("="));
  const running = job.status === "running" && h("progress", { value: job.progress?.fraction ?? 0, "aria-label": "Progress" });
  return [link(`/job/${job.id}`, job.id.slice(0, 8)), status(job.status), model, dataset, prior.type, words.join(", "), running || rate(job)];
}

function rate({ spec, result, processing }) {
  if (!result) return "";
  const { fooling_rate: fooled, diagnostics } = result.before ?? result;
  const partial = diagnostics.some((each) => (each.code ?? each) === "partial_perturbation");
  const after = result.hardened ? result.after.fooling_rate : result.hardened_rate;
  const copy = spec.harden && (after == null ? ", not hardened" : `, ${percent(after)} once hardened`);
  return [h("span", { class: "id" }, percent(fooled)), h("span", { class: "muted" }, copy, ` ${processing}`, partial && " by a partial δ")];
}

export async function jobsPage(view, signal) {
  const [list, workers, pager] = [h("div"), h("div"), h("span", { class: "actions" })];
  const chosen = new Set();
  const compare = h("button", { disabled: true, onclick: () => (location.hash = `/compare/${[...chosen].join("_")}`) }, "Compare curves");
  const cursors = [];
  const filters = h(
    "form",
    { class: "fields", oninput: () => cursors.splice(0) && refresh(), onsubmit: (event) => event.preventDefault() },
    field("Status", h("select", { name: "status" }, h("option", { value: "" }, "any"), options(["queued", "running", "succeeded", "failed", "cancelled"]))),
    field("Model", h("input", { name: "model" })),
    field("Tag", h("input", { name: "tag" })),
  );
  const choose = (id) => (event) => {
    event.target.checked ? chosen.add(id) : chosen.delete(id);
    compare.disabled = chosen.size < 2;
  };
  const tick = ({ id }) => h("input", { type: "checkbox", checked: chosen.has(id), onchange: choose(id), "data-key": id, "aria-label": `Compare ${id.slice(0, 8)}` });
  const turn = (text, change) => h("button", { "data-key": text, onclick: () => change() && refresh() }, text);
  const wanted = () => `${new URLSearchParams([...new FormData(filters), ["cursor", cursors.at(-1)]].filter(([, value]) => value))}`;

  async function refresh() {
    const query = wanted();
    const [page, alive] = await Promise.all([get(`jobs?${query}`), get("workers")]);
    if (query !== wanted()) return; // a later refresh is on its way
    const empty = query ? "No job matches these filters." : ["No jobs yet. ", link("/library", "Add images"), ", then ", link("/new", "submit a job"), "."];
    fill(list, table(["", ...HEADINGS], page.items.map((job) => [tick(job), ...columns(job)]), empty));
    fill(pager, cursors.length > 0 && turn("Newer", () => cursors.pop()), page.next && turn("Older", () => cursors.push(page.next)));
    const doing = (worker) => (worker.job_id ? link(`/job/${worker.job_id}`, worker.job_id.slice(0, 8)) : worker.busy ? "another project's job" : "idle");
    const none = "No worker is running, so queued jobs wait. Start one with `uapforge worker`.";
    fill(workers, table(["Worker", "Device", "Running"], alive.items.map((worker) => [worker.id, worker.device, doing(worker)]), none));
  }

  fill(view, h("h1", {}, "Jobs"), filters, list, h("div", { class: "actions" }, compare, pager), h("h2", {}, "Workers"), workers);
  await keepFresh(signal, 2, refresh);
}

export async function comparePage(view, signal, joined) {
  const ids = joined.split("_");
  const list = h("div");
  const charts = ["passes", "seconds"].map((axis) => [axis, h("img", { class: "chart", alt: `Fooling rate against ${axis}`, hidden: true })]);
  fill(view, h("h1", {}, "Curves"), h("div", { class: "columns" }, charts.map(([, image]) => image)), list);
  await keepFresh(signal, 2, async () => {
    const jobs = await Promise.all(ids.map((id) => get(`jobs/${id}`)));
    fill(list, table(HEADINGS, jobs.map(columns)));
    for (const [axis, image] of charts) await showImage(image, `curves?against=${axis}&job=${ids.join("&job=")}`);
    return jobs.every((job) => job.finished_at);
  });
}
