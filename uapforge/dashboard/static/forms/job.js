// The forms that start a job: an attack, a patch, or hardening.
import { href } from "../address.js";
import { submit } from "../api.js";
import { h } from "../dom.js";
import { draftForm, grid } from "./form.js";
import { specFields } from "./spec.js";

const IMAGES = ["model", "dataset", "eval_dataset"];
export const FOR_HARDENING = /^(harden|model|dataset|eval_dataset|norm|xi|min_psnr|processing|budget\.(gradients|seconds)|holdout|max_scored|task|single_class|ignore_labels|seed|split_seed|priority|tags)\b/;

async function jobForm(page, { title, purpose, shown, isWanted, implied = {} }) {
  const fields = await specFields(page);
  const send = async (values) => (location.hash = href("job", (await submit("jobs", { ...implied, ...values })).id));
  const paths = [...IMAGES, ...shown, "tags"];
  return [h("h1", {}, title), h("p", {}, purpose), fields.preface, draftForm([grid(fields.some(paths)), fields.others(paths, isWanted)], "Submit", send)];
}

export const attackForm = (page) =>
  jobForm(page, {
    title: "Attack a model",
    purpose: "Fits one δ for all images, and scores it on images that it was not fitted on.",
    shown: ["xi", "norm", "processing.jpeg_quality", "target", "budget.gradients"],
    isWanted: (path) => !/^(patch|harden)\./.test(path),
  });

export const patchForm = (page) =>
  jobForm(page, {
    title: "Fit a patch",
    purpose: "Fits one sticker that is pasted on every image. This is a simulation, not a test in print.",
    shown: ["patch.size", "patch.shape", "patch.place", "patch.rotation", "target", "budget.gradients"],
    isWanted: (path) => !/^(harden\.|xi|norm|min_psnr|tuning\.tile)/.test(path),
    implied: { patch: {} },
  });

export const hardeningForm = (page) =>
  jobForm(page, {
    title: "Harden a model",
    purpose: "Trains a copy to resist universal perturbations, attacks it afresh, and stores it beside the original.",
    shown: ["xi", "norm", "processing.jpeg_quality", "harden.max_accuracy_loss", "harden.clean_weight", "budget.gradients"],
    isWanted: (path) => FOR_HARDENING.test(path),
    implied: { harden: {} },
  });
