// The form that starts a sweep.
import { href, redraw } from "../address.js";
import { refusal, submit } from "../api.js";
import { h } from "../dom.js";
import { draftForm, field, grid, input, select } from "./form.js";
import { listOf, numeric, specFields } from "./spec.js";

const FORMS = [
  ["robustness", "The fooling rate against ξ, or a patch's size"],
  ["grid", "Every combination of some settings"],
  ["transfer", "Each model's δ on each other"],
];
const AXES = 4;

function gridOf(axes, fields) {
  const entries = Object.entries(axes).map(([number, { path, values }]) => {
    if (!path || !values) throw refusal(`axes.${number}.${path ? "values" : "path"}`, "give both a setting and its values");
    if (axes.findIndex((other) => other?.path === path) < number) throw refusal(`axes.${number}.path`, "this setting is varied already");
    return [path, listOf((text) => fields.parse(path, text))(values)];
  });
  return Object.fromEntries(entries);
}

export async function sweepForm(page) {
  const fields = await specFields(page);
  const kind = FORMS.find(([name]) => name === page.params.get("form"))?.[0] ?? "robustness";
  const varied = fields.paths.filter((path) => !/^(harden\.|seed$|tags$|priority$)/.test(path));
  const axis = (_, number) => [
    field(`Setting ${number + 1}`, select(`axes.${number}.path`, [["", "none"], ...varied])),
    field(`Values of setting ${number + 1}`, input(`axes.${number}.values`), "Between commas"),
  ];
  const own = {
    robustness: () => [
      field("Bounds ξ", input("xis"), "Between commas. From 1/255 to 16/255 if empty", listOf(String)),
      field("Or patch sizes", input("sizes"), "Pixels, or shares of the area, between commas", listOf(numeric)),
    ],
    grid: () => Array.from({ length: AXES }, axis),
    transfer: () => field("Models", input("models"), "Two or more names, between commas", listOf(String)),
  };
  const chooser = select("form", FORMS, kind);
  chooser.onchange = () => redraw({ form: chooser.value });
  const shown = [kind !== "transfer" && "model", "dataset", "eval_dataset", kind !== "robustness" && "xi", "budget.gradients"].filter(Boolean);
  const common = fields.some(shown, "spec.");
  const seeds = field("Seeds", input("seeds"), "Runs of each cell. 3 if empty", numeric);
  const others = fields.others(shown, (path) => !/^(harden\.|seed$|model$|xi$)/.test(path), "spec.");

  const send = async ({ axes = [], seeds: count = 3, spec = {}, ...values }) => {
    if (!(Number.isInteger(count) && count >= 1 && count <= 100)) throw refusal("seeds", "give a whole number from 1 to 100");
    const request = { ...values, spec, grid: gridOf(axes, fields), seeds: [...Array(count).keys()] };
    location.hash = href("sweep", (await submit("sweeps", request)).id);
  };
  const children = [field("What to compare", chooser), grid(common, seeds), grid(own[kind]()), others];
  const purpose = "Runs many jobs at one budget, 4,096 gradient images unless you give another, and compares them.";
  return [h("h1", {}, "Start a sweep"), h("p", {}, purpose), fields.preface, draftForm(children, "Start the sweep", send)];
}
