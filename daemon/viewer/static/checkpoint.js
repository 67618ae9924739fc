// A checkpoint's table of tensors.

import { ask } from "./api.js";
import { el, put, table, tellIn } from "./dom.js";
import { counted, grouped, shapeText, sizeText } from "./format.js";
import { heading, reference } from "./heading.js";
import { bindArrows } from "./keys.js";
import { pager } from "./pager.js";
import { join, link, remember, whole } from "./route.js";

const COUNT = 200;

export async function checkpointScreen(screen) {
  const { path, params, signal } = screen;
  const [facts, pages, body] = [el("span"), el("span"), el("div")];
  const row = (tensor) => [
    tensor.path == null
      ? [tensor.name, el("div.faint", {}, tensor.problem)]
      : el("a.entry", { href: link(join(path, tensor.path)) }, tensor.name),
    tensor.dtype,
    shapeText(tensor.shape),
    grouped(tensor.parameters),
    tensor.size == null ? "" : sizeText(tensor.size),
  ];
  let loading;

  async function load(start, filter) {
    loading?.abort();
    const mine = AbortSignal.any([signal, (loading = new AbortController()).signal]);
    const page = await ask("tensors", path, { start, count: COUNT, filter }, mine);
    put(
      facts,
      `${counted(page.total, "tensor")} · ${counted(page.parameters, "parameter")} · ${sizeText(page.size)}`,
    );
    put(pages, pager({ start, count: COUNT, total: page.total, signal: mine }));
    put(body, table(["Name", "Type", "Shape", "Parameters", "Size"], page.tensors.map(row), 2));
  }

  const filter = el("input", {
    id: "filter",
    type: "search",
    placeholder: "Filter by name",
    "aria-label": "Filter by name",
    value: params.filter,
    oninput() {
      remember({ filter: filter.value || null, start: null });
      load(0, filter.value).catch(tellIn(body));
    },
  });
  await load(whole(params.start, 0), params.filter);
  bindArrows("a.entry", signal);
  return {
    view: el("div.column", {}, heading(screen, facts, filter, pages), body, reference(screen)),
  };
}
