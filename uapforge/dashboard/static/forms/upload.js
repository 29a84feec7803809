// The form that uploads a model, images or a δ.
import { queryOf } from "../address.js";
import { refusal, request, upload } from "../api.js";
import { fill, h } from "../dom.js";
import { tarOf } from "../tar.js";
import { field, form, grid, input, more, select } from "./form.js";

const FILES = {
  model: "A checkpoint, an ONNX file with any external data, or a zipped model folder",
  dataset: "A zip or tar of images, an .npz or a Parquet file",
  perturbation: "An .npy, safetensors or PNG file",
};
const CHOICES = { split: "Split", images_from: "Images from", labels_from: "Labels from" };
const NAME = "Letters, digits, dots, dashes and underscores";

// PyTorch's own examples name a checkpoint `.pth.tar`, though it is no tar.
const ARCHIVE = /\.(zip|tgz|gz|bz2|xz)$|(?<!\.pth?)\.tar$/i;
const needsConversion = (files) => files.length > 0 && !ARCHIVE.test(files[0].name);

/** What a checkpoint or an ONNX file does not record. */
function conversionFields(isCheckpoint) {
  const text = (label, name, hint) => field(label, input(`conversion.${name}`), hint);
  const choice = (label, name, choices, hint) => field(label, select(`conversion.${name}`, choices), hint);
  const usual = [
    isCheckpoint && text("Architecture", "arch", "Such as resnet18, torchvision/vgg16 or cifar_resnet20"),
    text("Mean", "mean", "As in training, such as 0.485, 0.456, 0.406"),
    text("Std", "std", "As in training, such as 0.229, 0.224, 0.225"),
    text("Input size", "input_size", "Such as 224, unless it is the architecture's usual one"),
    choice("Task", "task", [["", "as the labels confirm"], "single_label", "multi_label", "embedding"], "What the outputs are"),
    field("Classes", h("textarea", { name: "conversion.classes", rows: 3 }), "If your labels are names: one a line, in the order of the outputs"),
  ];
  const rare = [
    text("Crop", "crop_pct", "Resize to the input size over this, and crop the centre. If empty, stretch"),
    choice("Interpolation", "interpolation", [["", "default"], "bilinear", "bicubic", "nearest", "lanczos"]),
    choice("Pixel range", "pixel_range", [["", "0 to 1"], ["255", "0 to 255"]], "Before mean and std"),
    choice("Channel order", "channel_order", [["", "RGB"], ["bgr", "BGR"]]),
    text("Output", "output", "The name of the class scores, among several"),
    isCheckpoint && text("Weights", "weights", "Which set, such as state_dict_ema"),
    isCheckpoint && choice("Transform input", "transform_input", [["", "does not apply"], ["true", "yes"], ["false", "no"]], "For torchvision's Inception and GoogLeNet"),
  ];
  return [grid(usual), more("More about the model", grid(rare))];
}

/** `onDone` gets the new asset. */
export function uploadForm(kind, onDone) {
  const [described, questions] = [h("div"), grid()];
  const [bar, doing] = [h("progress", { hidden: true, "aria-label": "Upload" }), h("p", { class: "muted", role: "status" })];
  const onchange = ({ target }) => {
    (target === file ? folder : file).value = ""; // only one of them can be sent
    const [first] = target.files;
    name.value ||= (first?.webkitRelativePath.split("/")[0] || first?.name.split(".")[0] || "").replace(/[^\w.-]+/g, "-");
    const form = kind === "model" && needsConversion(file.files) ? ([...file.files].some((each) => /\.onnx$/i.test(each.name)) ? "onnx" : "checkpoint") : "";
    if (described.dataset.form !== form) fill(described, form && conversionFields(form === "checkpoint")).dataset.form = form;
    fill(questions);
  };
  const name = h("input", { name: "name", autocomplete: "off" });
  const file = h("input", { name: "file", type: "file", multiple: kind === "model", onchange });
  const folder = h("input", { name: "folder", type: "file", webkitdirectory: true, onchange });

  function bodyOf(conversion = {}) {
    if (folder.files.length) return tarOf(folder.files);
    if (described.dataset.form) return tarOf([...file.files, new File([JSON.stringify(conversion)], "conversion.json")]);
    if (file.files.length !== 1) throw refusal("file", "Choose one file, or a folder.");
    return file.files[0];
  }

  /** The server's question about a dataset becomes a field. */
  function ask(problem) {
    questions.querySelector(`[name="${problem.path}"]`)?.parentElement.remove();
    questions.append(field(CHOICES[problem.path], select(problem.path, [["", "Choose…"], ...problem.choices])));
    problem.message = problem.message.replace(/\. Set \w+ \(--.*/s, ".");
  }

  function onProgress(fraction) {
    Object.assign(bar, { hidden: false, value: fraction });
    fill(doing, fraction < 1 ? "Uploading…" : "Checking…");
  }

  async function send({ conversion, ...query }) {
    const body = bodyOf(conversion);
    if (!/^[A-Za-z0-9][\w.-]{0,99}$/.test(query.name ?? "")) throw refusal("name", `${NAME}, starting with a letter or digit.`); // before a long upload
    const taken = (await request(`${kind}s`)).items.some((asset) => asset.name === query.name);
    if (taken && !confirm(`There is a ${kind} named ${query.name}. New jobs will use this upload instead, and the other is kept as an earlier version. Go on?`)) return;
    try {
      const asset = await upload(`${kind}s${queryOf(query)}`, body, onProgress);
      element.reset();
      onchange({ target: file });
      await onDone(asset);
    } catch (error) {
      for (const problem of error.problems ?? []) if (problem.choices) ask(problem);
      throw error;
    } finally {
      bar.hidden = true;
      fill(doing);
    }
  }

  const fields = [field("File", file, FILES[kind]), kind !== "perturbation" && field("Or a folder", folder), field("Name", name, NAME)];
  const element = form([grid(fields), described, questions, bar, doing], `Upload ${kind}`, send);
  return element;
}
