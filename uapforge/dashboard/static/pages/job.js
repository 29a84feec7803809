// One job: live while it runs, then its report, its files, and what to do next.
import { href } from "../address.js";
import { Refusal, request, session, SLOW } from "../api.js";
import { chart } from "../chart.js";
import { fill, h, update } from "../dom.js";
import { date, duration, percent, prose, short } from "../format.js";
import { flattened } from "../forms/form.js";
import { gateValues } from "../forms/gate.js";
import { FOR_HARDENING } from "../forms/job.js";
import { keepFresh } from "../live.js";
import { actions, bar, cancelButton, deleteButton, download, facts, formLink, idLink, link, note, report, status } from "../widgets.js";
import { photoTrial } from "./photo.js";

const PHASES = { preflight: "checking the set-up", before: "attacking the original", training: "training a copy", after: "attacking the copy" };
const OF_DELTA = [
  ["δ (.npy)", "/perturbation", "perturbation.npy"],
  ["δ (safetensors)", "/perturbation?format=safetensors", "perturbation.safetensors"],
  ["δ's origin", "/origin", "origin.json"],
];
const CURVE = ["Curve (CSV)", "/curve?format=csv", "curve.csv"];
const OF_RESULT = [["Report (HTML)", "/report", "report.html"], ["JSON", "", "job.json"], CURVE];
const PATCH = ["Patch (PNG)", "/perturbation?format=png", "perturbation.png"];

export const kindOf = ({ spec }) => (spec.harden ? "hardening" : spec.perturbation ? "scoring" : spec.patch ? "patch" : "attack");
export const tagsOf = ({ spec: { tags } }) => (Array.isArray(tags) ? tags : Object.entries(tags).map((pair) => pair.join("="))).join(", ");

/** What an unfinished job is doing. */
export function doing({ status: state, notice, queue_position: position, progress }) {
  if (state === "queued") return prose(notice ? `Waiting: ${notice}.` : `Waiting, number ${position} in the queue.`);
  const { phase = "starting", seconds = 0, eta_seconds: left, step, fooling_rate: rate } = progress ?? {};
  const fitting = phase === "fitting" && rate != null && `step ${step}, ${percent(rate)} of the latest batches fooled`;
  return `Running for ${duration(seconds)}: ${fitting || (PHASES[phase] ?? phase)}${left == null ? "" : `, about ${duration(left)} left`}.`;
}

function heading(job) {
  const { model, dataset } = job.spec;
  const within = ["sweep", "gate"].map((kind) => job[`${kind}_id`] && [`${kind} `, idLink(kind, job[`${kind}_id`])]);
  const isKnown = job.inputs[0].sha256 || job.result; // a hub model has a history once it has a result
  const about = facts(kindOf(job), isKnown ? link(href("model", model), model) : model, dataset && `on ${dataset}`, job.threat, date(job.created_at), tagsOf(job), ...within);
  return [h("h1", {}, `Job ${short(job.id)} `, status(job.status)), about];
}

/** What the server may not have. */
const ifAny = (path, options) => request(path, options).catch((error) => (error instanceof Refusal ? null : Promise.reject(error)));

/** The curve and δ so far. `refresh` says whether there is a δ. */
function soFar(signal) {
  const [drawing, delta] = [chart({ lines: [] }), h("img", { class: "pixels", alt: "δ so far", hidden: true })];
  const element = h("div", { class: "summary", hidden: true }, drawing, delta);
  async function refresh({ id, spec }) {
    const picture = !spec.harden && (await ifAny(`jobs/${id}/perturbation?format=png&partial=true`, { read: "blob", signal }));
    const data = await request(`curves?job=${id}&format=json`, { ...SLOW, signal });
    element.hidden = !data.lines[0].points.length;
    drawing.show(data);
    if (picture) {
      URL.revokeObjectURL(delta.src);
      Object.assign(delta, { src: URL.createObjectURL(picture), hidden: false });
    }
    return Boolean(picture);
  }
  signal.addEventListener("abort", () => URL.revokeObjectURL(delta.src));
  return { element, refresh };
}

