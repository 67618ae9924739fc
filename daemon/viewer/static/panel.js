// The controls beside an array. They are made once, and `refresh` brings them up to date.

import { colourAxes, planeAxes, rangeOf } from "./cut.js";
import { choice, el, field, put, toggle } from "./dom.js";
import { grouped } from "./format.js";

export const axisName = (info, axis) => info.labels[axis] || `axis ${axis}`;

/** A field whose `show` leaves alone what the user has typed but not yet entered. */
function numberField(attributes) {
  const input = el("input", { type: "number", ...attributes });
  let isTyping = false;
  for (const name of ["input", "change", "blur"])
    input.addEventListener(name, () => (isTyping = name === "input"), { capture: true });
  input.show = (value) => isTyping || input.valueAsNumber === value || (input.value = value);
  return input;
}

export function arrayPanel(info, levels, act) {
  const axes = [...info.shape.keys()];
  const named = (list) => list.map((axis) => [axis, axisName(info, axis)]);
  const role = (name, options) => choice(name, options, null, (axis) => act.setAxis(name, +axis));
  const roles = {
    across: role("across", named(axes)),
    down: role("down", [[-1, "none"], ...named(axes)]),
    colour: role("colour", [[-1, "none"], ...named(colourAxes(info))]),
  };
  const scale = choice(
    "scale",
    levels.map((key, level) => [level, `${level}: ${key}`]),
    null,
    (level) => act.setLevel(+level),
  );
  const sliders = axes.map((axis) => {
    const move = (event) => event.target.value !== "" && act.moveTo(axis, +event.target.value);
    const label = axisName(info, axis);
    const range = el("input", {
      id: `axis-${axis}`,
      type: "range",
      min: 0,
      "aria-label": label,
      oninput: move,
    });
    const number = numberField({
      id: `index-${axis}`,
      min: 0,
      "aria-label": `Index on ${label}`,
      onchange: move,
    });
    const note = el("span.faint");
    return {
      range,
      number,
      note,
      row: el("div.slider", {}, el("b", {}, label), note, number, range),
    };
  });
  const readWindow = () => act.setWindow(ends.map((end) => end.valueAsNumber));
  const ends = ["low", "high"].map((id) => numberField({ id, step: "any", onchange: readWindow }));
  const levers = ends.map((end) =>
    el("input", {
      type: "range",
      step: "any",
      "aria-label": `The ${end.id} end of the window`,
      oninput(event) {
        const { min, max, valueAsNumber } = event.target;
        const unit = 10 ** Math.floor(Math.log10((max - min) / 200));
        end.value = +(Math.round(valueAsNumber / unit) * unit).toPrecision(15);
        readWindow();
      },
    }),
  );
  const labels = toggle("labels", "A colour for each value", false, act.setLabels);
  const view = [
    axes.length > 0 &&
      el(
        "section",
        {},
        el("h2", {}, "Position"),
        sliders.map((each) => each.row),
        levels.length > 0 && field("Scale", scale),
      ),
    axes.length > 1 &&
      el(
        "section",
        {},
        el("h2", {}, "Axes"),
        el(
          "div.row",
          {},
          field("Across", roles.across),
          field("Down", roles.down),
          colourAxes(info).length > 0 && field("Colour", roles.colour),
        ),
      ),
    el(
      "section",
      {},
      el("h2", {}, "Window"),
      el(
        "div.row",
        {},
        field("Low", ends[0]),
        field("High", ends[1]),
        el("button", { id: "fit", onclick: act.fit }, "Fit"),
      ),
      levers,
      labels,
    ),
  ];

  function refresh({ cut, info: shown, window, bounds, asLabels }) {
    for (const [name, select] of Object.entries(roles)) select.value = cut[name];
    scale.value = cut.level;
    sliders.forEach(({ range, number, note, row }, axis) => {
      const size = shown.shape[axis];
      const { start, stop, step } = rangeOf(cut, shown, axis);
      const isInPlane = planeAxes(cut).includes(axis);
      row.hidden = axis === cut.colour || size === 1;
      range.disabled = number.disabled = isInPlane && stop - start === size;
      range.max = number.max = size - 1;
      range.value = cut.at[axis];
      number.show(cut.at[axis]);
      const part = `${grouped(start)}:${grouped(stop)}${step > 1 ? `:${step}` : ""}`;
      put(
        note,
        !isInPlane
          ? `of ${grouped(size)}`
          : stop - start === size && step === 1
            ? `all ${grouped(size)}`
            : part,
      );
    });
    window?.forEach((value, end) => {
      Object.assign(levers[end], { min: bounds[0], max: bounds[1] });
      levers[end].value = value;
      ends[end].show(value);
    });
    labels.firstChild.checked = asLabels;
  }

  return { view, refresh };
}
