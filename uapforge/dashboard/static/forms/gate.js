// The form that starts a gate: a model, and a policy with one threat or several.
import { address, href, redraw } from "../address.js";
import { submit } from "../api.js";
import { h } from "../dom.js";
import { actions } from "../widgets.js";
import { draftForm, field, flattened, grid, input } from "./form.js";
import { numeric, specFields, THREAT } from "./spec.js";

const LIMITS = {
  max_fooling_rate: ["Most fooled", "Such as 30%. With a target, the share sent to it"],
  min_clean_accuracy: ["Least clean accuracy", "Optional, such as 85%. Needs labels"],
  min_perturbed_accuracy: ["Least accuracy under δ", "Optional. Needs labels"],
  max_regression: ["Most regression", "With a baseline: how much more may be fooled, such as 2%"],
};
const NOT_FOR_GATES = /^(model|harden|perturbation|smoke|data_free|stop_at|start_from|resize_perturbation|held_out_only|budget\.seconds)\b/;
const MOST_THREATS = 8;

const limit = (name, prefix) => field(LIMITS[name][0], input(prefix + name), LIMITS[name][1]);
const picked = (values, isWanted) => Object.fromEntries(Object.entries(values).filter(([key]) => isWanted(key)));

/** The values that fill this form in. It shows every threat as one of a list, with its own limit on the rate. */
export function gateValues({ model, baseline, policy: { spec = {}, threats = [], max_fooling_rate: most, ...rest } }) {
  const isBound = (key) => /^(norm|xi|min_psnr)$/.test(key);
  const listed = (threats.length ? threats : [{}]).map((threat) => {
    const inherits = (key) => THREAT.test(key) && !(threat.patch ? isBound(key) : key === "patch" && Object.keys(threat).some(isBound));
    return { ...picked(spec, inherits), ...(most != null && { max_fooling_rate: most }), ...threat };
  });
  const policy = { ...rest, seeds: rest.seeds === 3 ? "" : (rest.seeds ?? ""), spec: picked(spec, (key) => !THREAT.test(key)), threats: listed };
  const values = flattened({ model, baseline: baseline ?? "", policy });
  for (const [path, value] of Object.entries(values)) if (path.split(".").at(-1) in LIMITS) values[path] = `${Number((100 * value).toPrecision(10))}%`;
  return { ...values, threats: listed.length };
}

/** The address's changes that take this threat out, and move the later ones up. */
function without(removed, count) {
  const own = [...address().params].filter(([name]) => name.startsWith("policy.threats."));
  const kept = own.flatMap(([name, value]) => {
    const [, , number, ...path] = name.split(".");
    return Number(number) === removed ? [] : [[`policy.threats.${number - (number > removed)}.${path.join(".")}`, value]];
  });
  return Object.fromEntries([...own.map(([name]) => [name, ""]), ...kept, ["threats", count - 1]]);
}

export async function gateForm(page) {
  const fields = await specFields(page);
  const count = Math.min(MOST_THREATS, Math.max(1, Number.parseInt(page.params.get("threats")) || 1));
  const change = (text, changes) => h("button", { type: "button", onclick: () => redraw(changes()) }, text);
  const threat = (_, number) => {
    const [prefix, shown] = [`policy.threats.${number}.`, ["xi", "processing.jpeg_quality", "patch.size"]];
    const others = fields.others(shown, (path) => THREAT.test(path), prefix, Object.keys(LIMITS).slice(1).map((name) => limit(name, prefix)));
    const remove = count > 1 && actions(change("Remove this threat", () => without(number, count)));
    return h("fieldset", {}, h("legend", {}, `Threat ${number + 1}`), grid(limit("max_fooling_rate", prefix), fields.some(shown, prefix)), others, remove);
  };
  const images = ["dataset", "eval_dataset"];
  const baseline = field("Baseline", input("baseline", { list: "models" }), "Optional: the last release, to compare with");
  const seeds = field("Seeds", input("policy.seeds"), "Attacks under each threat. 3 if empty", numeric);
  const children = [
    grid(fields.some(["model"]), fields.some(images, "policy.spec."), limit("min_clean_accuracy", "policy."), baseline, limit("max_regression", "policy.")),
    fields.others(images, (path) => !THREAT.test(path) && !NOT_FOR_GATES.test(path), "policy.spec.", seeds, limit("min_perturbed_accuracy", "policy.")),
    Array.from({ length: count }, threat),
    count < MOST_THREATS && actions(change("Add a threat", () => ({ threats: count + 1 }))),
  ];
  const send = async ({ policy = {}, ...values }) => {
    const threats = Array.from({ length: count }, (_, number) => policy.threats?.[number] ?? {});
    location.hash = href("gate", (await submit("gates", { ...values, policy: { ...policy, threats } })).id);
  };
  const purpose = "Attacks the model under each threat, and keeps a record of whether it stays within your limits. A failure takes seconds; a pass takes several full attacks.";
  return [h("h1", {}, "Gate a model"), h("p", {}, purpose), fields.preface, draftForm(children, "Start the gate", send)];
}
