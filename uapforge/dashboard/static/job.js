// One job: live while it runs, then its report, downloads, and a photo to try δ on.
import { follow, get, keepFresh, pause, post, report, save, session, showImage, upload } from "./api.js";
import { button, field, fill, h, link, percent, status } from "./dom.js";

const DOWNLOADS = [
  ["δ (.npy)", "/perturbation", "perturbation.npy"],
  ["δ (safetensors)", "/perturbation?format=safetensors", "perturbation.safetensors"],
  ["δ's origin (JSON)", "/origin", "origin.json"],
  ["Curve (CSV)", "/curve?format=csv", "curve.csv"],
  ["Job (JSON)", "", "job.json"],
  ["Report (HTML)", "/report", "report.html"],
];

const STAGES = { before: "attacking the original", training: "training a copy", after: "attacking the copy" };

export async function jobPage(view, signal, id) {
  let job = await get(`jobs/${id}`);
  const heading = () => h("h1", {}, `Job ${id.slice(0, 8)} `, status(job.status));
  const chart = h("img", { class: "chart wide", alt: "Fooling rate so far", hidden: true });
  const delta = h("img", { class: "pixels", alt: "δ so far", hidden: true });
  const live = h("div", { class: "summary" }, h("div", {}, chart), delta);
  const draw = () => Promise.allSettled([showImage(chart, `curves?job=${id}`), job.spec.harden || showImage(delta, `jobs/${id}/perturbation?format=png&partial=true`)]);

  if (!job.finished_at) {
    const [top, bar] = [h("div"), h("progress", { value: 0, "aria-label": "Progress" })];
    const show = () => {
      bar.value = job.progress?.fraction ?? 0;
      fill(top, heading(), h("p", { class: job.notice && "note" }, describe(job)));
    };
    fill(view, top, bar, h("div", { class: "actions" }, button("Cancel", () => post(`jobs/${id}/cancel`))), live);
    await keepFresh(signal, 1, async () => {
      job = await get(`jobs/${id}`);
      show();
      return job.status !== "queued";
    });
    await follow(id, signal, async (events) => {
      for (const event of events) job = { ...job, status: event.status, progress: event.progress ?? job.progress };
      show();
      if (!["queued", "running"].includes(job.status)) return true;
      if (events.some((event) => event.points.length)) await draw().then(() => pause(0.7));
    });
    job = await get(`jobs/${id}`);
  }

  const downloads = (files, ...more) => h("div", { class: "actions" }, more, files.map(([text, path, name]) => button(text, () => save(`jobs/${id}${path}`, name))));
  const again = h("p", {}, link(`/${job.spec.harden ? "harden" : "new"}/${id}`, "Change the spec and submit it again"));
  if (job.result && job.spec.harden) {
    const name = job.result.stored_as;
    const model = button(job.result.hardened ? "Hardened model (zip)" : "Rejected copy (zip)", () => save(`models/${name}/download`, `${name}.zip`));
    return fill(view, heading(), downloads(DOWNLOADS.slice(3), model), await report(`jobs/${id}`), again);
  }
  if (job.result) {
    const { task, patch_area: isPatch, retrieval } = job.result;
    const png = isPatch && button("Patch (PNG)", () => save(`jobs/${id}/perturbation?format=png`, "perturbation.png"));
    const needsGallery = retrieval && retrieval.threshold == null;
    const harden = task === "single_label" && !isPatch && h("p", {}, link(`/harden/${id}`, "Harden this model"));
    return fill(view, heading(), downloads(DOWNLOADS, png), await report(`jobs/${id}`), !needsGallery && photoTrial(job, signal), again, harden);
  }
  if (job.error) return fill(view, heading(), h("p", { class: "note failed" }, job.error.message), again);
  if (job.spec.harden) return fill(view, heading(), h("p", {}, "It left no model."), again);
  const kept = job.progress?.step > 0;
  fill(view, heading(), h("p", {}, kept ? "It kept its δ and curve so far. They have not been scored." : "It had not taken a step."), kept && [downloads(DOWNLOADS.slice(0, 5)), live], again);
  if (kept) await draw();
}

function describe({ status: state, notice, queue_position: position, progress, spec }) {
  if (state === "queued") return notice ?? `Waiting${position ? `, number ${position} in the queue` : " for a worker"}.`;
  const left = progress?.eta_seconds == null ? "" : `, about ${Math.ceil(progress.eta_seconds)} s left`;
  if (progress?.phase in STAGES) return `${spec.model}: ${STAGES[progress.phase]}${left}.`;
  if (progress?.phase !== "fitting" || progress.fooling_rate == null) return `${spec.model}: ${progress?.phase ?? "starting"}…`;
  return `${spec.model}: step ${progress.step}, ${percent(progress.fooling_rate)} of the latest fitting batches fooled${left}.`;
}

/** The API never runs a model, so the photo becomes a one-image dataset and an evaluation job. */
function photoTrial(job, signal) {
  const answer = h("div", { role: "status" });
  const half = (png, label, text) =>
    h("figure", {}, h("img", { class: "pixels", src: `data:image/png;base64,${png}`, alt: label }), h("figcaption", {}, `${label}: `, h("strong", {}, text)));

  async function attempt(file) {
    try {
      fill(answer, "Uploading…");
      const { name } = await upload("dataset", `photo-${session.caller.name}`.slice(0, 100), file);
      const { model, patch, threshold } = job.result.provenance.spec;
      let trial = await post("jobs", { model, dataset: name, perturbation: job.id, task: job.result.task, patch, threshold, priority: 10, tags: ["photo"] });
      await keepFresh(signal, 0.4, async () => {
        fill(answer, describe((trial = await get(`jobs/${trial.id}`))));
        return trial.finished_at;
      });
      if (!trial.result) throw new Error(trial.error?.message ?? "The trial was cancelled.");
      const [example] = (await get(`jobs/${trial.id}/evidence`)).examples;
      fill(answer, h("div", { class: "pair" }, half(example.clean_png, "Your photo", example.clean_answer), half(example.perturbed_png, "With δ", example.perturbed_answer)));
    } catch (error) {
      fill(answer, h("p", { class: "error" }, error.message));
    }
  }

  const input = h("input", { type: "file", accept: "image/*", onchange: () => input.files[0] && attempt(input.files[0]) });
  const ondrop = (event) => {
    event.preventDefault();
    attempt(event.dataTransfer.files[0]);
  };
  const hint = "Drop it here or choose it. It runs as a short job on the next free worker.";
  return [h("h2", {}, "Try δ on a photo"), h("div", { class: "drop", ondrop, ondragover: (event) => event.preventDefault() }, field("Photo", input, hint), answer)];
}
