// A picture with its masks and shapes over it. All layers share the picture's own coordinates.

import { request } from "./api.js";
import { el, put, svg, tellIn, whenNear } from "./dom.js";
import { hueOf } from "./format.js";
import { pathOf } from "./runs.js";
import { outline } from "./shapes.js";

export function picture(cell, { large, signal, asMask, masks = [], shapes = [], boxFormat }) {
  const holder = el("div.picture");
  const side = large ? 4096 : devicePixelRatio > 1 ? 512 : 320;

  async function layer(path, mask) {
    const reply = await request("picture", path, { side, mask }, signal);
    const href = URL.createObjectURL(await reply.blob());
    signal.addEventListener("abort", () => URL.revokeObjectURL(href));
    return { href, width: +reply.headers.get("X-Width"), height: +reply.headers.get("X-Height") };
  }

  async function draw() {
    const { href, width, height } = await layer(cell.path, asMask ? "" : null);
    const image = (kind, source) =>
      svg("image", { class: kind, href: source, width, height, preserveAspectRatio: "none" });
    const overlays = svg(
      "g",
      { class: "masks" },
      shapes.filter((shape) => shape.runs).map((mask, at) => filled(mask, at, width, height)),
    );
    const unit = Math.max(width, height) / (large ? 45 : 18);
    put(
      holder,
      svg(
        "svg",
        { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": cell.column ?? "picture" },
        image(large || Math.max(width, height) < 128 ? "sharp" : "smooth", href),
        overlays,
        svg(
          "g",
          { class: "shapes" },
          shapes
            .filter((shape) => !shape.runs)
            .map((shape) => drawn(outline(shape, boxFormat, width, height), unit)),
        ),
      ),
    );
    for (const mask of masks) {
      await layer(mask.path, "").then(
        (loaded) => overlays.append(image("sharp", loaded.href)),
        (error) => tellIn(holder.appendChild(el("div.aside")))(error),
      );
    }
  }

  whenNear(holder, () => draw().catch(tellIn(holder)), signal);
  return holder;
}

/** Each object gets its own colour, since objects of one class often touch. */
function filled({ runs, size }, number, width, height) {
  return svg("path", {
    d: pathOf(runs, size[0]),
    transform: `scale(${width / size[1]} ${height / size[0]})`,
    fill: `hsl(${140 + number * 137.5} 95% 55%)`,
    "shape-rendering": "crispEdges",
  });
}

function drawn({ points, closed, label }, unit) {
  const colour = `hsl(${hueOf(label ?? "")} 95% 62%)`;
  const [left, top] = [0, 1].map((axis) =>
    points.reduce((least, point) => Math.min(least, point[axis]), Infinity),
  );
  const isPoint = points.length === 1;
  return [
    svg(closed && !isPoint ? "polygon" : "polyline", {
      points: (isPoint ? [...points, ...points] : points).join(" "),
      stroke: colour,
      class: isPoint && "point",
    }),
    label != null &&
      svg(
        "text",
        {
          x: left,
          y: top > unit * 1.2 ? top - unit * 0.3 : top + unit,
          fill: colour,
          "font-size": unit,
          "stroke-width": unit / 5,
        },
        `${label}`.slice(0, 40),
      ),
  ];
}
