// The switches for masks and boxes. They act through CSS, so nothing is drawn again.

import { choice, el, toggle } from "./dom.js";
import { bindKeys } from "./keys.js";
import { current, go, remember, varied, whole } from "./route.js";
import { BOX_FORMATS } from "./shapes.js";

function apply() {
  const { params } = current();
  for (const name of ["masks", "shapes"]) {
    document.body.classList.toggle(`no-${name}`, params[name] === "off");
    for (const box of document.querySelectorAll(`[data-switch=${name}] input`))
      box.checked = params[name] !== "off";
  }
  document.body.style.setProperty("--mask-opacity", whole(params.opacity, 45, 0, 100) / 100);
}

function set(changes) {
  remember(changes);
  apply();
}

export function bindOverlays(signal) {
  const flip = (name) => () => set({ [name]: current().params[name] === "off" ? null : "off" });
  bindKeys({ m: flip("masks"), b: flip("shapes") }, signal);
  apply();
}

/** Makes only the switches that apply to something in `records`. */
export function overlayControls(records, place) {
  const { params } = current();
  const shapes = records.flatMap((record) => record.shapes);
  const hasMasks =
    records.some((record) => record.masks.length) || shapes.some((shape) => shape.runs);
  const switchOf = (name, label) =>
    el(
      "span",
      { "data-switch": name },
      toggle(`${place}-${name}`, label, params[name] !== "off", (on) =>
        set({ [name]: on ? null : "off" }),
      ),
    );
  const format = choice(`${place}-format`, BOX_FORMATS, params.boxes, (boxes) =>
    go(varied({ boxes })),
  );
  format.setAttribute("aria-label", "What the four numbers of a box mean");
  return [
    hasMasks && [
      switchOf("masks", "Masks"),
      el("input.opacity", {
        type: "range",
        "aria-label": "Opacity of masks",
        value: whole(params.opacity, 45, 0, 100),
        oninput: (event) => set({ opacity: event.target.value }),
      }),
    ],
    shapes.some((shape) => !shape.runs) && switchOf("shapes", "Boxes"),
    shapes.some((shape) => shape.box && !shape.format) && format,
  ];
}
