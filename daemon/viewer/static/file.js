// One file: a preview, and a link to its bytes.

import { urlOf } from "./api.js";
import { el } from "./dom.js";
import { sizeText } from "./format.js";
import { heading } from "./heading.js";
import { shownValue } from "./values.js";
import { zoomable } from "./zoom.js";

export async function fileScreen(screen) {
  const { path, about, signal } = screen;
  const cell = { ...about.preview, path, size: about.size };
  const value = shownValue(cell, { large: true, signal });
  const download = el("a.button", { href: urlOf("files", path), download: true }, "Download");
  return {
    view: el(
      "div.column.tall",
      {},
      heading(screen, about.size ? sizeText(about.size) : "File", download),
      cell.kind === "image" ? zoomable(value, signal) : el("div.sheet", {}, value),
    ),
  };
}
