// One value of a record, or one file, as an element.

import { request, urlOf } from "./api.js";
import { audioPlayer } from "./audio.js";
import { el, problem, whenNear } from "./dom.js";
import { sizeText } from "./format.js";
import { picture } from "./picture.js";

const CARD_CHARACTERS = 300;

export const isMedia = (cell) => ["image", "svg", "audio", "video"].includes(cell.kind);

/** `options` are {large, signal}, and for a picture {asMask, masks, shapes, boxFormat}. */
export function shownValue(cell, options) {
  const { large } = options;
  switch (cell.kind) {
    case "image":
      return picture(cell, options);
    case "svg":
      return drawing(cell, options);
    case "audio":
      return playable(audioPlayer(cell, options), cell, options);
    case "video":
      return playable(video(), cell, options);
    case "error":
      return problem(cell.error);
    case "binary":
      return large ? el("pre", {}, hexDump(cell)) : el("span.faint", {}, sizeText(cell.size));
  }
  const text = large && cell.kind === "json" ? indented(cell.text) : cell.text;
  if (!large) return el(`span.clamped.${cell.kind}`, {}, text.slice(0, CARD_CHARACTERS));
  return el(
    `pre.${cell.kind}`,
    {},
    text,
    cell.cut && el("span.faint", {}, `\n… the start of ${sizeText(cell.size)}`),
  );
}

/** A media element gives no cause for a failure, so the server is asked for its message. */
async function explain(element, cell, otherwise, signal) {
  const sentence = await request("files", cell.path, {}, signal).then(
    (reply) => reply.body.cancel().then(() => otherwise),
    (error) => error.message,
  );
  if (!signal.aborted) element.replaceWith(problem(sentence));
}

/** As an <img>, an SVG runs no script and loads nothing. */
function drawing(cell, { signal }) {
  const image = el("img.drawing", {
    src: urlOf("files", cell.path),
    alt: cell.column ?? "",
    onerror: () => explain(image, cell, "this SVG cannot be drawn", signal),
  });
  return image;
}

function video() {
  return el("div.video", {}, el("video", { controls: true, preload: "metadata" }));
}

function playable(holder, cell, { signal }) {
  const player = holder.querySelector("audio, video");
  whenNear(holder, () => (player.src = urlOf("files", cell.path)), signal);
  player.addEventListener("error", () =>
    explain(holder, cell, "this browser cannot play it", signal),
  );
  signal.addEventListener("abort", () => {
    // Otherwise the player would keep one of the browser's few connections.
    player.removeAttribute("src");
    player.load();
  });
  return holder;
}

/** Works on the text, since parsing would round large integers. Lists of numbers stay on a line. */
function indented(json) {
  if (json.length < 60) return json;
  let depth = 0;
  const line = (change) => `\n${"  ".repeat((depth += change))}`;
  return json.replace(/"(?:[^"\\]|\\.)*"|\[[^[\]{}"]*\]|\{\}|[[\]{}]|, /g, (token) => {
    if (token === "[" || token === "{") return token + line(1);
    if (token === "]" || token === "}") return line(-1) + token;
    return token === ", " ? `,${line(0)}` : token;
  });
}

function hexDump({ hex, size }) {
  const lines = (hex.match(/.{1,32}/g) ?? []).map((line) => line.replace(/..(?!$)/g, "$& "));
  return [...lines, ...(size > hex.length / 2 ? [`… ${sizeText(size)} in all`] : [])].join("\n");
}
