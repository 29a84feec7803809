// A field for each path of the job spec. Types, choices and most hints come from the API's own schema.
import { href } from "../address.js";
import { h } from "../dom.js";
import { link } from "../widgets.js";
import { field, grid, input, more, select } from "./form.js";

/** A label, and a hint in place of the schema's. Any other field is labelled with its path. */
const WORDING = {
  model: ["Model", "An uploaded one, or one such as timm/resnet18.tv_in1k"],
  dataset: ["Images", "Like those that the model meets in use"],
  eval_dataset: ["Score on", "Without it, 30% of the images are held out"],
  norm: ["Norm", "Changing it clears ξ"],
  xi: ["Bound ξ", "How far a pixel may move. 10/255 if empty; L2 has no default"],
  target: ["Target class", "Optional: a name, or an index"],
  "budget.gradients": ["Gradient images", "Optional: the budget. More takes longer"],
  "processing.jpeg_quality": ["JPEG quality", "Optional, if images are compressed first: 75, or 60 to 90"],
  "patch.size": ["Patch size", "A side in pixels, or a share of the area such as 0.05"],
  "patch.shape": ["Patch shape", ""],
  "patch.place": ["Patch place", "anywhere, centre, top_left and so on"],
  "patch.rotation": ["Patch rotation", "Up to so many degrees"],
  "harden.max_accuracy_loss": ["Accuracy that may be lost", "2% if empty"],
  "harden.clean_weight": ["Weight of clean images", "1.5 if empty. More keeps more accuracy, and resists less"],
  tags: ["Tags", "Between commas"],
};
const IDLE = ["tuning.augment"];
export const THREAT = /^(norm|xi|min_psnr|patch|processing|target|target_present)\b/;

export const listOf = (parse) => (text) => text.split(/\s*[,;]\s*/).filter(Boolean).map(parse);

/** What is no number goes as it is, for the server to read or refuse. */
export function numeric(text) {
  const plain = text.replace(/^[1-9]\d{0,2}(,\d{3})+$/, (digits) => digits.replaceAll(",", ""));
  const value = Number(plain.replace(/%$/, "e-2"));
  return Number.isFinite(value) ? value : text;
}

function parserFor(types, path) {
  const isNumeric = types.has("number") || types.has("integer");
  const isList = types.has("array");
  if (types.has("boolean")) return (text) => ({ true: true, false: false })[text] ?? text;
  if (!isNumeric && !(isList && path === "patch.place")) return isList ? listOf(String) : String;
  return (text) => {
    if (text === "none") return null;
    if (types.has("object") && text.includes("=")) return Object.fromEntries(listOf((pair) => pair.split(/\s*=\s*/))(text).map(([key, value = ""]) => [key, numeric(value)]));
    const parts = listOf(numeric)(text.replace(/^\[|\]$/g, "").replace(" to ", ","));
    return isList && parts.length > 1 ? parts : numeric(text);
  };
}

function leavesOf(schemas, block, prefix = "") {
  const members = (schema) => (schema.$ref ? members(schemas[schema.$ref.split("/").at(-1)]) : (schema.anyOf?.flatMap(members) ?? [schema]));
  return Object.entries(block.properties).flatMap(([name, schema]) => {
    const all = members(schema).filter(({ type }) => type !== "null");
    const inner = all.find(({ properties }) => properties);
    if (inner) return leavesOf(schemas, inner, `${name}.`);
    const [path, types] = [prefix + name, new Set(all.map(({ type }) => type))];
    const choices = types.has("boolean") ? [["true", "yes"], ["false", "no"]] : all.length === 1 && all[0].enum;
    return IDLE.includes(path) ? [] : [[path, { choices, hint: schema.description, usual: schema.default, parse: parserFor(types, path) }]];
  });
}

let schema;

/** Makes fields, each named with a `prefix` and its path. */
export async function specFields(page) {
  const [models, datasets] = (await Promise.all([page.get("models"), page.get("datasets")])).map(({ items }) => items.map(({ name }) => name));
  schema ??= (await page.get("../openapi.json")).components.schemas;
  const leaves = new Map(leavesOf(schema, schema.JobSpec));

  function control(name, path) {
    const { choices, usual } = leaves.get(path);
    if (path === "dataset") return select(name, [["", "Choose…"], ...datasets], datasets.length === 1 ? datasets[0] : "");
    if (path === "eval_dataset") return select(name, [["", "a held-out part"], ...datasets]);
    if (path === "norm") return select(name, [["", "L∞"], ["l2", "L2"]].concat(page.params.get(name) === "linf" ? [["linf", "L∞"]] : []));
    if (choices) return select(name, [["", typeof usual === "string" && path !== "prior.type" ? `default: ${usual}` : "default"], ...choices]);
    return input(name, { list: ["model", "fit_on"].includes(path) && "models" });
  }

  function one(path, prefix = "") {
    const [label = path, hint = leaves.get(path).hint] = WORDING[path] ?? [];
    return field(label, control(prefix + path, path), hint, leaves.get(path).parse);
  }

  const some = (paths, prefix) => paths.map((path) => one(path, prefix));
  return {
    some,
    paths: [...leaves.keys()],
    parse: (path, text) => leaves.get(path).parse(text),
    /** Those that `isWanted`, but for the `shown` ones, folded away. */
    others: (shown, isWanted, prefix, ...extra) => more("More settings", grid(extra, some([...leaves.keys()].filter((path) => isWanted(path) && !shown.includes(path)), prefix))),
    preface: [
      h("datalist", { id: "models" }, models.map((value) => h("option", { value }))),
      !datasets.length && h("p", { class: "note" }, "There are no images yet. ", link(href("library"), "Upload some"), " first."),
    ],
  };
}
