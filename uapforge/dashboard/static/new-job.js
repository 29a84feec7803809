// The forms that submit a job: an attack, or hardening. The server alone validates them.
import { get, post } from "./api.js";
import { field, fill, form, h, link, options } from "./dom.js";

const NUMBERS = ["budget.gradients", "budget.seconds", "min_psnr", "seed", "target", "patch.size", "harden.max_accuracy_loss"];
const THREAT = ["model", "dataset", "eval_dataset", "norm", "xi", "min_psnr", "processing", "holdout", "task", "single_class", "ignore_labels", "split_seed"];

function specOf({ more, ...values }) {
  let spec;
  try {
    spec = JSON.parse(more || "{}");
  } catch (error) {
    throw { fields: [{ path: "more", message: `This is not JSON: ${error.message}` }] };
  }
  for (const [path, typed] of Object.entries(values)) {
    const text = typed.trim();
    if (!text) continue;
    const number = NUMBERS.includes(path) && Number.isFinite(Number(text));
    const value = path === "tags" ? text.split(/\s*,\s*/).filter(Boolean) : number ? Number(text) : text;
    const [head, tail] = path.split(".");
    spec[head] = tail ? { ...spec[head], [tail]: value } : value;
  }
  return spec;
}

/** Puts an earlier job's spec into the form: what has no field goes under "More fields". */
function copyInto(element, earlier, schemas) {
  const rest = structuredClone(earlier);
  for (const control of element.querySelectorAll(".fields [name]")) {
    const [head, tail] = control.name.split(".");
    const [owner, key] = tail ? [rest[head] ?? {}, tail] : [rest, head];
    if (key === "tags" && !Array.isArray(owner.tags)) continue;
    control.value = owner[key] ?? "";
    delete owner[key];
  }
  const isDefault = (value, usual = null) =>
    value && typeof value === "object" ? Object.keys(value).every((key) => isDefault(value[key], usual?.[key])) : value === usual;
  const changed = Object.entries(rest).filter(([key, value]) => !isDefault(value, schemas.JobSpec.properties[key].default));
  element.elements.more.value = changed.length ? JSON.stringify(Object.fromEntries(changed)) : "";
}

export const newJobPage = (view, signal, earlierId) => formPage(view, earlierId, false);
export const hardenPage = (view, signal, earlierId) => formPage(view, earlierId, true);

async function formPage(view, earlierId, hardens) {
  const [models, datasets, api] = await Promise.all([get("models"), get("datasets"), get("../openapi.json")]);
  const { schemas } = api.components;
  const names = (page) => page.items.map(({ name }) => name);
  const input = (name, attributes) => h("input", { name, ...attributes });
  const select = (name, values, none) => h("select", { name }, none && h("option", { value: "" }, none), options(values));
  const attack = [
    field("Prior", select("prior.type", schemas.Prior.properties.type.enum, "the recipe's")),
    field("Recipe", select("recipe", schemas.JobSpec.properties.recipe.enum)),
    field("Gradient images", input("budget.gradients", { inputmode: "numeric" }), "Enough to near the plateau if empty"),
    field("Seconds", input("budget.seconds", { inputmode: "decimal" }), "An optional limit on fitting"),
    field("Target class", input("target"), "Optional: the index or name of a class or tag"),
    field("Patch size", input("patch.size", { inputmode: "decimal" }), "Optional, in place of ξ: pixels, or a share of the area"),
    field("Task", select("task", ["single_label", "multi_label", "embedding"], "the model's")),
    field("Least PSNR", input("min_psnr", { inputmode: "decimal" }), "Optional, in dB"),
  ];
  const training = [
    field("Accuracy that may be lost", input("harden.max_accuracy_loss", { inputmode: "decimal" }), "0.02, or 2 points, if empty"),
    field("Gradient images", input("budget.gradients", { inputmode: "numeric" }), "Optional: more training resists more"),
    field("Seconds", input("budget.seconds", { inputmode: "decimal" }), "An optional limit on training"),
  ];
  const fields = [
    field("Model", input("model", { list: "models" }), "An uploaded one, or timm/resnet18.tv_in1k"),
    field("Images", select("dataset", names(datasets), !datasets.items.length && "none yet")),
    field("Score on", select("eval_dataset", names(datasets), "a held-out 30%")),
    field("Norm", select("norm", schemas.JobSpec.properties.norm.enum)),
    field("Bound ξ", input("xi"), "On the [0, 1] scale. 10/255 under linf if empty"),
    hardens ? training : attack,
    field("Tags", input("tags"), "Between commas"),
  ];
  const more = field("More fields", h("textarea", { name: "more", rows: 2 }), 'Any others of the job spec as JSON, such as {"seed": 1}');
  const submit = async (values) => (location.hash = `/job/${(await post("jobs", { ...(hardens && { harden: {} }), ...specOf(values) })).id}`);
  const element = form([h("div", { class: "fields" }, fields), more, h("datalist", { id: "models" }, options(names(models)))], "Submit", submit);
  const needsImages = !datasets.items.length && h("p", { class: "note" }, "There are no images yet. ", link("/library", "Upload some"), " first.");
  if (earlierId) {
    const { spec } = await get(`jobs/${earlierId}`);
    copyInto(element, hardens && !spec.harden ? Object.fromEntries(THREAT.map((key) => [key, spec[key]])) : spec, schemas);
  }
  const purpose = hardens && h("p", {}, "Trains a copy to resist universal perturbations, attacks it afresh, and stores it beside the original.");
  fill(view, h("h1", {}, hardens ? "Harden a model" : "New job"), purpose, needsImages, element);
}
