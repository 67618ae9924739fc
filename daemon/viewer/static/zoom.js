// Zooming into a picture with the wheel or the keys, and dragging it about.

import { el } from "./dom.js";
import { bindKeys } from "./keys.js";

/** Calls `move` with the distance from where the drag began, and `end` likewise. */
export function onDrag(element, move, end = () => {}) {
  element.addEventListener("pointerdown", (down) => {
    if (down.button || down.target.closest("button, .problem")) return;
    const dragging = new AbortController();
    const listen = (type, act) =>
      element.addEventListener(
        type,
        (event) => {
          if (type !== "pointermove") dragging.abort();
          act(event.clientX - down.clientX, event.clientY - down.clientY);
        },
        { signal: dragging.signal },
      );
    element.setPointerCapture(down.pointerId);
    listen("pointermove", move);
    listen("pointerup", end);
    listen("pointercancel", () => end(0, 0));
  });
}

/** `zoom` takes 1 for in and -1 for out. */
export function zoomButtons(zoom, signal) {
  bindKeys({ "+": () => zoom(1), "=": () => zoom(1), "-": () => zoom(-1) }, signal);
  const button = (text, title, way) =>
    el("button", { title, "aria-label": title, onclick: () => zoom(way) }, text);
  return el("div.zoom-buttons", {}, button("+", "Zoom in", 1), button("−", "Zoom out", -1));
}

/** Zooms by the view box of the picture's <svg>, so that lines stay thin and sharp. */
export function zoomable(picture, signal) {
  let full, grabbed;
  const drawing = () => picture.querySelector("svg");

  function show(x, y, width) {
    const height = (width * full.height) / full.width;
    const within = (value, most) => Math.max(0, Math.min(most, value));
    const box = [within(x, full.width - width), within(y, full.height - height), width, height];
    drawing().setAttribute("viewBox", box.join(" "));
  }

  function zoom(factor, event) {
    if (!drawing()) return;
    const { x, y, width, height } = drawing().viewBox.baseVal;
    full ??= { width, height };
    const fixed = event
      ? new DOMPoint(event.clientX, event.clientY).matrixTransform(
          drawing().getScreenCTM().inverse(),
        )
      : { x: x + width / 2, y: y + height / 2 };
    const kept = Math.min(full.width, Math.max(Math.min(4, width), width / factor)) / width;
    show(fixed.x - (fixed.x - x) * kept, fixed.y - (fixed.y - y) * kept, width * kept);
  }

  const stage = el(
    "div.stage",
    {},
    picture,
    zoomButtons((way) => zoom(1.5 ** way), signal),
  );
  stage.addEventListener("wheel", (event) => {
    event.preventDefault();
    zoom(1.25 ** -Math.sign(event.deltaY), event);
  });
  onDrag(
    stage,
    (across, down) => {
      if (!full) return;
      const { x, y, width } = drawing().viewBox.baseVal;
      grabbed ??= { x, y, scale: drawing().getScreenCTM().a };
      show(grabbed.x - across / grabbed.scale, grabbed.y - down / grabbed.scale, width);
    },
    () => (grabbed = null),
  );
  return stage;
}
