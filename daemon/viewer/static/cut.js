// Which part of an array is on the screen, and its path. Nothing here touches the page.
//
// A cut is {level, across, down, colour, at, span}: three axes, of which `down` and `colour` may be
// -1; an index on every axis; and how many elements are shown around those of `across` and `down`.

import { join, whole } from "./route.js";

export const SIDE = 1024;
const LEAST_SPAN = 4;
// What one screen may cost at first, and at most.
const OPENING = { chunks: 256, bytes: 128 << 20 };
const WIDEST = { chunks: 4096, bytes: 2 ** 31 };
const COLOUR_LABEL = /^(c|channels?|band|colou?r|rgba?)$/i;

export const colourAxes = (info) =>
  info.shape.length < 3
    ? []
    : [...info.shape.keys()].filter((axis) => [3, 4].includes(info.shape[axis]));

/** The default axes, chosen by the same rule as for `data.png`. */
function usualAxes(info) {
  const { shape, labels } = info;
  let left = [...shape.keys()].filter((axis) => shape[axis] > 1);
  const claim = (axis = -1) => {
    left = left.filter((other) => other !== axis);
    return axis;
  };
  const isColour = (axis) =>
    labels[axis] ? COLOUR_LABEL.test(labels[axis]) : axis === left.at(-1) && left.length > 2;
  const colour = claim(colourAxes(info).findLast(isColour));
  let [across, down] = ["x", "y"].map((name) =>
    claim(left.find((axis) => labels[axis].toLowerCase() === name)),
  );
  if (across < 0) across = claim(left.at(-1));
  if (down < 0) down = claim(left.at(-1));
  if (across < 0) [across, down] = [down < 0 ? shape.length - 1 : down, -1];
  return { across, down, colour };
}

export function axesFrom(params, info) {
  const [across, down, colour] = (params.axes ?? "")
    .split(",")
    .map((text) => (text ? Number(text) : -1));
  const used = [across, down, colour].filter((axis) => axis !== -1);
  const isSound =
    across >= 0 &&
    new Set(used).size === used.length &&
    used.every((axis) => axis in info.shape) &&
    (colour === -1 || (down >= 0 && colourAxes(info).includes(colour)));
  return isSound ? { across, down, colour } : usualAxes(info);
}

export function cutFrom(params, info, level) {
  const given = (params.at ?? "").split(",");
  const isTime = (axis) => /^(t|time|c|channels?)$/i.test(info.labels[axis]);
  const at = info.shape.map((size, axis) =>
    whole(given[axis], isTime(axis) ? 0 : Math.floor(size / 2), 0, size - 1),
  );
  const cut = { level, ...axesFrom(params, info), at };
  return settled({ ...cut, span: whole(params.span, widestSpan(cut, info, OPENING)) }, info);
}

export function paramsOf({ level, across, down, colour, at, span }) {
  const axes = [across, down, colour].map((axis) => (axis < 0 ? "" : axis)).join();
  return { scale: level, axes, at: at.join(), span };
}

export const planeAxes = (cut) => [cut.across, cut.down].filter((axis) => axis >= 0);

export const extent = (cut, info) => Math.max(1, ...planeAxes(cut).map((axis) => info.shape[axis]));

/** The most that can be shown of a level within `budget`. */
export function widestSpan(cut, info, budget = WIDEST) {
  const chunkBytes = info.chunks.reduce((product, size) => product * size, info.item_bytes);
  const chunksOf = (span) =>
    planeAxes(cut).reduce(
      (product, axis) =>
        product * Math.min(SIDE, Math.ceil(Math.min(span, info.shape[axis]) / info.chunks[axis])),
      1,
    );
  const isCheap = (span) =>
    chunksOf(span) <= 4 ||
    (chunksOf(span) <= budget.chunks && chunksOf(span) * chunkBytes <= budget.bytes);
  let span = extent(cut, info);
  while (span > SIDE / 4 && !isCheap(span)) span = 2 ** (Math.ceil(Math.log2(span)) - 1);
  return span;
}

export function settled(cut, info) {
  const span = Math.min(Math.max(LEAST_SPAN, Math.round(cut.span)), widestSpan(cut, info));
  const at = cut.at.map((index, axis) =>
    Math.max(0, Math.min(info.shape[axis] - 1, Math.round(index))),
  );
  return { ...cut, span, at };
}

/** The same place and field of view on another level. */
export function onLevel(cut, from, level, to) {
  const at = cut.at.map((index, axis) =>
    Math.floor(((index + 0.5) * to.shape[axis]) / from.shape[axis]),
  );
  return { ...cut, level, at, span: (cut.span * extent(cut, to)) / extent(cut, from) };
}

/** The indices that are shown on a plane's axis. */
export function rangeOf(cut, info, axis) {
  if (axis < 0) return { start: 0, stop: 1, step: 1, count: 1 };
  const size = info.shape[axis];
  const length = Math.min(size, cut.span);
  const start = Math.max(0, Math.min(size - length, cut.at[axis] - Math.floor(length / 2)));
  const step = Math.ceil(length / SIDE);
  return { start, stop: start + length, step, count: Math.ceil(length / step) };
}

/** The path of the view that holds `cut`, with its axes in the order down, across, colour. */
export function pathOf(base, cut, info) {
  const kept = [cut.down, cut.across, cut.colour].filter((axis) => axis >= 0);
  const items = info.shape.map((size, axis) => {
    if (!kept.includes(axis)) return cut.at[axis];
    if (axis === cut.colour) return ":";
    const { start, stop, step } = rangeOf(cut, info, axis);
    return step > 1 ? `${start}:${stop}:${step}` : stop - start === size ? ":" : `${start}:${stop}`;
  });
  while (items.at(-1) === ":") items.pop();
  const order = kept.map((axis) => kept.filter((other) => other < axis).length);
  return join(
    base,
    cut.level === null ? "" : `scale=${cut.level}`,
    items.length ? `slice=${items}` : "",
    order.some((axis, place) => axis !== place) ? `transpose=${order}` : "",
  );
}
