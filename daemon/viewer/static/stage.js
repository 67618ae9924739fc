// The canvas of an array: what lies under the pointer, and the gestures that pan and zoom.

import { el, put } from "./dom.js";
import { bindKeys } from "./keys.js";
import { onDrag, zoomButtons } from "./zoom.js";

const WHEEL_PAUSE = 200;

/** Places are fractions of the picture. `pan` takes a distance, `zoom` a way and a fixed place. */
export function arrayStage({ pan, zoom, describe }, signal) {
  const canvas = el("canvas", { role: "img", "aria-label": "The slice" });
  const [readout, notice] = [el("output.readout"), el("div.aside")];
  const stage = el(
    "div.stage",
    {},
    canvas,
    readout,
    notice,
    zoomButtons((way) => zoom(way, [0.5, 0.5]), signal),
  );

  function pictureBox() {
    const box = canvas.getBoundingClientRect();
    const isStretched = canvas.classList.contains("stretched");
    const scale = Math.min(box.width / canvas.width, box.height / canvas.height);
    const [width, height] = isStretched
      ? [box.width, box.height]
      : [canvas.width * scale, canvas.height * scale];
    return {
      left: box.left + (box.width - width) / 2,
      top: box.top + (box.height - height) / 2,
      width,
      height,
    };
  }

  function placeOf(event) {
    const { left, top, width, height } = pictureBox();
    return [(event.clientX - left) / width, (event.clientY - top) / height];
  }

  let turned = -Infinity;
  stage.addEventListener("wheel", (event) => {
    event.preventDefault();
    if (!event.deltaY || event.timeStamp < turned + WHEEL_PAUSE) return;
    turned = event.timeStamp;
    zoom(
      -Math.sign(event.deltaY),
      placeOf(event).map((part) => Math.max(0, Math.min(1, part))),
    );
  });
  stage.addEventListener("pointermove", (event) => {
    const place = placeOf(event);
    put(readout, place.every((part) => part >= 0 && part < 1) && describe(place));
  });
  stage.addEventListener("pointerleave", () => put(readout));
  onDrag(
    stage,
    (across, down) => (canvas.style.translate = `${across}px ${down}px`),
    (across, down) => {
      const { width, height } = pictureBox();
      pan([-across / width, -down / height]);
    },
  );
  const nudge =
    (...way) =>
    () =>
      pan(way.map((part) => part / 4));
  bindKeys(
    {
      ArrowLeft: nudge(-1, 0),
      ArrowRight: nudge(1, 0),
      ArrowUp: nudge(0, -1),
      ArrowDown: nudge(0, 1),
    },
    signal,
  );
  return { stage, canvas, notice };
}
