// Tries a job's δ on a photo of the user's.
import { request, session, SLOW } from "../api.js";
import { fill, h } from "../dom.js";
import { prose } from "../format.js";
import { field } from "../forms/form.js";

const half = (png, label, answer) =>
  h("figure", {}, h("img", { class: "pixels", src: `data:image/png;base64,${png}`, alt: label }), h("figcaption", {}, `${label}: `, h("strong", {}, answer)));

export function photoTrial({ id, result: { retrieval } }) {
  const needsGallery = retrieval && retrieval.threshold == null;
  if (needsGallery || !session.may("submit")) return null;
  const answer = h("div", { role: "status" });
  let latest;

  async function attempt(file) {
    if (!file) return;
    latest = file;
    fill(answer, "Asking the model…");
    const shown = await request(`jobs/${id}/try`, { ...SLOW, method: "POST", body: file }).then(
      (found) => h("div", { class: "pair" }, half(found.clean_png, "Your photo", found.clean_answer), half(found.perturbed_png, "With δ", found.perturbed_answer)),
      (error) => h("p", { class: "error" }, prose(error.message)),
    );
    if (latest === file) fill(answer, shown);
  }

  const input = h("input", { type: "file", accept: "image/*", onchange: () => attempt(input.files[0]) });
  const ondrop = (event) => {
    event.preventDefault();
    attempt(event.dataTransfer.files[0]);
  };
  const hint = "Drop it here or choose it. It goes to this job's own model and processing, and is not kept.";
  return [h("h2", {}, "Try δ on a photo"), h("div", { class: "drop", ondrop, ondragover: (event) => event.preventDefault() }, field("Photo", input, hint), answer)];
}
