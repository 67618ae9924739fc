// An array: drawn in slices if it holds real numbers, and else the start of it as text.

import { request, urlOf } from "./api.js";
import { el, problem } from "./dom.js";
import { shapeText, sizeText } from "./format.js";
import { heading, reference } from "./heading.js";
import { copy, showPath } from "./pathbar.js";
import { join } from "./route.js";
import { SliceViewer } from "./slicer.js";

const PRINTED_VALUES = 1000;

export async function arrayScreen(screen) {
  const {
    path,
    params,
    about: { info },
    signal,
  } = screen;
  const size = info.shape.reduce((product, each) => product * each, info.item_bytes);
  const zarr =
    info.is_drawn &&
    el(
      "button",
      {
        title: "Copy the address of data.zarr/, which holds the token",
        onclick: () =>
          copy(`zarr3://${new URL(urlOf("files", join(path, "data.zarr")), location)}/`, zarr),
      },
      "Copy for Neuroglancer",
    );
  const dtype = Array.isArray(info.dtype)
    ? `(${info.dtype.map(([name]) => name).join(", ")})`
    : info.dtype;
  const top = heading(screen, `${shapeText(info.shape)} · ${dtype} · ${sizeText(size)}`, zarr);
  if (!size || !info.is_drawn) {
    const body = size ? await printed(screen) : el("p.empty", {}, "The array is empty.");
    return { view: el("div.column", {}, top, body, reference(screen)) };
  }
  const viewer = new SliceViewer(path, info, signal);
  await viewer.open(params);
  const side = el("aside", {}, viewer.panel.view, reference(screen));
  return { view: el("div.tall", {}, top, el("div.slices", {}, viewer.stage, side)) };
}

async function printed({
  path,
  about: {
    info: { shape },
  },
  signal,
}) {
  const most = Math.floor(PRINTED_VALUES ** (1 / shape.filter((size) => size > 1).length));
  const isCut = shape.some((size) => size > most);
  const part = join(path, isCut ? `slice=${shape.map(() => `:${most}`)}` : "");
  try {
    const text = await (await request("plane", part, { text: "" }, signal)).text();
    showPath(join(part, "data.npy"));
    return el(
      "pre.sheet",
      {},
      text,
      isCut && el("span.faint", {}, `\n… the first ${most} of each axis`),
    );
  } catch (error) {
    return problem(error.message);
  }
}
