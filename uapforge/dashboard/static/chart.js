// A line chart of rates. It is drawn at the size that it has, so its text keeps its size on any screen.
import { fill, h, svg, update } from "./dom.js";
import { number, percent } from "./format.js";

const HEIGHT = 280;
const MARGIN = { left: 46, right: 24, top: 26, bottom: 44 };
const COLOURS = 10;

/** Round values from 0 to `most`, about `count` of them. */
function ticks(most, count) {
  const rough = most / count;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough);
  return Array.from({ length: Math.floor(most / step) + 1 }, (_, index) => index * step);
}

const strokeOf = (line) => `colour-${(line.colour ?? 0) % COLOURS}${line.dashed ? " dashed" : ""}`;
const swatch = (line) => svg("svg", { width: 22, height: 10, class: strokeOf(line) }, svg("line", { x1: 0, x2: 22, y1: 5, y2: 5 }));
const nearest = (points, x) => points.reduce((best, point) => (Math.abs(point[0] - x) < Math.abs(best[0] - x) ? point : best));

/** `data` is as `GET /v1/curves?format=json` gives it. With `x_names`, x counts those from 0. `show` takes new data. */
export function chart(data) {
  const [plot, marks, tip, legend] = [svg("g"), svg("g"), h("div", { class: "tip", role: "status" }), h("ul", { class: "legend" })];
  const canvas = svg("svg", { height: HEIGHT, role: "img", tabindex: 0 }, plot, marks);
  const element = h("figure", { class: "chart" }, canvas, tip, legend);
  let lines, xs, toX, at = null;
  const toY = (rate) => MARGIN.top + (1 - rate) * (HEIGHT - MARGIN.top - MARGIN.bottom);

  function draw() {
    const [width, names] = [element.clientWidth, data.x_names];
    if (!width) return;
    lines = data.lines.filter((line) => line.points.length);
    xs = [...new Set(lines.flatMap((line) => line.points.map(([x]) => x)))].sort((a, b) => a - b);
    const [least, most] = names ? [-0.5, names.length - 0.5] : [0, xs.at(-1) || 1];
    toX = (x) => MARGIN.left + ((x - least) / (most - least)) * (width - MARGIN.left - MARGIN.right);
    const room = Math.max(2, Math.floor(width / 90));
    const marked = names ? [...names.keys()].filter((x) => x % Math.ceil(names.length / room) === 0) : ticks(most, room);
    const text = (x, y, anchor, content) => svg("text", { x, y, "text-anchor": anchor }, content);
    const gridLine = (rate) => [
      svg("line", { class: "grid", x1: MARGIN.left, x2: width - MARGIN.right, y1: toY(rate), y2: toY(rate) }),
      text(MARGIN.left - 6, toY(rate) + 4, "end", `${100 * rate}%`),
    ];
    const curve = (line) => {
      const dots = line.points.length <= 30 && line.points.map(([x, y]) => svg("circle", { cx: toX(x), cy: toY(y), r: 3.5 }));
      return svg("g", { class: strokeOf(line) }, !line.dots && svg("polyline", { points: line.points.map(([x, y]) => `${toX(x)},${toY(y)}`).join(" ") }), dots);
    };
    canvas.setAttribute("aria-label", `${data.y_label} against ${data.x_label}`);
    fill(
      plot,
      [0, 0.25, 0.5, 0.75, 1].map(gridLine),
      marked.map((x) => text(toX(x), toY(0) + 18, "middle", names?.[x] ?? number(x))),
      text(0, 13, "start", data.y_label),
      text(toX((least + most) / 2), HEIGHT - 6, "middle", data.x_label),
      lines.map(curve),
    );
    update(legend, lines.length > 1 && lines.map((line) => h("li", {}, swatch(line), line.label)));
    point(at);
  }

  /** Each line's value at `x`, if it reaches there. */
  function point(x) {
    at = xs?.includes(x) ? x : null;
    const reaches = ({ points }) => (data.x_names ? points.some(([own]) => own === x) : points[0][0] <= x && x <= points.at(-1)[0]);
    const found = at === null ? [] : lines.filter(reaches).map((line) => [line, nearest(line.points, x)]);
    tip.hidden = !found.length;
    if (tip.hidden) return fill(marks);
    const dot = ([line, [own, y]]) => svg("g", { class: strokeOf(line) }, svg("circle", { cx: toX(own), cy: toY(y), r: 5 }));
    fill(marks, svg("line", { class: "grid", x1: toX(x), x2: toX(x), y1: toY(0), y2: toY(1) }), found.map(dot));
    const row = ([line, [, y]]) => h("div", {}, swatch(line), h("strong", {}, percent(y)), " ", line.label);
    fill(tip, h("div", { class: "muted" }, data.x_names?.[x] ?? `${data.x_label}: ${number(x)}`), found.map(row));
    const onLeft = toX(x) > element.clientWidth / 2;
    Object.assign(tip.style, { left: onLeft ? "" : `${toX(x) + 12}px`, right: onLeft ? `${element.clientWidth - toX(x) + 12}px` : "" });
  }

  canvas.onpointermove = canvas.onpointerdown = ({ clientX }) => {
    const offset = clientX - canvas.getBoundingClientRect().left;
    if (xs.length) point(nearest(xs.map((x) => [toX(x), x]), offset)[1]);
  };
  canvas.onpointerleave = ({ pointerType }) => pointerType === "mouse" && point(null);
  canvas.onblur = () => point(null);
  canvas.onkeydown = ({ key }) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (step) point(xs.at((xs.indexOf(at) + step) % xs.length));
  };
  new ResizeObserver(() => requestAnimationFrame(draw)).observe(element);
  const show = (latest) => {
    data = latest;
    draw();
  };
  return Object.assign(element, { show });
}