/** The policy of the original's last gate, or else this job's threat with limits still to be filled in. */
async function gateForCopy({ spec: { model }, result }, spec, signal) {
  const [last] = (await request(`gates?limit=1&model=${encodeURIComponent(model)}`, { signal })).items;
  const kept = Object.entries(spec).filter(([key]) => FOR_HARDENING.test(key) && !["harden", "model", "seed", "tags"].includes(key));
  const earlier = last ? (await request(`gates/${last.id}`, { signal })).request : { policy: { spec: Object.fromEntries(kept) } };
  return gateValues({ ...earlier, model: result.stored_as });
}

async function nextSteps(job, spec, signal) {
  const { result } = job;
  const again = formLink("Change it and submit again", spec.harden ? "harden" : spec.patch ? "patch" : "new", flattened(spec));
  if (!result || !session.may("submit")) return again;
  if (spec.harden) return [formLink("Gate the copy", "new-gate", await gateForCopy(job, spec, signal), result.hardened), again];
  const policy = await ifAny(`jobs/${job.id}/policy`, { signal });
  const images = { dataset: spec.dataset, eval_dataset: spec.eval_dataset ?? "" };
  const gate = policy && formLink("Gate this model", "new-gate", gateValues({ model: spec.model, policy: { ...policy, spec: { ...policy.spec, ...images } } }));
  const threat = Object.entries(flattened(spec)).filter(([path]) => FOR_HARDENING.test(path) && !/^(budget|max_scored|seed)/.test(path));
  return [gate, policy && result.task === "single_label" && !spec.patch && formLink("Harden this model", "harden", Object.fromEntries(threat)), again];
}

async function ending(job, live, signal) {
  const { id, spec, result } = job;
  const files = (list) => list.map(([text, tail, name]) => download(text, `jobs/${id}${tail}`, `${spec.model}-${short(id)}-${name}`));
  const shortest = await ifAny(`jobs/${id}/spec`, { signal });
  const next = actions(shortest && (await nextSteps(job, shortest, signal)), !job.sweep_id && deleteButton("job", id));
  if (job.error) return [note(job.error.message, "failed"), next];
  if (!result) {
    const kept = await live.refresh(job);
    const text = kept ? "It kept its δ and curve so far. They have not been scored." : `It left no ${spec.harden ? "model" : "δ"}.`;
    return [h("p", {}, text), next, kept && actions(files([...OF_DELTA, CURVE])), live.element];
  }
  const article = await report(`jobs/${id}`, signal);
  if (!spec.harden) return [next, actions(files([...OF_RESULT, ...OF_DELTA, ...(result.patch_area ? [PATCH] : [])])), article, photoTrial(job)];
  const name = result.stored_as;
  const model = session.may("submit") && download(result.hardened ? "Hardened model (zip)" : "Rejected copy (zip)", `models/${name}/download`, `${name}.zip`);
  return [next, actions(model, files(OF_RESULT)), article];
}

export async function jobPage(page) {
  const [top, state, body, live] = [h("div"), h("div"), h("div"), soFar(page.signal)];
  let [job, drawnAt] = [];
  await keepFresh(page, 1, async () => {
    job = await request(`jobs/${encodeURIComponent(page.id)}`, { signal: page.signal });
    if (job.finished_at) fill(body, await ending(job, live, page.signal));
    const consequence = job.spec.harden ? "It will leave no model." : "It keeps its δ so far.";
    update(top, heading(job));
    update(state, !job.finished_at && [h("p", { class: "one-line" }, doing(job)), bar(job.progress?.fraction ?? 0), actions(cancelButton("job", job.id, consequence))]);
    return Boolean(job.finished_at);
  });
  if (!job.finished_at) {
    fill(body, live.element);
    const draw = async () => {
      const step = job.progress?.step;
      if (!job.finished_at && step !== drawnAt) await live.refresh(job);
      drawnAt = step;
      return Boolean(job.finished_at);
    };
    keepFresh(page, 1.5, draw).catch(page.fail);
  }
  return [top, state, body];
}
